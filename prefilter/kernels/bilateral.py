"""Validates the bilateral filter's parameters and selects its kernel."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from prefilter.errors import InputError
from prefilter.kernels import direct, lattice

MAX_KERNEL_SIZE = 255
MIN_SIGMA = 1e-6
_MIN_SIGMA_FLOAT32 = float(np.float32(MIN_SIGMA))


@functools.lru_cache(64, typed=True)
def get_kernels(kernel_size: int, method: str) -> tuple[Callable[..., Any], ...]:
    """Returns the filter and its adjoint."""
    radius = check_kernel_size(kernel_size) // 2
    if check_method(method) == "lattice":
        return lattice.forward, lattice.adjoint
    return tuple(functools.partial(function, radius=radius) for function in (direct.forward, direct.adjoint))


def stack_sigmas(sigma_space: Any, sigma_range: Any, count: int) -> np.ndarray:
    """A row (space, range) for each of `count` images."""
    rows = np.empty((count, 2), np.float32)
    rows[:, 0] = check_sigma("sigma_space", sigma_space, count)
    rows[:, 1] = check_sigma("sigma_range", sigma_range, count)
    return rows


def check_method(method: str) -> str:
    if method not in ("direct", "lattice"):
        raise InputError(f"Expected `method` to be 'direct' or 'lattice'. Received {method!r}.")
    return method


def check_kernel_size(kernel_size: int) -> int:
    if not (isinstance(kernel_size, numbers.Integral) and 1 <= kernel_size <= MAX_KERNEL_SIZE and kernel_size % 2):
        raise InputError(f"Expected an odd `kernel_size` from 1 to {MAX_KERNEL_SIZE}. Received {kernel_size!r}.")
    return int(kernel_size)


def check_sigma(name: str, sigma: Any, count: int | None = 1) -> np.ndarray:
    values = np.asarray(sigma, np.float32)
    if values.ndim > 1 or (count is not None and values.size not in (1, count)):
        raise InputError(f"Expected one {name}, or one for each of {count} images. Received shape {values.shape}.")
    if not all(_MIN_SIGMA_FLOAT32 <= value < math.inf for value in values.ravel().tolist()):
        raise InputError(f"Expected a finite `{name}` of at least {MIN_SIGMA}. Received {sigma}.")
    return values
