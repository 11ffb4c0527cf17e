"""Loads a run, a model file or a pretrained model, with its preprocessing."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from defenselab.config import ModelConfig, TrainConfig
from defenselab.data.imagenet import get_wordnet_ids
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.models import external, pretrained
from defenselab.models.preprocessing import apply_preprocessing
from defenselab.registries import DefenseSpec
from defenselab.storage import model_files
from defenselab.storage.model_files import TrainingData
from defenselab.storage.run_directory import RunDirectory
from prefilter.errors import InputError
from prefilter.keras_internals import flatten_layers


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A model with its metadata.

    Attributes:
        image_shape: (height, width, channels), with None wherever the model accepts any value.
        crop: The fraction of an image file that is kept.
        config: How it was trained, if it belongs to a run.
    """

    model: keras.Model
    name: str
    image_shape: tuple[Any, ...]
    class_names: tuple[str, ...] = ()
    crop: float = 1.0
    config: TrainConfig | None = None
    training_data: TrainingData = dataclasses.field(default_factory=TrainingData)

    @property
    def transform(self) -> ResizeAndCenterCrop | None:
        height, width, channels = self.image_shape
        return ResizeAndCenterCrop(height, width, channels or 3, self.crop) if height and width else None

    @property
    def class_count(self) -> int:
        shape = self.model.compute_output_spec(keras.KerasTensor((None, *self.image_shape))).shape
        return max(int(shape[-1] or 1), 2)

    def with_image_shape(self, shape: Sequence[int | None], source: object = "the data") -> "LoadedModel":
        """Fills in the sizes that the model leaves free, and checks the others."""
        pairs = list(zip(self.image_shape, shape, strict=True))
        if any(expected and actual and expected != actual for expected, actual in pairs):
            raise InputError(f"The model takes images of shape {self.image_shape}; {source} has {tuple(shape)}.")
        return dataclasses.replace(self, image_shape=tuple(expected or actual for expected, actual in pairs))

    def apply_config(self, config: ModelConfig) -> "LoadedModel":
        """Returns the model of images in [0, 1], behind its preprocessing and the defense."""
        shape = (*self.image_shape[:2], self.image_shape[2] or 3)
        if None in shape and (config.defense.name != "none" or not isinstance(self.model, keras.Model)):
            raise InputError("This model does not declare the size of its images. Set `image_size`.")
        network_config = config if isinstance(self.model, keras.Model) else dataclasses.replace(config, output_key=None)
        model, training_data = (
            config.defense.apply(apply_preprocessing(self.model, network_config, shape), shape),
            self.training_data,
        )
        if filter_run := getattr(config.defense, "adaptive_run", None):  # The filter has its own training data.
            training_data = training_data.merge(load_source(filter_run).training_data)
        name = self.name if config.defense.name == "none" else f"{self.name} + {config.defense.name}"
        return dataclasses.replace(self, model=model, name=name, image_shape=shape, training_data=training_data)


# The other fields of `LoadedModel`, for each model that `load_model` returned.
_metadata: weakref.WeakKeyDictionary[keras.Model, dict[str, Any]] = weakref.WeakKeyDictionary()


def load_model(
    path_or_name: Any,
    *,
    defense: str | DefenseSpec = "none",
    input_range: tuple[float, float] = (0.0, 1.0),
    mean: Sequence[float] | float = (0.0,),
    std: Sequence[float] | float = (1.0,),
    channel_order: str = "rgb",
    output_key: str | int | None = None,
    image_size: int | None = None,
    weights: str | None = None,
    **defense_options: Any,
) -> keras.Model:
    """Returns a Keras model of RGB images in [0, 1]. No code from a model file is run.

    Args:
        path_or_name: A run directory, a `.keras` or `.h5` file, a SavedModel directory, a pretrained model such as
            "inception_v3", "module:function", or a model in memory: a Keras model, a PyTorch module or a callable.
        defense: A defense to put in front of it.
        input_range: The values that the model expects for black and white.
        mean: Subtracted after scaling to `input_range`: one value, or one per channel.
        std: The divisor after that.
        channel_order: "rgb" or "bgr". `mean` and `std` are in this order.
        output_key: The name or index of the class scores, for a model with several outputs.
        image_size: The side of the images, for a model that does not declare it.
        weights: For a pretrained model: "keras", for Keras' own weights, or the path of such a file.
        **defense_options: The options of `defense`, such as `kernel_size=7`.
    """
    loaded = resolve_model(path_or_name, ModelConfig.from_arguments(locals()))
    _metadata[loaded.model] = {name: value for name, value in vars(loaded).items() if name != "model"}
    return loaded.model


def get_training_data(model: object) -> TrainingData:
    """Returns what the parts of `model` that came from `load_model` were trained on."""
    records = (_metadata[layer]["training_data"] for layer in flatten_layers(model) if layer in _metadata)
    return functools.reduce(TrainingData.merge, records, TrainingData())


def get_class_names(model: object) -> tuple[str, ...]:
    return _metadata[model]["class_names"] if isinstance(model, keras.Model) and model in _metadata else ()


def resolve_model(source: Any, config: ModelConfig | None = None) -> LoadedModel:
    return load_source(source, config).apply_config(config or ModelConfig())


def load_source(source: Any, config: ModelConfig | None = None) -> LoadedModel:
    """Returns the model as it is stored, before `apply_config`."""
    config = config or ModelConfig()
    if isinstance(source, str) and source in pretrained.PRESETS:
        transform, model = pretrained.PRESETS[source].transform, pretrained.load_pretrained(source, config.weights)
        loaded = LoadedModel(model, source, transform.shape, get_wordnet_ids(), transform.crop)
    elif config.weights:
        raise InputError(f"`weights` applies only to {', '.join(pretrained.PRESETS)}.")
    elif external.is_function_reference(source):
        loaded = dataclasses.replace(
            _wrap_object(external.resolve_function_reference(source), config), name=Path(source).name
        )
    elif isinstance(source, str | os.PathLike):
        loaded = _load_path(Path(source).expanduser(), config)
    else:
        loaded = _wrap_object(source, config)
    return loaded.with_image_shape((config.image_size, config.image_size, None), "`image_size`")


def _wrap_object(model: Any, config: ModelConfig) -> LoadedModel:
    if isinstance(model, keras.Model):
        metadata = {
            "name": model.name,
            "image_shape": _get_image_shape(model),
            "training_data": get_training_data(model),
        }
        return LoadedModel(model, **_metadata.get(model, metadata))
    if not callable(model):
        raise InputError(f"Expected `model` to be a model or a callable. Received {type(model).__name__}.")
    name = getattr(model, "__name__", type(model).__name__)
    return LoadedModel(external.ExternalModel(model, config.output_key), name, (None, None, None))


def _load_path(path: Path, config: ModelConfig) -> LoadedModel:
    if not path.exists():
        raise InputError(
            f"Expected a run directory, a model file, module:function or one of {', '.join(pretrained.PRESETS)}. "
            f"There is no {path}."
        )
    if (path / "saved_model.pb").exists():
        layer, image_shape = external.load_saved_model(path, config.output_key)
        return LoadedModel(layer, path.resolve().name, image_shape)
    run = RunDirectory(path if path.is_dir() else path.parent)
    if path.is_dir() and not run.model_path.exists():
        raise InputError(f"{path} holds no model.keras or saved_model.pb. A run saves its first model after one epoch.")
    model_path = run.model_path if path.is_dir() else path
    run_config = run.read_manifest().config if model_path == run.model_path and run.manifest_path.exists() else None
    model, class_names, training_data = model_files.read_model(model_path)
    name = run.path.resolve().name if run_config else model_path.stem
    # A run that contains a pretrained model keeps its crop.
    presets = [pretrained.PRESETS[layer.name] for layer in flatten_layers(model) if layer.name in pretrained.PRESETS]
    crop = presets[0].transform.crop if presets and class_names else 1.0
    return LoadedModel(model, name, _get_image_shape(model), tuple(class_names), crop, run_config, training_data)


def _get_image_shape(model: keras.Model) -> tuple[int | None, ...]:
    shapes = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
    shapes = shapes or [(model.get_build_config() or {}).get("input_shape") or (None,) * 4]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise InputError(f"Expected a model with one input of (batch, height, width, channels). Received {shapes}.")
    return tuple(shapes[0][1:])
