"""Runs a serial, GIL-free kernel on all the cores.

numba's own `parallel=True` can abort the process when several threads call it at once.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

_THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS
# Below this many array elements per task, dispatching to a thread costs more than it saves.
_MIN_ELEMENTS = 40_000


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits no threads."""
    return ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="prefilter")


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a kernel, and caches it beside its source or, in a read-only install, in the user's cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with contextlib.suppress(RuntimeError):  # No cache directory is writable, so each process compiles it again.
            kernel.enable_caching()
        return kernel

    return decorate


def run_parallel_for(kernel: Callable[[int, int], None], item_count: int, element_count: int) -> None:
    """Calls `kernel(start, stop)` on disjoint ranges that cover `range(item_count)`."""
    task_count = min(_THREAD_COUNT, item_count, element_count // _MIN_ELEMENTS)
    if task_count < 2:
        kernel(0, item_count)
        return
    bounds = [item_count * task // task_count for task in range(task_count + 1)]
    futures = [_get_thread_pool(os.getpid()).submit(kernel, *bounds[i : i + 2]) for i in range(1, task_count)]
    kernel(bounds[0], bounds[1])
    for future in futures:
        future.result()


def allocate_like(array: np.ndarray) -> np.ndarray:
    """An empty array for a kernel's result. It starts on a cache line, so a backend takes it without a copy."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, _get_alignment_offset(memory))


@jit()
def _get_alignment_offset(memory: np.ndarray) -> int:
    """Compiled, because NumPy takes longer to give an address than a small image takes to filter."""
    return int(-np.int64(memory.ctypes.data) % 64)
