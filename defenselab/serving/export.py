"""Writes a model as the next version in TF Serving's NAME/VERSION layout."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

from attacks import Oracle
from defenselab.config import ModelConfig
from defenselab.data import imagenet
from defenselab.data.images import encode_png
from defenselab.models.external import ExternalModel
from defenselab.models.loading import resolve_model
from defenselab.registries import DefenseSpec
from defenselab.report.report import Report
from defenselab.storage import files
from defenselab.storage.hashes import hash_model
from prefilter import backend, pixels
from prefilter.errors import InputError
from prefilter.keras_internals import flatten_layers

TOLERANCE = 1e-4
_SUMMARY_KEYS = (
    "clean_accuracy",
    "robust_accuracy",
    "certified_accuracy",
    "interval",
    "threat",
    "warnings",
    "warning_codes",
    "model",
    "settings",
    "count",
)
_logger = logging.getLogger(__name__)


def export_model(
    model: keras.Model | str | os.PathLike[str],
    export_dir: str | os.PathLike[str],
    *,
    report: Report | str | os.PathLike[str] | None = None,
    version: int | None = None,
    class_names: Sequence[str] = (),
    defense: str | DefenseSpec = "none",
    input_range: tuple[float, float] = (0.0, 1.0),
    mean: Sequence[float] | float = (0.0,),
    std: Sequence[float] | float = (1.0,),
    channel_order: str = "rgb",
    output_key: str | int | None = None,
    image_size: int | None = None,
    weights: str | None = None,
    **defense_options: Any,
) -> Path:
    """Writes a SavedModel, and returns its directory, which appears only after a new process has verified it.

    Args:
        model: A Keras model, or what `load_model` accepts.
        export_dir: The served model's directory. Each version is a numbered subdirectory.
        report: A report of this model, or its path, to summarize in the export. The default is a run's own audit.
        version: The default is one more than the highest in `export_dir`.
        class_names: The values of the `labels` output. The default is the model's own, or the class indices.
        defense: As in `load_model`.
        input_range: As in `load_model`.
        mean: As in `load_model`.
        std: As in `load_model`.
        channel_order: As in `load_model`.
        output_key: As in `load_model`.
        image_size: As in `load_model`.
        weights: As in `load_model`.
        **defense_options: As in `load_model`.
    """
    config = ModelConfig.from_arguments(locals())
    if not backend.IS_TENSORFLOW:
        raise InputError("Only TensorFlow exports. Run this with KERAS_BACKEND=tensorflow; the model needs no change.")
    from defenselab.serving import signatures, warmup

    if version is not None and version < 1:
        raise InputError(f"Expected a `version` of at least 1. Received {version}.")
    loaded, root = resolve_model(model, config), Path(export_dir).expanduser()
    if any(isinstance(layer, ExternalModel) for layer in flatten_layers(loaded.model)):
        raise InputError("Only a Keras model can be exported.")
    transform = loaded.transform
    if transform is None or transform.channels not in (1, 3):
        raise InputError(
            f"Expected a model of fixed-size grayscale or RGB images. Received {loaded.image_shape}: see `image_size`."
        )
    report = _resolve_report(report, model, hash_model(loaded.model))
    # Seven test patterns, from constant gray to full-range noise.
    noise = np.random.default_rng(0).uniform(-127, 127, (7, *transform.shape))
    levels = (128 + noise * np.linspace(0, 1, 7)[:, None, None, None]).astype(np.uint8)
    images = pixels.to_float_images(levels)
    compiled = Oracle(loaded.model, images)
    names = imagenet.get_display_names(class_names or loaded.class_names) or tuple(
        map(str, range(compiled.class_count))
    )
    if len(names) != compiled.class_count:
        raise InputError(f"Expected {compiled.class_count} `class_names`. Received {len(names)}.")

    # TF Serving skips directories whose names are not numbers.
    with files.lock_directory(root), tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as temporary_directory:
        versions = [int(child.name) for child in root.iterdir() if child.name.isdecimal()]
        if version in versions:
            raise InputError(f"Version {version} is already in {root}. Choose another `version`, or omit it.")
        path = Path(temporary_directory, "model")
        signatures.write_saved_model(loaded.model, compiled.logits_function, transform, names, path)
        (assets := path / "assets.extra").mkdir()
        batches = {"serving_default": images[:1], "predict_bytes": [encode_png(images[0])]}
        warmup.write_warmup_requests(assets, root.resolve().name, batches)
        if report:
            files.write_json(
                assets / "audit.json", {"format_version": 1, **{key: getattr(report, key) for key in _SUMMARY_KEYS}}
            )
        _verify_export(path, levels, special.softmax(compiled.compute_logits(images), axis=1))
        return path.rename(root / str(version or max(versions, default=0) + 1))


def _resolve_report(
    report: Report | str | os.PathLike[str] | None, source: Any, model_hash: str | None
) -> Report | None:
    if report is not None:
        report = report if isinstance(report, Report) else Report.load(report)
        if report.model["sha256"] != model_hash:
            raise InputError(
                "The `report` is about another model, filter or input range, or is from a release before 0.4.0, "
                "whose hash did not cover the whole model. Evaluate this model again."
            )
        return report
    if isinstance(source, keras.Model) or not (path := Path(source, "eval", "report.json").expanduser()).is_file():
        return None
    report = Report.load(path)
    return report if report.audited and report.model["sha256"] == model_hash else None


def _verify_export(path: Path, levels: np.ndarray, expected: np.ndarray) -> None:
    inputs, outputs = path.with_name("inputs.npz"), path.with_name("outputs.npz")
    np.savez(inputs, levels=levels)
    command = [sys.executable, "-P", Path(__file__).with_name("verify_saved_model.py"), path, inputs, outputs]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        raise InputError(
            f"The export does not run on a CPU without XLA, so it was discarded: {process.stderr.strip()[-400:]}"
        )
    with np.load(outputs) as results:
        for name, probabilities in results.items():
            if not (error := np.abs(probabilities - expected).max()) <= TOLERANCE:
                raise InputError(f"The export's {name} differs from the model by {error:.2g}, so it was discarded.")
