"""The bilateral filter as a Keras layer."""

import math
from typing import Any

import keras
from keras import ops

from bfnet.bilateral import bilateral_filter
from prefilter.backend import Tensor
from prefilter.kernels.bilateral import check_kernel_size, check_method, check_sigma
from prefilter.layer import Filter

# Bounds on learned sigmas, which prevent convergence to a plain blur or to the identity.
SPACE_BOUNDS = (0.25, 32.0)
RANGE_BOUNDS = (0.01, 2.0)


class BilateralFilter(Filter):
    """`bilateral_filter` as a layer, with the same parameters. With `trainable=True` both sigmas are learned.

    `sigma_space` and `sigma_range` can be read and assigned at any time.
    """

    settings = ("kernel_size", "sigma_space", "sigma_range", "method")

    def __init__(
        self,
        kernel_size: int = 5,
        sigma_space: float = 1.5,
        sigma_range: float = 0.1,
        method: str = "direct",
        trainable: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(trainable=trainable, **kwargs)
        self.kernel_size = check_kernel_size(kernel_size)
        self.method = check_method(method)
        self.log_space = self._add_sigma("sigma_space", sigma_space, SPACE_BOUNDS)
        self.log_range = self._add_sigma("sigma_range", sigma_range, RANGE_BOUNDS)

    def _add_sigma(self, name: str, value: float, bounds: tuple[float, float]) -> keras.Variable:
        return self.add_weight(
            shape=(),
            name=f"log_{name}",
            initializer=keras.initializers.Constant(_compute_log_sigma(name, value)),
            constraint=_ClipConstraint(*map(math.log, bounds)),
        )

    @property
    def sigma_space(self) -> float:
        return math.exp(self.log_space.numpy())

    @sigma_space.setter
    def sigma_space(self, value: float) -> None:
        self.log_space.assign(_compute_log_sigma("sigma_space", value))

    @property
    def sigma_range(self) -> float:
        return math.exp(self.log_range.numpy())

    @sigma_range.setter
    def sigma_range(self, value: float) -> None:
        self.log_range.assign(_compute_log_sigma("sigma_range", value))

    def call(self, images: Tensor) -> Tensor:
        return bilateral_filter(images, self.kernel_size, ops.exp(self.log_space), ops.exp(self.log_range), self.method)


def _compute_log_sigma(name: str, sigma: float) -> float:
    return math.log(check_sigma(name, sigma).item())


class _ClipConstraint(keras.constraints.Constraint):
    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __call__(self, weight: Tensor) -> Tensor:
        return ops.clip(weight, self.low, self.high)
