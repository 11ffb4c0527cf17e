"""`defenselab.certify`, and the same for a stored model and a named dataset."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from defenselab.certification import gaussian
from defenselab.config import CertifyConfig, ModelConfig, SmoothingConfig
from defenselab.defenses.preprocessor import find_certified_vote, find_vote
from defenselab.evaluation import certified, diagnostics, sampling
from defenselab.evaluation.audit import create_array_runner, get_versions, record_exclusions
from defenselab.evaluation.runner import AttackRunner, compile_model
from defenselab.registries import DefenseSpec
from defenselab.report.certificate import Certificate
from defenselab.storage import files
from defenselab.storage.cache import ResultCache
from defenselab.storage.hashes import hash_model
from defenselab.storage.output_directory import OutputDirectory
from prefilter.errors import InputError

_FILE_NAMES = ("certificate.json", "certificate.html")
_DITHER_GUARANTEE = (
    "No perturbation whose L1 norm is at most an image's radius changes this model's class for it. Pixels are in "
    "[0, 1], and may be 8-bit or any float32 values. The dither and the count of votes are exact integer arithmetic. "
    "The network is floating-point, so the radius holds where it rounds as it did here: another device or runtime "
    "may cast a nearly tied vote differently, and should compute its own radius, as an export does."
)
_GAUSSIAN_GUARANTEE = (
    "This certifies the smoothed classifier, not the original model: the class that the model most probably gives "
    "under Gaussian noise of standard deviation {sigma:g}. No perturbation whose L2 norm is under an image's radius "
    "changes that class. Each radius rests on {samples:,} samples, and is wrong with a probability of at most "
    "{alpha:g}, if float32 noise is taken as Gaussian. An abstention counts as an error."
)
_logger = logging.getLogger(__name__)


def certify(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    sigma: float | None = None,
    samples: int = 10_000,
    selection_samples: int = 100,
    alpha: float = 0.001,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
    defense: str | DefenseSpec | None = None,
    input_range: tuple[float, float] = (0.0, 1.0),
    mean: Sequence[float] | float = (0.0,),
    std: Sequence[float] | float = (1.0,),
    channel_order: str = "rgb",
    output_key: str | int | None = None,
    **defense_options: Any,
) -> Certificate:
    """Proves a radius for each image: in L1 for an ordered dither or, with `sigma`, in L2 for any smoothed model.

    Args:
        model: What `load_model` accepts, such as a Keras model, a PyTorch module or any callable.
        images: An array in [0, 1] or of uint8, or an iterable of (images, labels) batches.
        labels: Class indices or one-hot rows. Omit them with batches.
        sigma: Certify the model's Gaussian smoothing, with noise of this standard deviation.
        samples: With `sigma`, the noisy copies per image that bound the probability of its class.
        selection_samples: With `sigma`, other noisy copies that select that class first.
        alpha: With `sigma`, the probability that an image's certificate is wrong.
        seed: Seeds the noise.
        batch_size: With `sigma`, the most images per pass. The default depends on their size and the device.
        progress: Whether to show a progress bar.
        defense: As in `load_model`. With `sigma`, a filter acts as the denoiser.
        input_range: As in `load_model`.
        mean: As in `load_model`.
        std: As in `load_model`.
        channel_order: As in `load_model`.
        output_key: As in `load_model`.
        **defense_options: As in `load_model`.
    """
    arguments = dict(locals())
    config = SmoothingConfig(**{name: arguments[name] for name in SmoothingConfig.__dataclass_fields__})
    model_config = ModelConfig.from_arguments(arguments)
    batch_size = batch_size if sigma else 1
    runner, name, excluded_count = create_array_runner(model, images, labels, model_config, seed, batch_size, progress)
    certificate = _run_certification(runner, config)
    certificate.model["name"] = name or certificate.model["name"]
    record_exclusions(certificate, excluded_count)
    return certificate


def certify_model(model: str, config: CertifyConfig, output_dir: Path) -> Certificate:
    """Writes certificate.json and certificate.html. After an interruption, the same call resumes."""
    loaded, source, (data, available_count, excluded_count) = sampling.load_model_and_sample(model, config)
    if config.sigma is None and loaded.config and not find_vote(loaded.model):
        config = dataclasses.replace(config, sigma=loaded.config.sigma)
    data_hash = data.compute_hash()
    identity = hash_model(loaded.model), data_hash, config, get_versions()
    _logger.info(
        "Certifying %s on %d of the %d test images of %s", loaded.name, len(data), available_count, source.dataset
    )
    with files.lock_directory(output_dir):
        output, cache = OutputDirectory(output_dir), ResultCache(output_dir, identity)
        output.check_writable(_FILE_NAMES)
        compiled = compile_model(loaded.model, data, config.batch_size if config.sigma else 1)
        certificate = _run_certification(AttackRunner(compiled, data, config.seed, cache, progress=True), config)
        certificate.model["name"] = loaded.name
        record_exclusions(certificate, excluded_count)
        certificate.settings |= sampling.describe_evaluation(config, source, data_hash, available_count)
        for name in _FILE_NAMES:
            with output.write_file(name) as path:
                certificate.save(path)
        cache.clear()
    return certificate


def _run_certification(runner: AttackRunner, config: SmoothingConfig) -> Certificate:
    classifier = runner.model.classifier
    if config.sigma:
        settings = {name: getattr(config, name) for name in ("sigma", "samples", "selection_samples", "alpha")}
        method, norm, guarantee = "gaussian", "l2", _GAUSSIAN_GUARANTEE.format(**settings)
        max_radius = gaussian.compute_radius(config.samples, config.samples, config.sigma, config.alpha)
        if max_radius <= 0:
            raise InputError(f"`samples={config.samples}` cannot certify any image at `alpha={config.alpha}`.")
        results = gaussian.certify_smoothed(runner, config)
    elif vote := find_certified_vote(classifier):
        settings = {name: getattr(vote.dither, name) for name in vote.dither.settings}
        method, norm, guarantee, max_radius = "ordered_dither", "l1", _DITHER_GUARANTEE, vote.dither.max_radius
        results = certified.certify_vote(runner, vote)
    elif find_vote(classifier):
        raise InputError("This network's output is random, or depends on its batch, so its vote has no certificate.")
    else:
        raise InputError(
            "Only a model that is an ordered dither's vote, with no layer or preprocessing before or after it, has an "
            "exact certificate. Train with defense ordered_dither, or set `sigma` to certify the smoothed model."
        )
    certificate = Certificate(
        method=method,
        norm=norm,
        guarantee=guarantee,
        max_radius=max_radius,
        radii=results["radii"],
        predictions=results["predictions"],
        labels=runner.labels,
        ids=runner.data.ids,
        files=[runner.data.files[index] for index in runner.data.ids] if runner.data.files else None,
        model={"name": getattr(classifier, "name", "model"), "sha256": hash_model(classifier)},
        settings=settings | {"seed": runner.seed},
        versions=get_versions(),
    )
    warnings = diagnostics.check_clean_accuracy(certificate.clean_accuracy, runner.model.class_count)
    certificate.notes += [warning.message for warning in warnings]
    return certificate
