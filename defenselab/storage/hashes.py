"""Content hashes. They depend on values alone, never on a `repr`, a path or a generated name."""

import dataclasses
import hashlib
import json
import warnings
from typing import Any

import numpy as np

from defenselab.registries import DefenseSpec


def to_json_value(value: Any) -> Any:
    """Converts dataclasses, such as configs and attacks, to plain JSON. Any other object is only named."""
    if isinstance(value, DefenseSpec):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **to_json_value(fields)}
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def hash_value(value: Any) -> str:
    """Returns the SHA-256 of the canonical JSON of `value`."""
    return hashlib.sha256(json.dumps(to_json_value(value), sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def hash_model(model: Any) -> str | None:
    """Returns the SHA-256 of a Keras model's whole config and its weights, or None for any other callable."""
    import keras

    from prefilter.keras_internals import flatten_layers

    if not isinstance(model, keras.Layer):
        return None
    # A functional model's config includes its layers' configs. A subclassed model's does not.
    configs = [_get_config(layer) for layer in flatten_layers(model)]
    digest = hashlib.sha256(hash_value(_replace_names(configs, {})).encode())
    for weights in model.get_weights():
        digest.update(np.ascontiguousarray(weights).tobytes())
    return digest.hexdigest()


def _get_config(layer: Any) -> Any:
    import keras

    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns that a lambda cannot be loaded safely.
            return keras.saving.serialize_keras_object(layer)
    except (NotImplementedError, TypeError, ValueError):
        return [type(layer).__name__, {name: value for name, value in vars(layer).items() if not name.startswith("_")}]


def _replace_names(config: Any, name_indices: dict[str, int], key: str = "") -> Any:
    """Replaces layer names, which Keras generates, by their order of appearance, and drops what is not the model."""
    if isinstance(config, dict):
        if config.get("class_name") in ("DTypePolicy", "FloatDTypePolicy"):
            return config["config"]["name"]
        ignored = ("shared_object_id", "compile_config", "build_config", "module")
        return {key: _replace_names(value, name_indices, key) for key, value in config.items() if key not in ignored}
    if isinstance(config, list | tuple):
        return [_replace_names(item, name_indices, key) for item in config]
    if isinstance(config, str) and key in ("name", "keras_history", "input_layers", "output_layers"):
        return name_indices.setdefault(config, len(name_indices))
    return config


def digest_bytes(content: Any) -> int:
    """Returns the first 64 bits of the SHA-256 of a buffer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def digest_images(images: np.ndarray) -> list[int]:
    """An 8-bit image has the same digest as uint8 and as floats in [0, 1]."""
    if images.dtype == np.uint8:
        return list(map(digest_bytes, np.ascontiguousarray(images)))
    levels = np.rint(255 * images)
    is_8_bit = np.abs(levels - 255 * images).max(axis=(1, 2, 3)) < 1e-3
    return [
        digest_bytes(np.ascontiguousarray(levels[i].astype(np.uint8) if is_8_bit[i] else images[i]))
        for i in range(len(images))
    ]
