"""The lattice filter in plain tensor operations, for GPUs and export. One lattice holds the whole batch."""

import numpy as np
from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.kernels.geometry import BITS, MIN_RELATIVE_SIGMA, ONE, get_geometry


def forward(images: Tensor, sigmas: Tensor) -> Tensor:
    """`sigmas` has a row (space, range) per image."""
    count, height, width, channels = ops.shape(images)
    # JAX has no 64-bit integers, so here a key is two independent halves. The last stride is the image's.
    strides = get_geometry(channels + 1).strides[:-1].view(np.int32).reshape(-1, 2)
    keys, weights = _find_simplices(_scale_features(images, sigmas), strides[:-1])
    keys += ops.repeat(ops.arange(count, dtype="int32"), height * width)[:, None, None] * strides[-1]
    vertices, corners = backend.find_unique_pairs(ops.reshape(keys, (-1, 2)))

    pixels = ops.reshape(ops.pad(images, ((0, 0),) * 3 + ((0, 1),), constant_values=1), (-1, 1, channels + 1))
    vertex_count = ops.shape(vertices)[0]
    values = ops.segment_sum(ops.reshape(weights * pixels, (-1, channels + 1)), corners, vertex_count)
    # The rows that pad XLA's vertices belong to no pixel, and must stay out of the blur.
    is_used = ops.segment_sum(ops.ones_like(corners, "float32"), corners, vertex_count) > 0
    for stride in (*strides[:-1], strides[:-1].sum(axis=0, dtype=np.int32)):
        successors = ops.where(is_used, _find_vertices(vertices, vertices + stride), vertex_count)
        successor_values = ops.take(ops.pad(values, ((0, 1), (0, 0))), successors, axis=0)
        values += 0.5 * (successor_values + ops.segment_sum(values, successors, vertex_count + 1)[:-1])
    sliced = ops.reshape(ops.take(values, corners, axis=0), (-1, channels + 3, channels + 1))
    sums = ops.sum(weights * sliced, axis=1)
    means = sums[:, :-1] / sums[:, -1:]
    # A GPU's order of summing may raise a mean of pixels above 1.
    return ops.reshape(backend.straight_through(ops.minimum(means, 1.0), means), (count, height, width, channels))


def _scale_features(images: Tensor, sigmas: Tensor) -> Tensor:
    _, height, width, channels = ops.shape(images)
    units, sigma_of, _, _ = get_geometry(channels)
    min_sigmas = ops.stack([ops.cast(ops.maximum(height, width), "float32"), ops.ones(())]) * MIN_RELATIVE_SIGMA
    scales = units / ops.take(ops.maximum(sigmas, min_sigmas), sigma_of, axis=1)
    zeros = ops.zeros_like(images[..., :1])
    rows, columns = (ops.cast(ops.arange(size, dtype="int32"), "float32") for size in (height, width))
    features = ops.concatenate([zeros + rows[:, None, None], zeros + columns[:, None], images], axis=3)
    return ops.reshape(features * scales[:, None, None], (-1, channels + 2))


def _find_simplices(scaled: Tensor, strides: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each pixel's corners as (pixels, corners, 2) keys, and their (pixels, corners, 1) weights."""
    size = len(strides)
    basis = get_geometry(size - 2).basis.T
    coordinates = _multiply_integers(ops.cast(scaled, "int32"), basis)
    integer_parts = ops.right_shift(coordinates, BITS)
    fixed = ops.cast(coordinates - integer_parts * ONE, "float32")
    fractions = backend.straight_through(fixed, ops.matmul(scaled, basis.astype(np.float32))) / ONE
    sorted_fractions, order = ops.top_k(fractions, size)
    weights = ops.pad(sorted_fractions, ((0, 0), (1, 0)), constant_values=1) - ops.pad(
        sorted_fractions, ((0, 0), (0, 1))
    )
    key_increments = ops.concatenate(
        [_multiply_integers(integer_parts, strides)[:, None], ops.take(strides, order, axis=0)], axis=1
    )
    return ops.cumsum(key_increments, axis=1), weights[:, :, None]


def _multiply_integers(rows: Tensor, matrix: np.ndarray) -> Tensor:
    """For int32, which `ops.matmul` may take through floats."""
    return ops.sum(rows[:, :, None] * matrix, axis=1)


def _find_vertices(vertices: Tensor, keys: Tensor) -> Tensor:
    """Each key's first row in `vertices`, or their number if it is not there."""
    vertex_count = ops.shape(vertices)[0]
    groups = backend.find_unique_pairs(ops.concatenate([vertices, keys]))[1]
    reverse_indices = ops.segment_max(
        vertex_count - ops.arange(vertex_count, dtype="int32"), groups[:vertex_count], 2 * vertex_count
    )
    return vertex_count - ops.maximum(ops.take(reverse_indices, groups[vertex_count:]), 0)
