"""Models that are not Keras models: PyTorch modules, SavedModels and plain functions."""

import hashlib
import inspect
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from attacks import outputs
from defenselab.registries import import_module
from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError

_FUNCTION_REFERENCE = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
# Operations that run Python, or that access files or the network. Restoring variables needs none of them.
_UNSAFE_OPERATION = re.compile(
    r"PyFunc|ReadFile|WriteFile|MatchingFiles|Reader|Dataset|Summary|PrintV2|ImmutableConst|TextFile|Debug|Rpc"
)


class ExternalModel(keras.Layer):
    """Wraps any classifier, so that Keras layers can precede it. It cannot be saved, trained or exported."""

    def __init__(self, classifier: Any, output_key: str | None = None, content_hash: str | None = None) -> None:
        super().__init__(dtype="float32")
        # A closure keeps Keras from tracking the classifier's own attributes.
        wrapped = outputs.wrap_torch_module(classifier, output_key)
        self.get_classifier = lambda: wrapped
        self.output_key, self.content_hash = output_key if wrapped is classifier else None, content_hash

    def call(self, images: Tensor) -> Tensor:
        return ops.convert_to_tensor(outputs.select_output(self.get_classifier()(images), self.output_key))

    def compute_output_spec(self, images: keras.KerasTensor) -> keras.KerasTensor:
        sample = ops.convert_to_tensor(np.zeros((2, *images.shape[1:]), np.float32))
        try:
            return keras.KerasTensor((None, *outputs.call_for_inference(self.call, sample).shape[1:]))
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The model fails on images of shape {images.shape[1:]}: {error}") from error

    def get_config(self) -> dict[str, Any]:
        """Only `hash_model` reads this. The content of a plain function is unknown, so it matches no other."""
        compute_hash = getattr(self.get_classifier(), "compute_hash", lambda: uuid.uuid4().hex)
        return {"content_hash": self.content_hash or compute_hash(), "output_key": self.output_key}


def is_function_reference(name: object) -> bool:
    return isinstance(name, str) and bool(_FUNCTION_REFERENCE.fullmatch(name)) and not Path(name).exists()


def resolve_function_reference(reference: str) -> Any:
    """Returns what `module:name` names or, if that is a function without parameters, what it returns."""
    module_name, _, attributes = reference.rpartition(":")
    value = import_module(module_name)
    for attribute in attributes.split("."):
        if not hasattr(value, attribute):
            raise InputError(f"{module_name} has no attribute {attributes!r}.")
        value = getattr(value, attribute)
    is_factory = (inspect.isroutine(value) or inspect.isclass(value)) and _count_required_parameters(value) == 0
    return value() if is_factory else value


def _count_required_parameters(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def load_saved_model(directory: Path, output_key: str | None) -> tuple[ExternalModel, tuple[int | None, ...]]:
    """Returns the default signature and its image shape."""
    if not backend.IS_TENSORFLOW:
        raise InputError("A SavedModel needs KERAS_BACKEND=tensorflow.")
    import tensorflow as tf
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    try:
        graph = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    except (DecodeError, IndexError) as error:
        raise InputError(f"{directory}/saved_model.pb is corrupt.") from error
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    if unsafe := sorted({node.op for node in nodes if _UNSAFE_OPERATION.search(node.op)}):
        raise InputError(
            f"{directory} has operations that run code or access files ({unsafe}). "
            "If you trust it, load it in a function, and pass `model=module:function`."
        )
    loaded = tf.saved_model.load(str(directory))
    signature: Any = loaded.signatures.get("serving_default") or next(iter(loaded.signatures.values()), None)
    specs = signature.structured_input_signature[1] if signature else {}
    if [(spec.shape.rank, spec.dtype) for spec in specs.values()] != [(4, tf.float32)]:
        raise InputError(f"Expected {directory} to have a signature with one float32 input of images. Found {specs}.")
    ((name, spec),), digest = specs.items(), hashlib.sha256()
    for path in [directory / "saved_model.pb", *sorted(directory.glob("variables/*"))]:
        digest.update(path.read_bytes())

    def classify(images: Tensor, owner: Any = loaded) -> Any:  # The signature does not keep its variables alive.
        return signature(**{name: images})

    return ExternalModel(classify, output_key, digest.hexdigest()), tuple(spec.shape[1:])
