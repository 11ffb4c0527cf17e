"""The halftone of Lo and Patel, "Error Diffusion Halftoning Against Adversarial Examples"."""

from typing import Any

import numpy as np
from keras import ops

from halftone import wavefront
from prefilter import backend, pixels
from prefilter.backend import Tensor
from prefilter.kernels import diffusion
from prefilter.layer import Filter


def floyd_steinberg(images: Tensor) -> Tensor:
    """Turns every channel into zeros and ones by error diffusion.

    Diffusion is chaotic, so float rounding would give other bits on another device. It is
    therefore defined in integers, with rows running left to right:

        u = int32(pixel * 2**24) + ((7*e[i][j-1] + 3*e[i-1][j+1] + 5*e[i-1][j] + e[i-1][j-1]) >> 4)
        bit = u > 2**23
        e[i][j] = u - bit * 2**24

    Args:
        images: (batch, height, width, channels) in [0, 1], or uint8.

    Returns:
        float32 images: a NumPy array for an array, a tensor for a tensor. The gradient passes
        straight through.
    """
    if not backend.is_tensor(images):
        images = pixels.to_float_images(images)
        return np.asarray(wavefront.forward(images)) if backend.has_accelerator() else diffusion.forward(images)
    images = backend.to_float_pixels(images)
    constant_images = ops.stop_gradient(images)
    if backend.should_use_kernel(images):
        (bits,) = backend.call_kernel(lambda array: [diffusion.forward(array)], [constant_images], [constant_images])
    else:
        bits = wavefront.forward(constant_images)
    return backend.straight_through(bits, images)


class Halftone(Filter):
    """See `floyd_steinberg`."""

    def call(self, images: Tensor) -> Any:
        return floyd_steinberg(images)
