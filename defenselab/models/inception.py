"""Inception V3 and Inception-ResNet V2, built around weights in timm's naming.

Keras' own builders do not fit these weights: their batch norm has no scale, and their average
pooling ignores the border. Here batch norm is folded into each convolution, so these models are
for inference. Widths and kernel sizes come from the weights.
"""

from collections.abc import Mapping

import keras
import numpy as np
from keras import layers

from prefilter.backend import Tensor

SIDE = 299


class _Builder:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights

    def apply_with_weights(self, layer: keras.Layer, x: Tensor, kernel: np.ndarray, bias: np.ndarray) -> Tensor:
        x = layer(x)
        layer.set_weights([kernel, bias])
        return x

    def apply_conv(self, x: Tensor, name: str, padding: str = "same", stride: int = 1) -> Tensor:
        """Convolution, batch norm and ReLU."""
        norm = {key: self.weights[f"{name}.bn.{key}"] for key in ("weight", "bias", "running_mean", "running_var")}
        scale = norm["weight"] / np.sqrt(norm["running_var"] + 1e-3)
        kernel = self.weights[f"{name}.conv.weight"].transpose(2, 3, 1, 0) * scale
        layer = layers.Conv2D(
            len(scale), kernel.shape[:2], stride, padding, activation="relu", kernel_initializer="zeros"
        )
        return self.apply_with_weights(layer, x, kernel, norm["bias"] - norm["running_mean"] * scale)

    def apply_branch(self, x: Tensor, prefix: str, downsample: bool = False) -> Tensor:
        """Every convolution whose name begins so, in order. With `downsample`, the last has stride 2."""
        names = sorted(
            key.removesuffix(".conv.weight")
            for key in self.weights
            if key.startswith(prefix) and key.endswith(".conv.weight")
        )
        for name in names:
            x = self.apply_conv(x, name, "valid", 2) if downsample and name == names[-1] else self.apply_conv(x, name)
        return x

    def apply_stem(self, images: Tensor, names: list[str]) -> Tensor:
        x = self.apply_conv(layers.Rescaling(2.0, -1.0)(images), names[0], "valid", 2)
        x = _apply_max_pool(self.apply_conv(self.apply_conv(x, names[1], "valid"), names[2]))
        return _apply_max_pool(self.apply_conv(self.apply_conv(x, names[3]), names[4], "valid"))

    def apply_reduction(self, x: Tensor, *prefixes: str) -> Tensor:
        return layers.concatenate(
            [*(self.apply_branch(x, prefix, downsample=True) for prefix in prefixes), _apply_max_pool(x)]
        )

    def apply_residual(self, x: Tensor, name: str, branches: int, scale: float, relu: bool = True) -> Tensor:
        joined = layers.concatenate([self.apply_branch(x, f"{name}.branch{i}.") for i in range(branches)])
        kernel, bias = (scale * self.weights[f"{name}.conv2d.{key}"] for key in ("weight", "bias"))
        x = x + self.apply_with_weights(
            layers.Conv2D(len(bias), 1, kernel_initializer="zeros"), joined, kernel.transpose(2, 3, 1, 0), bias
        )
        return layers.ReLU()(x) if relu else x

    def apply_head(self, x: Tensor, name: str) -> Tensor:
        kernel, bias = self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"]
        return self.apply_with_weights(layers.Dense(len(bias)), layers.GlobalAveragePooling2D()(x), kernel, bias)


def _apply_max_pool(x: Tensor) -> Tensor:
    return layers.MaxPooling2D(3, 2)(x)


def build_inception_v3(weights: Mapping[str, np.ndarray]) -> keras.Model:
    builder, images = _Builder(weights), keras.Input((SIDE, SIDE, 3))

    def apply_pool_branch(x: Tensor, block: str) -> Tensor:
        """The border's zeros count in the mean."""
        return builder.apply_conv(layers.AveragePooling2D(3, 1)(layers.ZeroPadding2D(1)(x)), f"{block}.branch_pool")

    def apply_mixed_block(x: Tensor, block: str, *branches: str) -> Tensor:
        return layers.concatenate(
            [*(builder.apply_branch(x, f"{block}.branch{b}") for b in branches), apply_pool_branch(x, block)]
        )

    x = builder.apply_stem(images, [f"Conv2d_{name}" for name in ("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3")])
    for letter in "bcd":
        x = apply_mixed_block(x, f"Mixed_5{letter}", "1x1", "5x5", "3x3dbl")
    x = builder.apply_reduction(x, "Mixed_6a.branch3x3.", "Mixed_6a.branch3x3dbl")
    for letter in "bcde":
        x = apply_mixed_block(x, f"Mixed_6{letter}", "1x1", "7x7_", "7x7dbl")
    x = builder.apply_reduction(x, "Mixed_7a.branch3x3", "Mixed_7a.branch7x7x3")
    for block in ("Mixed_7b", "Mixed_7c"):
        single = builder.apply_conv(x, f"{block}.branch3x3_1")
        double = builder.apply_conv(builder.apply_conv(x, f"{block}.branch3x3dbl_1"), f"{block}.branch3x3dbl_2")
        forks = [
            builder.apply_conv(y, f"{block}.branch3x3{name}{way}")
            for y, name in ((single, "_2"), (double, "dbl_3"))
            for way in "ab"
        ]
        x = layers.concatenate([builder.apply_conv(x, f"{block}.branch1x1"), *forks, apply_pool_branch(x, block)])
    return keras.Model(images, builder.apply_head(x, "fc"), name="inception_v3")


def build_inception_resnet_v2(weights: Mapping[str, np.ndarray]) -> keras.Model:
    builder, images = _Builder(weights), keras.Input((SIDE, SIDE, 3))
    x = builder.apply_stem(images, [f"conv2d_{name}" for name in ("1a", "2a", "2b", "3b", "4a")])
    inputs = [x, x, x, layers.AveragePooling2D(3, 1, "same")(x)]
    x = layers.concatenate([builder.apply_branch(y, f"mixed_5b.branch{i}.") for i, y in enumerate(inputs)])
    for i in range(10):
        x = builder.apply_residual(x, f"repeat.{i}", 3, 0.17)
    x = builder.apply_reduction(x, "mixed_6a.branch0.", "mixed_6a.branch1.")
    for i in range(20):
        x = builder.apply_residual(x, f"repeat_1.{i}", 2, 0.1)
    x = builder.apply_reduction(x, *(f"mixed_7a.branch{i}." for i in range(3)))
    for i in range(9):
        x = builder.apply_residual(x, f"repeat_2.{i}", 2, 0.2)
    x = builder.apply_conv(builder.apply_residual(x, "block8", 2, 1.0, relu=False), "conv2d_7b")
    return keras.Model(images, builder.apply_head(x, "classif"), name="inception_resnet_v2")
