"""`data.images` in TensorFlow operations, so that an export sees the pixels that an audit saw.

Every step is integer arithmetic that follows Pillow's. A test holds the two implementations equal.
"""

import tensorflow as tf

from defenselab.config import MAX_IMAGE_PIXELS
from defenselab.data.images import ResizeAndCenterCrop

_WEIGHT_BITS = 22
_LUMA_WEIGHTS = (19595, 38470, 7471)
_ORIENTATION_TAG = 0x0112
_MAX_EXIF_BYTES = 2**16


def decode_image(data: tf.Tensor, transform: ResizeAndCenterCrop) -> tf.Tensor:
    """Returns the uint8 model input for the bytes of one PNG or JPEG file."""
    is_png = tf.strings.substr(data, 0, 4) == b"\x89PNG"
    is_supported = is_png | (tf.strings.substr(data, 0, 2) == b"\xff\xd8")
    with tf.control_dependencies([tf.Assert(is_supported, ["Expected an image in PNG or JPEG format."])]):
        size = tf.cond(is_png, lambda: _read_png_size(data), lambda: tf.image.extract_jpeg_shape(data, tf.int64)[:2])
    is_allowed = tf.reduce_prod(tf.cast(size, tf.float64)) <= MAX_IMAGE_PIXELS
    with tf.control_dependencies([tf.Assert(is_allowed, [f"Expected at most {MAX_IMAGE_PIXELS} pixels.", size])]):
        rgba = tf.cond(is_png, lambda: _decode_png(data), lambda: _decode_jpeg(data))
    rgba = _apply_orientation(rgba, _read_orientation(data, tf.where(is_png, b"eXIf", b"Exif\0\0")))

    def resize() -> tf.Tensor:
        size = tf.shape(rgba)[:2]
        crop_size = tf.cast(transform.compute_crop_size(tf.cast(size, tf.float64), tf.experimental.numpy), tf.int32)
        center = tf.slice(rgba, [*tf.unstack((size - crop_size) // 2), 0], [*tf.unstack(crop_size, 2), 4])
        return _resize_columns(
            _resize_columns(_remove_alpha(center, transform.channels), transform.width), transform.height
        )

    has_output_size = tf.reduce_all(tf.shape(rgba)[:2] == transform.shape[:2])
    image = tf.cond(has_output_size, lambda: _remove_alpha(rgba, transform.channels), resize)
    return tf.ensure_shape(tf.cast(image, tf.uint8), transform.shape)


def _read_png_size(data: tf.Tensor) -> tf.Tensor:
    fields = tf.io.decode_raw(tf.strings.substr(data, 16, 8), tf.uint8, fixed_length=8)
    return tf.reduce_sum(tf.reshape(tf.cast(fields, tf.int64), (2, 4)) * [2**24, 2**16, 2**8, 1], axis=1)


def _decode_jpeg(data: tf.Tensor) -> tf.Tensor:
    """The accurate DCT is libjpeg's default. Only three channels can be requested from a CMYK file."""
    return _add_alpha(tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"))


def _decode_png(data: tf.Tensor) -> tf.Tensor:
    """Asked for four channels, the decoder makes an opaque file of under 8 bits per sample transparent."""
    has_alpha_channel = tf.reduce_any(tf.strings.substr(data, 25, 1) == [b"\x04", b"\x06"])
    has_transparent_colors = tf.size(_split_once(_split_once(data, b"IDAT")[0], b"tRNS")) > 1
    has_transparency = has_alpha_channel | has_transparent_colors
    return tf.cond(has_transparency, lambda: tf.io.decode_png(data, 4), lambda: _add_alpha(tf.io.decode_png(data, 3)))


def _split_once(data: tf.Tensor, separator: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StringSplitV2(input=[data], sep=separator, maxsplit=1).values


def _add_alpha(rgb: tf.Tensor) -> tf.Tensor:
    return tf.pad(rgb, ((0, 0), (0, 0), (0, 1)), constant_values=255)


def _read_orientation(data: tf.Tensor, exif_marker: tf.Tensor) -> tf.Tensor:
    """Returns the orientation tag of the TIFF structure that follows `exif_marker`, or 0."""
    tiff = tf.concat([_split_once(data, exif_marker)[1:], [b""]], axis=0)[0]
    header = tf.strings.substr(tiff, 0, 4)
    values = tf.cast(tf.io.decode_raw(tiff, tf.uint8, fixed_length=_MAX_EXIF_BYTES), tf.int32)
    high_byte = tf.cast(header == b"II*\0", tf.int32)

    def read_uint16(offset: tf.Tensor) -> tf.Tensor:
        offset = tf.minimum(offset, _MAX_EXIF_BYTES - 2)
        return 256 * tf.gather(values, offset + high_byte) + tf.gather(values, offset + 1 - high_byte)

    directory = read_uint16(6 - 2 * high_byte)
    entries = directory + 2 + 12 * tf.range(read_uint16(directory))
    orientation = tf.reduce_max(tf.where(read_uint16(entries) == _ORIENTATION_TAG, read_uint16(entries + 8), 0))
    return tf.where(tf.reduce_any(header == [b"II*\0", b"MM\0*"]), orientation, 0)


def _apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def matches(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == values)

    transposed = tf.transpose(image, tf.where(matches(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    return tf.reverse(transposed, tf.where([matches(3, 4, 7, 8), matches(2, 3, 6, 7)])[:, 0])


def _remove_alpha(rgba: tf.Tensor, channels: int) -> tf.Tensor:
    """Composites on white, and converts to grayscale if `channels` is 1. Returns int32."""
    rgb, alpha = tf.cast(rgba[..., :3], tf.int32), rgba[..., 3:]
    opaque = tf.cond(
        tf.reduce_all(alpha == 255), lambda: rgb, lambda: 255 - ((255 - rgb) * tf.cast(alpha, tf.int32) + 127) // 255
    )
    return opaque if channels == 3 else (tf.reduce_sum(opaque * _LUMA_WEIGHTS, 2, keepdims=True) + 2**15) // 2**16


def _resize_columns(image: tf.Tensor, output_width: int) -> tf.Tensor:
    """One pass of the antialiased bicubic filter. The result is transposed, so two passes resize both axes."""
    height, width, channels = tf.unstack(tf.shape(image, tf.int64), 3)
    scale = tf.cast(width, tf.float64) / output_width
    filter_scale = tf.maximum(scale, 1.0)
    centers = (tf.range(output_width, dtype=tf.float64)[:, None] + 0.5) * scale
    columns = tf.floor(centers - 2 * filter_scale + 0.5) + tf.range(tf.math.ceil(4 * filter_scale) + 1)
    is_inside = (columns >= 0) & (columns < tf.cast(width, tf.float64))
    x = tf.abs((columns - centers + 0.5) * (1 / filter_scale))
    cubic = tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights = cubic * tf.cast(is_inside & (x < 2), tf.float64)
    weights *= 2**_WEIGHT_BITS / tf.reduce_sum(weights, axis=1, keepdims=True)
    taps = tf.where(is_inside)
    matrix = tf.SparseTensor(
        tf.stack([taps[:, 0], tf.cast(tf.gather_nd(columns, taps), tf.int64)], axis=1),
        tf.gather_nd(tf.cast(weights + 0.5 * tf.sign(weights), tf.int32), taps),
        [output_width, width],
    )
    sums = tf.sparse.sparse_dense_matmul(matrix, tf.reshape(tf.transpose(image, (1, 0, 2)), (width, -1)))
    levels = tf.bitwise.right_shift(sums + 2 ** (_WEIGHT_BITS - 1), _WEIGHT_BITS)
    return tf.reshape(tf.clip_by_value(levels, 0, 255), (output_width, height, channels))
