"""Pretrained ImageNet classifiers, from [0, 1] images to logits."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import keras

from defenselab.data.images import ResizeAndCenterCrop
from defenselab.models import inception
from prefilter import backend
from prefilter.errors import InputError


class MissingWeightsError(InputError):
    """A pretrained model's weights could not be downloaded or read."""


@dataclasses.dataclass(frozen=True)
class _Preset:
    """`repository` is on the Hugging Face hub, and `port` builds a model from its weights."""

    application: str
    transform: ResizeAndCenterCrop
    repository: str | None = None
    port: Callable[..., keras.Model] | None = None
    revision: str | None = None


PRESETS = {
    "inception_v3": _Preset(
        "InceptionV3",
        ResizeAndCenterCrop(299, 299, crop=0.875),
        "timm/inception_v3.tv_in1k",
        inception.build_inception_v3,
        "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    ),
    "inception_resnet_v2": _Preset(
        "InceptionResNetV2",
        ResizeAndCenterCrop(299, 299, crop=0.8975),
        "timm/inception_resnet_v2.tf_in1k",
        inception.build_inception_resnet_v2,
        "836b07d7d599da247de92f148c7a07fda18afced",
    ),
    "resnet50_v2": _Preset("ResNet50V2", ResizeAndCenterCrop(224, 224, crop=0.875)),
}


@backend.use_channels_last()
def load_pretrained(name: str, weights: str | None = None) -> keras.Model:
    """`weights` is "keras" for Keras' own download, or the path of such a file. By default timm's, if it has any."""
    preset = PRESETS[name]
    if weights not in (None, "keras") and not Path(str(weights)).is_file():
        raise InputError(f"Expected `weights` to be keras or a file. There is no {weights}.")
    try:
        if weights is None and preset.repository and preset.port:
            from huggingface_hub import hf_hub_download
            from safetensors.numpy import load_file

            return preset.port(
                load_file(hf_hub_download(preset.repository, "model.safetensors", revision=preset.revision))
            )
        application = getattr(keras.applications, preset.application)
        network = application(weights="imagenet" if weights in (None, "keras") else weights, classifier_activation=None)
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        reason = str(error).splitlines()[0][:200]
        raise MissingWeightsError(
            f"Could not get {name}'s weights ({reason}). Pass a Keras weights file as `weights`."
        ) from error
    return keras.Sequential(
        [keras.Input(preset.transform.shape), keras.layers.Rescaling(2.0, -1.0), network], name=name
    )
