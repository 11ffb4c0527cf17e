"""Reflected borders for windowed filters, in `keras.ops`."""

from keras import ops

from prefilter.backend import Tensor


def pad_by_reflection(images: Tensor, radius: int, axes: tuple[int, int] = (1, 2)) -> Tensor:
    """Pads two axes by mirroring about the edge pixel, repeatedly if the image is small."""
    if all(images.shape[axis] is not None and images.shape[axis] > radius for axis in axes):
        widths = [(radius, radius) if axis in axes else (0, 0) for axis in range(len(images.shape))]
        return ops.pad(images, widths, mode="reflect")
    for axis in axes:
        size = ops.shape(images)[axis]
        period = ops.maximum(2 * size - 2, 1)
        phase = ops.mod(ops.arange(-radius, size + radius, dtype="int32"), period)
        images = ops.take(images, ops.minimum(phase, period - phase), axis=axis)
    return images
