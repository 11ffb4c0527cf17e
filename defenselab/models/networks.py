"""The papers' classifiers, from images in [0, 1] to float32 logits."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from defenselab.registries import ARCHITECTURES, Architecture
from prefilter import backend
from prefilter.backend import Tensor


class LayerFactory:
    """Creates layers that have one precision policy, each with its own seed."""

    def __init__(self, policy: str, seed: int, synchronized: bool) -> None:
        self.policy, self.synchronized = policy, synchronized
        self._seeds = itertools.count(seed % 1_000_000 * 1000)

    def __call__(self, layer_class: type[keras.Layer], *args: Any, **kwargs: Any) -> keras.Layer:
        if layer_class in (layers.Conv2D, layers.Dense):
            kwargs["kernel_initializer"] = keras.initializers.GlorotUniform(next(self._seeds))
        return layer_class(*args, **{"dtype": self.policy, **kwargs})

    def apply_conv_and_norm(self, x: Tensor, width: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.apply_norm(self(layers.Conv2D, width, size, stride, "same", use_bias=False)(x))

    def apply_norm(self, x: Tensor) -> Tensor:
        return self(layers.BatchNormalization, momentum=0.9, epsilon=1e-5, synchronized=self.synchronized)(x)


def _build_mnist_cnn(x: Tensor, create: LayerFactory) -> Tensor:
    for width in (32, 64):
        x = create(layers.Conv2D, width, 5, padding="same", activation="relu")(x)
        x = create(layers.MaxPooling2D, padding="same")(x)
    return create(layers.Dense, 1024, "relu")(create(layers.Flatten)(x))


def _build_cifar_cnn(x: Tensor, create: LayerFactory) -> Tensor:
    """The paper gives no widths. Batch norm follows the pooling, where it costs a quarter."""
    x = create(layers.Rescaling, 4.0, -2.0, dtype="float32")(x)
    for width in (32, 64, 128, 128):
        x = create(layers.Conv2D, width, 3, padding="same", use_bias=False)(x)
        x = create(layers.MaxPooling2D, padding="same")(x)
        x = create(layers.ReLU)(create.apply_norm(x))
    return create(layers.Dense, 4096, "relu")(create(layers.Flatten)(x))


def _build_block_cnn(x: Tensor, create: LayerFactory) -> Tensor:
    """For the small input that an ordered dither gives. Each stage halves the size, down to 2x2."""
    x = create(layers.Rescaling, 4.0, -2.0, dtype="float32")(x)
    stage_count = max(math.ceil(math.log2(max(x.shape[1:3]) / 2)), 1)
    x = create(layers.ReLU)(create.apply_conv_and_norm(x, 32))
    for stage in range(stage_count):
        x = create(layers.Conv2D, min(64 * 2**stage, 256), 3, padding="same", use_bias=False)(x)
        x = create(layers.ReLU)(create.apply_norm(create(layers.MaxPooling2D, padding="same")(x)))
    x = create(layers.Dense, 256, use_bias=False)(create(layers.Flatten)(x))
    return create(layers.ReLU)(create.apply_norm(x))


def _build_resnet18(x: Tensor, create: LayerFactory) -> Tensor:
    x = create(layers.Rescaling, 4.0, -2.0, dtype="float32")(x)
    x = create(layers.ReLU)(create.apply_conv_and_norm(x, 64))
    for width, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        branch = create.apply_conv_and_norm(create(layers.ReLU)(create.apply_conv_and_norm(x, width, 3, stride)), width)
        shortcut = x if stride == 1 else create.apply_conv_and_norm(x, width, 1, stride)
        x = create(layers.ReLU)(create(layers.Add)([branch, shortcut]))
    return create(layers.GlobalAveragePooling2D)(x)


def _build_classifier(
    name: str, build_body: Callable[..., Tensor], image_shape: Sequence[int], class_count: int, create: LayerFactory
) -> keras.Model:
    images = keras.Input(tuple(image_shape))
    # The head is created first, and so takes the first seed.
    return keras.Model(
        images, create(layers.Dense, class_count, dtype="float32")(build_body(images, create)), name=name
    )


def _register(name: str, build_body: Callable[..., Tensor], **defaults: Any) -> None:
    ARCHITECTURES.add(name, Architecture(functools.partial(_build_classifier, name, build_body), defaults), __name__)


# `sgd_rate` is the learning rate of SGD at a batch size of 256.
_register(
    "mnist_cnn", _build_mnist_cnn, optimizer="adam", l2=0.0, batch_size=64, epochs=12, attack_steps=10, sgd_rate=0.05
)
_register(
    "cifar_cnn", _build_cifar_cnn, optimizer="sgd", l2=5e-4, batch_size=128, epochs=14, attack_steps=3, sgd_rate=0.15
)
_register(
    "resnet18", _build_resnet18, optimizer="sgd", l2=5e-4, batch_size=256, epochs=24, attack_steps=5, sgd_rate=0.3
)
_register(
    "block_cnn",
    _build_block_cnn,
    optimizer="adam",
    batch_size=256,
    epochs=40,
    sgd_rate=0.2,
    adam_rate=4e-3,
    max_shift=0,
)


@backend.use_channels_last()
def build_network(
    name: str | Architecture,
    shape: Sequence[int],
    classes: int,
    seed: int = 0,
    policy: str = "float32",
    synchronized: bool = False,
) -> keras.Model:
    """Builds an untrained network.

    Args:
        name: A registered architecture.
        shape: The images' (height, width, channels).
        classes: The number of logits.
        seed: Seeds the initial weights.
        policy: The Keras precision policy of a built-in architecture.
        synchronized: Whether its batch norm computes statistics over all replicas.
    """
    architecture, random_state = ARCHITECTURES[name] if isinstance(name, str) else name, random.getstate()
    random.seed(seed)  # Keras seeds a layer that was given no seed from this generator.
    try:
        return architecture.build(tuple(shape), classes, LayerFactory(policy, seed, synchronized))
    finally:
        random.setstate(random_state)
