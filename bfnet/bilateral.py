"""The bilateral filter of Ratzlaff and Li, "Unifying Bilateral Filtering and Adversarial Training"."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from bfnet import direct, lattice
from prefilter import backend, pixels
from prefilter.backend import Tensor
from prefilter.kernels.bilateral import check_sigma, get_kernels, stack_sigmas


def bilateral_filter(
    images: Tensor, kernel_size: int, sigma_space: Any, sigma_range: Any, method: str = "direct"
) -> Tensor:
    """Replaces each pixel p by a weighted mean of its square window, with reflected borders.

    Neighbor q weighs `exp(-|p - q|² / 2σs² - ‖I(p) - I(q)‖² / 2σr²)`.

    Args:
        images: (batch, height, width, channels) in [0, 1], or uint8.
        kernel_size: The window's side, odd.
        sigma_space: σs in pixels: one number, or one per image.
        sigma_range: σr on the [0, 1] scale: one number, or one per image.
        method: "direct", or "lattice": an approximation with no window, whose cost does not grow with σs.

    Returns:
        float32 images: a NumPy array if no argument was a tensor, else a tensor that is
        differentiable in the images and both sigmas.
    """
    forward_kernel, adjoint_kernel = get_kernels(kernel_size, method)
    direct_ops = functools.partial(direct.forward, radius=int(kernel_size) // 2)
    forward_ops: Callable[..., Tensor] = lattice.forward if method == "lattice" else direct_ops
    images = backend.to_float_pixels(images) if backend.is_tensor(images) else pixels.to_float_images(images)
    if not any(map(backend.is_tensor, (images, sigma_space, sigma_range))):
        sigma_array = stack_sigmas(sigma_space, sigma_range, len(images))
        if backend.has_accelerator():
            return np.asarray(forward_ops(*map(ops.convert_to_tensor, (images, sigma_array))))
        return forward_kernel(images, sigma_array)

    sigma_pair = [
        sigma if backend.is_tensor(sigma) else check_sigma(name, sigma, images.shape[0])
        for name, sigma in (("sigma_space", sigma_space), ("sigma_range", sigma_range))
    ]
    images, count = ops.convert_to_tensor(images), ops.shape(images)[0]
    sigmas = ops.stack([ops.broadcast_to(ops.cast(sigma, "float32"), (count,)) for sigma in sigma_pair], axis=1)
    if not backend.should_use_kernel(images, sigmas):
        return forward_ops(images, sigmas)

    @ops.custom_gradient
    def apply_kernel(images: Tensor, sigmas: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def compute_gradients(upstream: Tensor) -> tuple[Tensor, ...]:
            inputs = (images, sigmas, upstream)
            return tuple(backend.call_kernel(adjoint_kernel, inputs, inputs[:2]))

        outputs = backend.call_kernel(lambda x, s: [forward_kernel(x, s)], (images, sigmas), [images])
        return outputs[0], compute_gradients

    return apply_kernel(images, sigmas)
