"""The lattice filter and its adjoint on the CPU, one image at a time.

Vertex 0 stands for every vertex that does not exist, and always holds zero. `channels` is a tuple
as long as the channel count: numba then compiles the count in.
"""

import numpy as np
from numpy import float32 as f32
from numpy import ndarray

from prefilter.kernels.geometry import BITS, ONE, get_geometry, get_min_sigmas
from prefilter.kernels.threads import allocate_like, jit, run_parallel_for

_jit = jit()
_WORK_PER_VALUE = 30


def forward(images: ndarray, sigmas: ndarray) -> ndarray:
    """`sigmas` has a row (space, range) per image."""
    filtered, scales, channels = allocate_like(images), _compute_scales(images, sigmas), (0,) * images.shape[3]
    _, _, basis, strides = get_geometry(len(channels))

    def run(start: int, stop: int) -> None:
        for n in range(start, stop):
            _forward(images[n], scales[n], basis, strides, channels, filtered[n])

    run_parallel_for(run, len(images), images.size * _WORK_PER_VALUE)
    return filtered


def adjoint(images: ndarray, sigmas: ndarray, upstream: ndarray) -> tuple[ndarray, ndarray]:
    """Returns the gradients of `sum(upstream * forward(...))` for `images` and `sigmas`."""
    image_gradients, sigma_gradients = allocate_like(images), allocate_like(sigmas)
    scales, channels = _compute_scales(images, sigmas), (0,) * images.shape[3]
    _, _, basis, strides = get_geometry(len(channels))

    def run(start: int, stop: int) -> None:
        for n in range(start, stop):
            log_scale_gradients = _adjoint(
                images[n], scales[n], upstream[n], basis, strides, channels, image_gradients[n]
            )
            sigma_gradients[n] = -np.array([log_scale_gradients[:2].sum(), log_scale_gradients[2:].sum()]) / sigmas[n]

    run_parallel_for(run, len(images), images.size * _WORK_PER_VALUE)
    sigma_gradients *= sigmas >= get_min_sigmas(*images.shape[1:3])
    return image_gradients, sigma_gradients


def _compute_scales(images: ndarray, sigmas: ndarray) -> ndarray:
    units, sigma_of, _, _ = get_geometry(images.shape[3])
    return np.ascontiguousarray(units / np.maximum(sigmas, get_min_sigmas(*images.shape[1:3]))[:, sigma_of])


@_jit
def _find_simplices(
    image: ndarray, scales: ndarray, basis: ndarray, strides: ndarray, channels: tuple
) -> tuple[ndarray, ndarray, ndarray]:
    """For each pixel: its corners' keys, their weights, and each coordinate's rank by fractional part."""
    height, width, size = image.shape[0], image.shape[1], len(channels) + 2
    keys, weights = np.empty((height * width, size + 1), np.int64), np.empty((height * width, size + 1), f32)
    ranks = np.empty((height * width, size), np.uint8)
    scaled, fractions = np.empty((size, width), np.int32), np.empty((size, width), np.int32)
    row_ranks, origins = np.empty((size, width), np.int32), np.empty(width, np.int64)
    for y in range(height):
        for x in range(width):
            scaled[0, x], scaled[1, x] = np.int32(f32(y) * scales[0]), np.int32(f32(x) * scales[1])
            for c in range(len(channels)):
                scaled[2 + c, x] = np.int32(image[y, x, c] * scales[2 + c])
            origins[x] = 0
        for k in range(size):
            stride = strides[k]
            for x in range(width):
                coordinate = np.int32(0)
                for i in range(size):
                    coordinate = np.int32(coordinate + basis[k, i] * scaled[i, x])
                origins[x] += (coordinate >> BITS) * stride
                # The low bits break ties, the earlier coordinate first.
                fractions[k, x] = (coordinate & (ONE - 1)) << 8 | (255 - k)
        for k in range(size):
            for x in range(width):
                rank = np.int32(0)
                for i in range(size):
                    rank = np.int32(rank + (fractions[i, x] > fractions[k, x]))
                row_ranks[k, x] = rank
        for x in range(width):
            p = y * width + x
            for k in range(size):
                rank_index = np.uint8(row_ranks[k, x])
                ranks[p, k], keys[p, rank_index + 1], weights[p, rank_index] = (
                    rank_index,
                    strides[k],
                    fractions[k, x] >> 8,
                )
            key, previous_fraction = origins[x], f32(ONE)
            weights[p, size] = keys[p, 0] = 0
            for r in range(size + 1):
                key += keys[p, r]
                keys[p, r], weights[p, r], previous_fraction = (
                    key,
                    (previous_fraction - weights[p, r]) * f32(1 / ONE),
                    weights[p, r],
                )
    return keys, weights, ranks


@_jit
def _find_slot(table: ndarray, key: int) -> np.uint64:
    """The row of the hash table that holds `key`, or the empty one where it belongs. A row is (key, vertex)."""
    mask = np.uint64(len(table) - 1)
    slot = (np.uint64(key) >> np.uint64(32)) & mask
    while table[slot, 0] != key and table[slot, 1]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@_jit
def _assign_vertex_ids(keys: ndarray, start: int, table: ndarray, count: int) -> tuple[int, int]:
    """Replaces keys by vertex ids until the table is a quarter full. Returns the next index and the count."""
    for i in range(start, len(keys)):
        slot = _find_slot(table, keys[i])
        if not table[slot, 1]:
            if 4 * count > len(table):
                return i, count
            count += 1
            table[slot, 0], table[slot, 1] = keys[i], count
        keys[i] = table[slot, 1]
    return len(keys), count


@_jit
def _find_neighbors(keys: ndarray, strides: ndarray) -> ndarray:
    """Turns `keys` into vertex ids. Returns, for each axis and vertex, its predecessor and successor."""
    table, flat = np.zeros((1024, 2), np.int64), keys.reshape(-1)
    key_index, count = _assign_vertex_ids(flat, 0, table, 0)
    while key_index < len(flat):
        old_table, table = table, np.zeros((4 * len(table), 2), np.int64)
        for row in range(len(old_table)):
            if old_table[row, 1]:
                slot = _find_slot(table, old_table[row, 0])
                table[slot, 0], table[slot, 1] = old_table[row, 0], old_table[row, 1]
        key_index, count = _assign_vertex_ids(flat, key_index, table, count)
    neighbors = np.zeros((len(strides), count + 1, 2), np.uint32)
    for row in range(len(table)):
        vertex = table[row, 1]
        if vertex:
            for axis in range(len(strides)):
                successor = table[_find_slot(table, table[row, 0] + strides[axis]), 1]
                neighbors[axis, vertex, 1], neighbors[axis, successor, 0] = successor, vertex
    return neighbors


@_jit
def _splat(pixels: ndarray, corners: ndarray, weights: ndarray, vertices: int, channels: tuple) -> ndarray:
    values = np.zeros((vertices, len(channels) + 1), f32)
    for p in range(len(pixels)):
        for r in range(len(channels) + 3):
            vertex, weight = np.uint64(corners[p, r]), weights[p, r]
            for c in range(len(channels) + 1):
                values[vertex, c] += weight * pixels[p, c]
    return values


@_jit
def _blur(values: ndarray, neighbors: ndarray, backwards: bool, channels: tuple) -> ndarray:
    """Each axis's blur is symmetric, so the adjoint is the same in the opposite order."""
    blurred = np.zeros_like(values)
    for axis in range(len(neighbors)):
        pairs = neighbors[len(neighbors) - 1 - axis if backwards else axis]
        for v in range(1, len(values)):
            predecessor, successor = pairs[v, 0], pairs[v, 1]
            for c in range(len(channels) + 1):
                blurred[v, c] = values[v, c] + f32(0.5) * (values[predecessor, c] + values[successor, c])
        values, blurred = blurred, values
    return values


@_jit
def _slice(values: ndarray, corners: ndarray, weights: ndarray, channels: tuple) -> ndarray:
    pixels = np.empty((len(corners), len(channels) + 1), f32)
    for p in range(len(pixels)):
        for c in range(len(channels) + 1):
            total = f32(0)
            for r in range(len(channels) + 3):
                total += weights[p, r] * values[np.uint64(corners[p, r]), c]
            pixels[p, c] = total
    return pixels


@_jit
def _append_ones(image: ndarray, channels: tuple) -> ndarray:
    """The extra channel gathers the total weight."""
    flat = image.reshape((-1, len(channels)))
    pixels = np.ones((len(flat), len(channels) + 1), f32)
    for p in range(len(flat)):
        for c in range(len(channels)):
            pixels[p, c] = flat[p, c]
    return pixels


@_jit
def _forward(image: ndarray, scales: ndarray, basis: ndarray, strides: ndarray, channels: tuple, out: ndarray) -> None:
    corners, weights, _ = _find_simplices(image, scales, basis, strides, channels)
    neighbors = _find_neighbors(corners, strides)
    values = _splat(_append_ones(image, channels), corners, weights, neighbors.shape[1], channels)
    sums = _slice(_blur(values, neighbors, False, channels), corners, weights, channels)
    flat = out.reshape((-1, len(channels)))
    for p in range(len(flat)):
        for c in range(len(channels)):
            flat[p, c] = sums[p, c] / sums[p, len(channels)]


@_jit
def _adjoint(
    image: ndarray, scales: ndarray, upstream: ndarray, basis: ndarray, strides: ndarray, channels: tuple, out: ndarray
) -> ndarray:
    """Writes the image's gradient, through values and coordinates. Returns the gradient for each log scale."""
    count, size, width = len(channels), len(channels) + 2, image.shape[1]
    corners, weights, ranks = _find_simplices(image, scales, basis, strides, channels)
    neighbors, pixels = _find_neighbors(corners, strides), _append_ones(image, channels)
    values = _blur(_splat(pixels, corners, weights, neighbors.shape[1], channels), neighbors, False, channels)
    sum_gradients, flat_upstream = _slice(values, corners, weights, channels), upstream.reshape((-1, count))
    for p in range(len(sum_gradients)):
        inverse, weight_gradient = f32(1) / sum_gradients[p, count], f32(0)
        for c in range(count):
            weight_gradient += flat_upstream[p, c] * inverse * sum_gradients[p, c] * inverse
            sum_gradients[p, c] = flat_upstream[p, c] * inverse
        sum_gradients[p, count] = -weight_gradient
    vertex_gradients = _blur(_splat(sum_gradients, corners, weights, len(values), channels), neighbors, True, channels)
    value_gradients, flat = _slice(vertex_gradients, corners, weights, channels), out.reshape((-1, count))
    corner_gradients, coordinate_gradients, log_scale_gradients = (
        np.empty(size + 1, f32),
        np.empty(size, f32),
        np.zeros(size),
    )
    for p in range(len(pixels)):
        for r in range(size + 1):
            vertex, total = np.uint64(corners[p, r]), f32(0)
            for c in range(count + 1):
                total += sum_gradients[p, c] * values[vertex, c] + pixels[p, c] * vertex_gradients[vertex, c]
            corner_gradients[r] = total
        for k in range(size):
            coordinate_gradients[k] = corner_gradients[ranks[p, k] + 1] - corner_gradients[ranks[p, k]]
        for i in range(size):
            feature_gradient = f32(0)
            for k in range(size):
                feature_gradient += f32(basis[k, i]) * coordinate_gradients[k]
            feature_gradient *= scales[i] * f32(1 / ONE)
            if i < 2:
                log_scale_gradients[i] += feature_gradient * (p % width if i else p // width)
            else:
                log_scale_gradients[i] += feature_gradient * pixels[p, i - 2]
                flat[p, i - 2] = value_gradients[p, i - 2] + feature_gradient
    return log_scale_gradients
