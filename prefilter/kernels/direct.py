"""The bilateral filter and its adjoint on the CPU.

Work goes tile by tile. A tile and its reflected border are copied into flat planes, one per
channel, where every neighbor lies a constant distance away, so each loop is one long vector run.
The weight between two pixels is the same from either end, so only half the window is computed.

`channels` is a tuple as long as the channel count: numba then compiles the count in.
"""

import functools
import math

import numpy as np
from numpy import float32 as f32
from numpy import ndarray

from prefilter.kernels.threads import allocate_like, jit, run_parallel_for

_jit = jit(fastmath=True)

_TILE_ROWS, _TILE_COLUMNS = 32, 320
_LOG2_E = math.log2(math.e)


def forward(images: ndarray, sigmas: ndarray, radius: int) -> ndarray:
    """`sigmas` has a row (space, range) per image."""
    filtered = allocate_like(images)
    rows, columns = _get_tile_shape(*images.shape[1:3], radius)
    bands = len(images) * -(-images.shape[1] // rows)
    channels = (0,) * images.shape[3]

    def run(start: int, stop: int) -> None:
        _forward(images, sigmas, radius, rows, columns, channels, filtered, start, stop)

    run_parallel_for(run, bands, images.size * max(radius, 1))
    return filtered


def adjoint(images: ndarray, sigmas: ndarray, upstream: ndarray, radius: int) -> tuple[ndarray, ndarray]:
    """Returns the gradients of `sum(upstream * forward(...))` for `images` and `sigmas`."""
    image_gradients, sigma_gradients = allocate_like(images), allocate_like(sigmas)
    rows, columns = _get_tile_shape(*images.shape[1:3], radius)
    channels = (0,) * images.shape[3]

    def run(start: int, stop: int) -> None:
        for n in range(start, stop):
            image_gradients[n] = 0
            _adjoint(
                images[n],
                sigmas[n],
                upstream[n],
                radius,
                rows,
                columns,
                channels,
                image_gradients[n],
                sigma_gradients[n],
            )

    run_parallel_for(run, len(images), images.size * max(radius, 1))
    return image_gradients, sigma_gradients


@functools.lru_cache(16)
def _get_tile_shape(height: int, width: int, radius: int) -> tuple[int, int]:
    """Equal tiles that fit the cache, and are tall enough that their border stays cheap."""

    def split_evenly(size: int, max_size: int) -> int:
        return -(-size // -(-size // max_size))

    return split_evenly(height, max(_TILE_ROWS, 8 * radius)), split_evenly(width, _TILE_COLUMNS)


@_jit
def _allocate_planes(count: int, area: int) -> ndarray:
    """Rows of at least `area` floats that start on a cache line, so that no store straddles two."""
    area = (area + 15) // 16 * 16
    memory = np.empty(count * area + 16, f32)
    skip = -(np.int64(memory.ctypes.data) // 4) % 16
    return memory[skip : skip + count * area].reshape((count, area))


@_jit
def reflect_index(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    period = max(2 * size - 2, 1)
    phase = index % period
    return min(phase, period - phase)


@_jit
def _exp2(power: f32) -> f32:
    """2**power for power <= 0, to 3e-7, in operations that vectorise."""
    power = max(power, f32(-80))
    integer_part = np.floor(power + f32(0.5))
    fraction = power - integer_part
    series = f32(9.6760363e-3) + fraction * f32(1.3400432e-3)
    series = f32(5.5503272e-2) + fraction * series
    series = f32(2.4022107e-1) + fraction * series
    series = f32(6.9314719e-1) + fraction * series
    return (f32(1) + fraction * series) * np.int32((np.int32(integer_part) + 127) << 23).view(f32)


@_jit
def _load_tile(
    image: ndarray, top: int, left: int, rows: int, columns: int, radius: int, channels: tuple, planes: ndarray
) -> None:
    """Copies a tile and its border into `planes`."""
    height, width, count = image.shape[0], image.shape[1], len(channels)
    stride = columns + 2 * radius
    first, last = max(left - radius, 0), min(left + columns + radius, width)
    left_padding = first - (left - radius)
    for row in range(rows + 2 * radius):
        line = image[reflect_index(top + row - radius, height)].reshape(-1)
        source, index = np.uint64(first * count), np.uint64(row * stride + left_padding)
        for x in range(np.uint64(last - first)):
            for c in range(count):
                planes[c, index + x] = line[source + x * np.uint64(count) + np.uint64(c)]
        for begin, end in ((0, left_padding), (left_padding + last - first, stride)):
            for column in range(begin, end):
                pixel = reflect_index(left + column - radius, width) * count
                for c in range(count):
                    planes[c, row * stride + column] = line[pixel + c]


@_jit
def _compute_weights(
    planes: ndarray,
    start: int,
    length: int,
    shift: int,
    squared_distance: int,
    sigmas: ndarray,
    channels: tuple,
    weights: ndarray,
) -> None:
    """weights[i] is the weight between pixels `start + i` and `start + i + shift`, `sqrt(squared_distance)` apart."""
    spatial_term = f32(-0.5 * _LOG2_E * squared_distance / sigmas[0] ** 2)
    range_scale = f32(-0.5 * _LOG2_E / sigmas[1] ** 2)
    start_index, neighbor_index = np.uint64(start), np.uint64(start + shift)
    for i in range(np.uint64(length)):
        distance = f32(0)
        for c in range(len(channels)):
            difference = planes[c, start_index + i] - planes[c, neighbor_index + i]
            distance += difference * difference
        weights[i] = _exp2(spatial_term + range_scale * distance)


@_jit
def _accumulate_neighbors(
    planes: ndarray, start: int, length: int, shift: int, weights: ndarray, channels: tuple, sums: ndarray
) -> None:
    """Adds each pixel's neighbors at offsets ±`shift` to `sums`: the channels, then the weight."""
    step, previous_index, next_index = np.uint64(shift), np.uint64(start - shift), np.uint64(start + shift)
    for i in range(np.uint64(length)):
        previous_weight, next_weight = weights[i], weights[i + step]
        sums[len(channels), i] += previous_weight + next_weight
        for c in range(len(channels)):
            sums[c, i] += previous_weight * planes[c, previous_index + i] + next_weight * planes[c, next_index + i]


@_jit
def _normalize_sums(sums: ndarray, length: int, channels: tuple) -> None:
    for i in range(length):
        inverse = f32(1) / sums[len(channels), i]
        sums[len(channels), i] = inverse
        for c in range(len(channels)):
            mean = sums[c, i] * inverse
            # Rounding must not raise a mean of pixels above 1.
            sums[c, i] = f32(1) if (mean > f32(1)) & (mean < f32(1.00001)) else mean


@_jit
def _filter_tile(
    planes: ndarray, rows: int, columns: int, radius: int, sigmas: ndarray, channels: tuple, work: ndarray
) -> None:
    """Filters a loaded tile. `work` gets the channels, then 1 / total weight; its last row is a temporary buffer.

    Index 0 of `work` is the tile's first pixel, and its rows are as far apart as in `planes`.
    """
    count, stride = len(channels), columns + 2 * radius
    start, length = radius * stride + radius, np.uint64((rows - 1) * stride + columns)
    total, weights, start_index = work[count], work[count + 1], np.uint64(start)
    for i in range(length):
        total[i] = 1
    for c in range(count):
        for i in range(length):
            work[c, i] = planes[c, start_index + i]
    for dy in range(radius + 1):
        for dx in range(-radius if dy else 1, radius + 1):
            shift = dy * stride + dx
            _compute_weights(
                planes, start - shift, np.int64(length) + shift, shift, dy * dy + dx * dx, sigmas, channels, weights
            )
            _accumulate_neighbors(planes, start, length, shift, weights, channels, work)
    _normalize_sums(work, length, channels)


@_jit
def _forward(
    images: ndarray,
    sigmas: ndarray,
    radius: int,
    tile_rows: int,
    tile_columns: int,
    channels: tuple,
    filtered: ndarray,
    first_band: int,
    last_band: int,
) -> None:
    height, width, count = images.shape[1], images.shape[2], len(channels)
    area = (tile_rows + 2 * radius) * (tile_columns + 2 * radius)
    planes, work = _allocate_planes(count, area), _allocate_planes(count + 2, area)
    bands = -(-height // tile_rows)
    for band in range(first_band, last_band):
        n, top = band // bands, band % bands * tile_rows
        rows = min(tile_rows, height - top)
        for left in range(0, width, tile_columns):
            columns = min(tile_columns, width - left)
            _load_tile(images[n], top, left, rows, columns, radius, channels, planes)
            _filter_tile(planes, rows, columns, radius, sigmas[n], channels, work)
            for row in range(rows):
                line = filtered[n, top + row, left : left + columns].reshape(-1)
                index = np.uint64(row * (columns + 2 * radius))
                for x in range(np.uint64(columns)):
                    for c in range(count):
                        line[x * np.uint64(count) + np.uint64(c)] = work[c, index + x]


@_jit
def _gather_gradients(
    planes: ndarray,
    sum_gradients: ndarray,
    weights: ndarray,
    pair: tuple,
    channels: tuple,
    log_weight_gradients: ndarray,
) -> tuple[f32, f32]:
    """log_weight_gradients[i] is d loss / d log(weights[i]). Returns its plain and distance-weighted sums."""
    p, q, count = np.uint64(pair[0]), np.uint64(pair[1]), len(channels)
    space_sum = range_sum = f32(0)
    for i in range(np.uint64(pair[2])):
        log_weight_gradient, distance = -sum_gradients[count, p + i] - sum_gradients[count, q + i], f32(0)
        for c in range(count):
            log_weight_gradient += (
                sum_gradients[c, p + i] * planes[c, q + i] + sum_gradients[c, q + i] * planes[c, p + i]
            )
            difference = planes[c, p + i] - planes[c, q + i]
            distance += difference * difference
        log_weight_gradient *= weights[i]
        space_sum += log_weight_gradient
        range_sum += log_weight_gradient * distance
        log_weight_gradients[i] = log_weight_gradient
    return space_sum, range_sum


@_jit
def _scatter_gradients(
    plane: ndarray,
    sum_gradients: ndarray,
    weights: ndarray,
    log_weight_gradients: ndarray,
    inverse_variance: f32,
    pair: tuple,
    gradient: ndarray,
) -> None:
    """Adds to one end of each pair its gradient through the value and through the weight."""
    own, other = np.uint64(pair[0]), np.uint64(pair[1])
    for i in range(np.uint64(pair[2])):
        difference = plane[other + i] - plane[own + i]
        gradient[own + i] += (
            weights[i] * sum_gradients[other + i] + inverse_variance * log_weight_gradients[i] * difference
        )


@_jit
def _adjoint(
    image: ndarray,
    sigmas: ndarray,
    upstream: ndarray,
    radius: int,
    tile_rows: int,
    tile_columns: int,
    channels: tuple,
    image_gradient: ndarray,
    sigma_gradients: ndarray,
) -> None:
    """With s = upstream / total weight and t = s . output, the derivative of the loss by the weight
    between p and q is s(p) . I(q) - t(p), plus the same with p and q swapped. `sum_gradients` holds s and t.
    They are zero outside the tile, so the tiles' gradients add up without counting a pair twice.
    """
    height, width, count = image.shape[0], image.shape[1], len(channels)
    area = (tile_rows + 2 * radius) * (tile_columns + 2 * radius)
    planes, work = _allocate_planes(count, area), _allocate_planes(count + 2, area)
    sum_gradients, gradient = _allocate_planes(count + 1, area), _allocate_planes(count, area)
    weights, log_weight_gradients = work[count + 1], work[count]
    inverse_variance = f32(1 / sigmas[1] ** 2)
    space_gradient = range_gradient = 0.0
    for top in range(0, height, tile_rows):
        for left in range(0, width, tile_columns):
            rows, columns = min(tile_rows, height - top), min(tile_columns, width - left)
            stride = columns + 2 * radius
            start, length = radius * stride + radius, (rows - 1) * stride + columns
            _load_tile(image, top, left, rows, columns, radius, channels, planes)
            _filter_tile(planes, rows, columns, radius, sigmas, channels, work)
            sum_gradients[:] = 0
            for row in range(rows):
                for x in range(columns):
                    index = row * stride + x
                    for c in range(count):
                        sum_gradient = upstream[top + row, left + x, c] * work[count, index]
                        sum_gradients[c, start + index] = sum_gradient
                        sum_gradients[count, start + index] += sum_gradient * work[c, index]
            for c in range(count):
                for j in range(area):
                    gradient[c, j] = sum_gradients[c, j]
            for dy in range(radius + 1):
                for dx in range(-radius if dy else 1, radius + 1):
                    shift, squared_distance = dy * stride + dx, dy * dy + dx * dx
                    _compute_weights(
                        planes, start - shift, length + shift, shift, squared_distance, sigmas, channels, weights
                    )
                    pair = (start - shift, start, length + shift)
                    space_sum, range_sum = _gather_gradients(
                        planes, sum_gradients, weights, pair, channels, log_weight_gradients
                    )
                    space_gradient += space_sum * squared_distance
                    range_gradient += range_sum
                    for c in range(count):
                        for ordered_pair in (pair, (pair[1], pair[0], pair[2])):
                            _scatter_gradients(
                                planes[c],
                                sum_gradients[c],
                                weights,
                                log_weight_gradients,
                                inverse_variance,
                                ordered_pair,
                                gradient[c],
                            )
            for row in range(rows + 2 * radius):
                y = reflect_index(top + row - radius, height)
                for column in range(stride):
                    x = reflect_index(left + column - radius, width)
                    for c in range(count):
                        image_gradient[y, x, c] += gradient[c, row * stride + column]
    sigma_gradients[0] = space_gradient / sigmas[0] ** 3
    sigma_gradients[1] = range_gradient / sigmas[1] ** 3
