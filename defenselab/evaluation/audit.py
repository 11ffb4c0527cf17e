"""The audit: an upper bound on a model's robust accuracy."""

import dataclasses
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import defenselab
from attacks import Attack, Threat, scores
from attacks.estimators import FallbackGradient
from defenselab import protocols
from defenselab.config import EvalConfig, ModelConfig
from defenselab.data import arrays
from defenselab.data.classes import match_classes
from defenselab.defenses.preprocessor import find_preprocessor
from defenselab.evaluation import curve, diagnostics, gallery, random_models, suite, unaware
from defenselab.evaluation.gradient_checks import check_gradients
from defenselab.evaluation.presets import AttackContext
from defenselab.evaluation.runner import AttackRunner, compile_model
from defenselab.evaluation.sampling import sample_unseen_examples
from defenselab.evaluation.schedule import AttackSchedule
from defenselab.evaluation.state import MISCLASSIFIED, NOT_BROKEN, EvaluationState
from defenselab.models.loading import get_class_names, get_training_data, load_source
from defenselab.registries import DefenseSpec
from defenselab.report.certificate import Certificate
from defenselab.report.report import CurvePoint, Report
from defenselab.report.statistics import compute_wilson_interval
from defenselab.storage.hashes import hash_model
from prefilter import backend
from prefilter.errors import InputError


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    threat: Threat | Sequence[Threat] = (),
    effort: str = "standard",
    *,
    attacks: Sequence[str | Attack] | None = None,
    extra_attacks: Sequence[str | Attack] = (),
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
) -> Report:
    """Runs the paper's attack, then stronger attacks that are chosen from the model's behavior.

    Args:
        model: What `load_model` accepts, such as a Keras model, a PyTorch module or any callable.
        images: An array in [0, 1] or of uint8, or an iterable of (images, labels) batches.
        labels: Class indices or one-hot rows. Omit them with batches.
        threat: Such as `attacks.Linf(8 / 255)`, or several of one norm, of which the largest is the headline.
        effort: "quick", "standard" or "thorough".
        attacks: Attacks, or their registered names, to run in place of the audit. Empty means clean accuracy alone.
        extra_attacks: Attacks, or their registered names, to run afterwards on the examples not yet broken.
        seed: The same seed, inputs and batch size give the same report.
        batch_size: The most images per pass. The default depends on their size and the device.
        progress: Whether to show progress bars.
        defense: As in `load_model`.
        input_range: As in `load_model`.
        mean: As in `load_model`.
        std: As in `load_model`.
        channel_order: As in `load_model`.
        output_key: As in `load_model`.
        **defense_options: As in `load_model`.

    Returns:
        A report whose `robust_accuracy` is the fraction of images for which no adversarial example was found.
    """
    config = ModelConfig.from_arguments(locals())
    EvalConfig(effort=effort, seed=seed, batch_size=batch_size)  # type: ignore[arg-type]
    labels, threat = (None, labels) if isinstance(labels, Threat) else (labels, threat)
    threats = list(threat) if isinstance(threat, Sequence) else [threat]
    if not threats or not all(isinstance(each, Threat) and type(each) is type(threats[0]) for each in threats):
        raise InputError(
            f"Expected a `threat` such as attacks.Linf(8 / 255), or several of one norm. Received {threat!r}."
        )
    *smaller_budgets, eps = sorted({each.eps for each in threats})
    runner, name, excluded_count = create_array_runner(model, images, labels, config, seed, batch_size, progress)
    report, state = run_evaluation(runner, type(threats[0])(eps), effort, attacks, extra_attacks, True, smaller_budgets)
    report.model["name"] = name or report.model["name"]
    record_exclusions(report, excluded_count)
    adversarial_images = np.concatenate(
        [np.zeros((0, *runner.data.shape), np.float32), *(batch for _, batch in state.iterate_examples())]
    )
    report.adversarial_source = {"x": adversarial_images, **state.get_example_metadata()}
    return report


def create_array_runner(
    model: Any, images: Any, labels: Any, config: ModelConfig, seed: int, batch_size: int | None, progress: bool
) -> tuple[AttackRunner, str | None, int]:
    """Also returns the name of a model that had to be loaded, and the number of training images that were excluded."""
    data = arrays.concatenate_batches(images) if labels is None else arrays.create_split(images, labels)
    training_data, class_names, name = get_training_data(model), get_class_names(model), None
    if config != ModelConfig() or not callable(model):
        loaded = load_source(model, config).with_image_shape(data.shape).apply_config(config)
        model, training_data, class_names, name = loaded.model, loaded.training_data, loaded.class_names, loaded.name
    data, _, excluded_count = sample_unseen_examples(data, training_data.digests)
    compiled = compile_model(model, data, batch_size)
    data = match_classes(data, class_names, compiled.class_count)
    return AttackRunner(compiled, data, seed, progress=progress), name, excluded_count


def record_exclusions(report: Report | Certificate, excluded_count: int) -> None:
    report.settings["excluded_training_images"] = excluded_count
    if excluded_count:
        report.notes.append(f"{excluded_count:,} images were excluded, because the model was trained on them.")


def run_evaluation(
    runner: AttackRunner,
    threat: Threat,
    effort: str,
    attacks: Sequence[str | Attack] | None = None,
    extra_attacks: Sequence[str | Attack] = (),
    is_aware: bool = True,
    smaller_budgets: Sequence[float] = (),
    keep_examples: bool = True,
) -> tuple[Report, EvaluationState]:
    """An attacker that is not aware attacks the model without its filter, and yields no robust accuracy."""
    random_model = runner.model if runner.model.is_random else None
    if random_model:
        runner.model = scores.average_over_draws(random_model, random_models.SEARCH_DRAWS)
    state, count = EvaluationState(runner, threat, keep_examples or random_model is not None), len(runner.data)
    context = AttackContext(state.runner, threat)
    attacks = unaware.BFNET_ATTACKS if attacks is None and not is_aware else attacks
    stages = [context.create_stage(attack) for attack in attacks or ()]
    stages += [context.create_stage(attack, attacks_all=False) for attack in extra_attacks]
    if smaller_budgets and (attacks is not None or random_model):
        raise InputError(
            "Several values of `eps` apply only to the audit of a deterministic model. Evaluate each in turn."
        )
    warnings = list(diagnostics.check_clean_accuracy(len(state.correct_indices) / count, state.model.class_count))
    notes: list[str] = []
    points: list[CurvePoint] = []
    unaware_rows = []
    if not is_aware:
        if (
            not stages
            or {"bpda", "transfer"} & {stage.name for stage in stages}
            or find_preprocessor(state.model.classifier) is None
            or "transfer" not in context.surrogates
        ):
            raise InputError("An unaware attacker needs a model with a filter, and attacks that ignore the filter.")
        unaware_rows = unaware.run_unaware_attacks(state.runner, context.surrogates["transfer"], stages)
        warnings.append(diagnostics.UNAWARE_ATTACKER)
    is_attacked, paper_name = is_aware and (attacks is None or len(stages) > 0), context.create_stage("pgd").name
    if is_attacked and threat.radius > 0 and len(state.correct_indices):
        gradients = check_gradients(state, "output")
        if attacks is None:
            points, audit_warnings = _run_audit(state, context, suite.EFFORTS[effort], smaller_budgets)
            warnings += audit_warnings
        else:
            warnings.append(diagnostics.NAMED_ATTACKS_ONLY)
        runner.model = runner.model.with_estimator(FallbackGradient(threat)) if stages else runner.model
        for stage in stages:
            state.run_stage(stage)
        warnings += diagnostics.check_gradient_diagnostics(gradients, state.nan_gradients)
        warnings += diagnostics.check_attack_results(state.rows, paper_name, count)
        notes += diagnostics.create_notes(gradients)
    accuracies = len(state.correct_indices) / count, len(state.robust_indices) / count
    if random_model:
        accuracies = random_models.score_on_new_draws(state, context, random_model, is_attacked and attacks is None)
        notes.append(random_models.PROTOCOL)

    # With no budget or no correct image, the audit runs no attack, and the paper's attack would change nothing.
    default = accuracies[0] if is_attacked and attacks is None else None
    paper_accuracy = next((row.accuracy_alone for row in state.rows if row.name == paper_name), default)
    causes = {NOT_BROKEN: None, MISCLASSIFIED: "clean"} | {index: row.name for index, row in enumerate(state.rows)}
    names = None if attacks is None else [name if isinstance(name, str) else type(name).__name__ for name in attacks]
    radii = state.certified_radii
    report = Report(
        clean_accuracy=accuracies[0],
        robust_accuracy=accuracies[1] if is_attacked else None,
        interval=compute_wilson_interval(round(accuracies[1] * count), count) if is_attacked else None,
        clean_top5_accuracy=float(state.is_in_top_five.mean()),
        paper={"paper": context.paper, "attack": paper_name, "accuracy": paper_accuracy}
        if paper_accuracy is not None and not threat.is_sparse  # Neither paper uses L1.
        else None,
        warnings=[warning.message for warning in warnings],
        warning_codes=[warning.code for warning in warnings],
        notes=notes,
        threat={"norm": protocols.get_norm_name(threat), "eps": threat.eps},
        attacks=state.rows,
        curve=_fit_curve(points, threat.eps, *accuracies),
        settings={
            "suite": suite.VERSION,
            "effort": effort,
            "attacks": names,
            "seed": state.runner.seed,
            "batch_size": state.model.batch_size,
        },
        model={"name": getattr(state.model.classifier, "name", "model"), "sha256": hash_model(state.model.classifier)},
        versions=get_versions(),
        images={
            "id": state.data.ids.tolist(),
            "file": [state.data.files[i] for i in state.data.ids] if state.data.files else None,
            "label": state.labels.tolist(),
            "clean_prediction": state.clean_predictions.tolist(),
            "worst_prediction": state.predictions.tolist(),
            "broken_by": [causes[cause] for cause in state.broken_by],
        },
        gallery=gallery.select_examples(state),
        unaware=unaware_rows,
        certified_accuracy=None if radii is None else float((radii >= threat.eps).mean()),
    )
    return report, state


def _run_audit(
    state: EvaluationState, context: AttackContext, effort: suite.Effort, smaller_budgets: Sequence[float]
) -> tuple[list[CurvePoint], list[diagnostics.Diagnostic]]:
    for name in ("fgsm", "pgd"):  # As in the papers, these use the model's own output and gradient.
        state.run_stage(context.create_stage(name))
    if not state.model.is_random:
        state.runner.model = scores.recover_logits(state.model, scores.sample_boundaries(state.model, context.sample))
    schedule = AttackSchedule(
        state, context, check_gradients(state, "logits"), effort, state.threat, state.correct_indices
    )
    unconverged_count = max(schedule.run(), curve.audit_smaller_budgets(schedule, smaller_budgets))
    other_budgets = [threat.eps for threat in curve.run_curve_attacks(schedule)]
    # No ratio changes a black pixel, so an unbounded multiplicative attack may fail.
    unbounded_accuracy = (
        curve.run_self_check(schedule) if protocols.get_norm_name(state.threat) in ("linf", "l2", "l1") else 0
    )
    points = curve.compute_curve(schedule, [state.threat.eps, *smaller_budgets], other_budgets)
    return points, list(diagnostics.check_conclusiveness(unconverged_count, unbounded_accuracy))


def _fit_curve(points: list[CurvePoint], eps: float, clean_accuracy: float, robust_accuracy: float) -> list[CurvePoint]:
    """Makes the curve pass through both accuracies, which extra attacks or new draws may have changed."""
    fitted = []
    for index, point in enumerate(points):
        low, high = (robust_accuracy * (point.eps <= eps), robust_accuracy if point.eps >= eps else clean_accuracy)
        fitted.append(
            dataclasses.replace(point, accuracy=min(max(point.accuracy, low), high) if index else clean_accuracy)
        )
    return fitted


def get_versions() -> dict[str, str]:
    versions = {name: sys.modules[name].__version__ for name in ("keras", "numpy", backend.NAME)}
    if "cleverhans" in sys.modules:
        versions["cleverhans"] = importlib.metadata.version("cleverhans")
    device = "accelerator" if backend.has_accelerator() else "cpu"
    return {"defenselab": defenselab.__version__, "backend": backend.NAME, "device": device, **versions}
