"""Avoids a slow path in oneDNN: without AVX-512, the gradient of a kernel that is larger than its input takes over
100 times as long as with the padding made explicit."""

import functools
import math

import keras
from keras import ops

from prefilter.backend import Tensor
from prefilter.keras_internals import flatten_layers


def pad_small_inputs(model: keras.Model) -> None:
    """Modifies the convolutions of `model` in place. Their outputs stay the same."""
    for layer in flatten_layers(model):
        is_standard = type(layer) is keras.layers.Conv2D and layer.dilation_rate == (1, 1)
        if is_standard and (layer.padding, layer.data_format) == ("same", "channels_last"):
            layer.convolution_op = functools.partial(_convolve, layer)


def _convolve(layer: keras.layers.Conv2D, inputs: Tensor, kernel: Tensor) -> Tensor:
    axes = list(zip(inputs.shape[1:3], layer.kernel_size, layer.strides, strict=True))
    if any(side is None for side, _, _ in axes) or all(side >= size for side, size, _ in axes):
        return type(layer).convolution_op(layer, inputs, kernel)
    totals = [max((math.ceil(side / stride) - 1) * stride + size - side, 0) for side, size, stride in axes]
    padded = ops.pad(inputs, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
    return ops.conv(padded, kernel, layer.strides, "valid", "channels_last")
