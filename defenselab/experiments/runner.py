"""Trains and measures what the tables ask for. Every result is cached."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

import attacks
import defenselab
from attacks import Attack
from defenselab import protocols
from defenselab.adaptive import run as adaptive
from defenselab.config import DataConfig, EvalConfig
from defenselab.evaluation import evaluate, sampling
from defenselab.evaluation.runner import AttackRunner, Chunk, compile_model
from defenselab.experiments import features
from defenselab.experiments.declaration import Estimate, ModelSpec, SkippedExperiment
from defenselab.models import pretrained
from defenselab.storage import files
from defenselab.storage.cache import Arrays, ResultCache
from defenselab.storage.hashes import hash_model, hash_value
from defenselab.training import loop

_logger = logging.getLogger(__name__)


class ExperimentRunner:
    """`datasets` locates "mnist", "cifar10" and "imagenet". Runs and reports are stored under `work_dir`."""

    def __init__(self, work_dir: Path, datasets: Mapping[str, DataConfig]) -> None:
        self.work_dir, self.datasets, self._cache = work_dir, datasets, ResultCache(work_dir)
        self._identities: dict[ModelSpec, tuple[str | None, str]] = {}
        self._trained_names: set[str] = set()
        self._get_attack_runner = functools.lru_cache(1)(self._create_attack_runner)

    def measure_accuracy(self, spec: ModelSpec, attack: Attack | None = None) -> Estimate:
        """On the attack's own output, as the papers count."""
        return self._create_estimate(spec, ~self._run_attack(spec, attack)["success"])

    def measure_success_rate(self, spec: ModelSpec, attack: Attack) -> Estimate:
        return self._create_estimate(spec, self._run_attack(spec, attack)["success"])

    def audit_accuracy(self, spec: ModelSpec, attack: Attack) -> Estimate:
        return self._create_estimate(spec, self._find_robust(spec, attack))

    def audit_success_rate(self, spec: ModelSpec, attack: Attack) -> Estimate:
        return self._create_estimate(spec, ~self._find_robust(spec, attack))

    def _create_estimate(self, spec: ModelSpec, outcomes: np.ndarray) -> Estimate:
        return Estimate.from_outcomes(outcomes, self._identities[spec][1][:16])

    def measure_distance(self, spec: ModelSpec, norm: str, scale: float, *candidates: Attack) -> Estimate:
        """The mean distance to the nearest example of these attacks, over the correct images that they broke."""
        nearest = np.min([self._run_attack(spec, attack)[norm] for attack in candidates], axis=0)
        return Estimate.from_values(scale * nearest[np.isfinite(nearest) & (nearest > 0)])

    def measure_feature_change(self, spec: ModelSpec, attack: Attack, is_relative: bool) -> Estimate:
        def compare() -> Arrays:
            return features.compare_features(
                self._get_attack_runner(spec), attack, self.work_dir / spec.name / "features.png"
            )

        arrays = self._get_or_compute(compare, "features", spec, attack)
        return Estimate.from_values(arrays["change"] / arrays["magnitude"].mean() if is_relative else arrays["change"])

    def measure_unaware(
        self, spec: ModelSpec, method: str, version: str, count: str, total: str = "images"
    ) -> Estimate:
        """One count from the adaptive filter's cross-validation, as a fraction of another."""
        row = next(row for row in self._read_adaptive_results(spec)["unaware"][method] if row["name"] == version)
        return Estimate.from_count(row[count], row[total])

    def measure_aware(self, spec: ModelSpec) -> Estimate:
        results = self._read_adaptive_results(spec)
        return Estimate.from_count(results["aware"]["standing"], results["images"])

    def _get_or_compute(self, compute: Callable[[], Arrays], kind: str, spec: ModelSpec, *details: object) -> Arrays:
        if spec not in self._identities:
            runner = self._get_attack_runner(spec)
            self._identities[spec] = hash_model(runner.model.classifier), runner.data.compute_hash()
        return self._cache.get_or_compute(hash_value((kind, self._identities[spec], details))[:24], compute)

    def _train_model(self, spec: ModelSpec) -> str:
        """Trains or resumes the model unless that is finished, and returns its path or name."""
        if spec.training is None:
            return spec.name
        config, run_dir = (
            dataclasses.replace(spec.training, **vars(self.datasets[spec.data])),
            self.work_dir / spec.name,
        )
        train = adaptive.train_adaptive_filter if config.defense.name == "adaptive" else loop.run_training
        with _skip_without_weights():
            if spec.name not in self._trained_names:
                train(config, run_dir)  # A finished run only checks its config and data.
                self._trained_names.add(spec.name)
        return str(run_dir)

    def _read_adaptive_results(self, spec: ModelSpec) -> dict:
        return files.read_versioned_json(Path(self._train_model(spec), adaptive.RESULTS_FILE), adaptive.FORMAT_VERSION)

    def _create_attack_runner(self, spec: ModelSpec) -> AttackRunner:
        with _skip_without_weights():
            config = EvalConfig(defense=spec.defense, limit=spec.image_count, **vars(self.datasets[spec.data]))
            loaded, _, (data, *_) = sampling.load_model_and_sample(self._train_model(spec), config)
        if len(data) < spec.image_count:
            raise SkippedExperiment(f"It needs {spec.image_count} test images, and there are {len(data)}.")
        return AttackRunner(compile_model(loaded.model, data), data)

    def _run_attack(self, spec: ModelSpec, attack: Attack | None) -> Arrays:
        def measure(chunk: Chunk) -> Arrays:
            _, inputs, result = chunk
            if result is None:
                return {"success": inputs.logits.argmax(axis=1) != inputs.labels}
            linf = np.where(result.success, attacks.Linf(0).compute_distance(inputs.images, result.images), np.inf)
            return {"success": result.success, "l2": result.distance, "linf": linf}

        def run() -> Arrays:
            _logger.info("%s: %s", spec.name, attack or "clean images")
            return self._get_attack_runner(spec).run(hash_value(attack)[:16], attack, measure)

        return self._get_or_compute(run, "attack", spec, attack)

    def _find_robust(self, spec: ModelSpec, attack: Attack) -> np.ndarray:
        """Returns a mask of the images that neither the attack nor the audit of its threat breaks."""
        threat = attack.threat
        is_broken = (
            self._run_attack(spec, attack)["success"] | self._run_attack(spec, attacks.APGD(threat, 10))["success"]
        )
        if is_broken.all():
            return ~is_broken

        def audit() -> Arrays:
            options = {"defense": spec.defense, "effort": spec.effort, "limit": spec.image_count, "eps": (threat.eps,)}
            config = EvalConfig(**options, **vars(self.datasets[spec.data]), norm=protocols.get_norm_name(threat))  # type: ignore[arg-type]
            output_dir = self.work_dir / "audits" / f"{spec.name}-{hash_value((spec, threat))[:8]}"
            report = evaluate.evaluate_model(self._train_model(spec), config, output_dir)
            return {"is_robust": np.array([cause is None for cause in report.images["broken_by"]])}

        # An earlier release's audit may be weaker.
        is_robust = self._get_or_compute(audit, "audit", spec, threat, spec.effort, defenselab.__version__)["is_robust"]
        return is_robust & ~is_broken


@contextlib.contextmanager
def _skip_without_weights() -> Iterator[None]:
    try:
        yield
    except pretrained.MissingWeightsError as error:
        raise SkippedExperiment(str(error)) from error
