"""Warnings and notes, each with its evidence. A warning's code is stable."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from defenselab.evaluation.gradient_checks import GradientDiagnostics
from defenselab.evaluation.schedule import get_min_success_count
from defenselab.report.report import AttackRow


class Diagnostic(NamedTuple):
    code: str
    message: str


NAMED_ATTACKS_ONLY = Diagnostic(
    "named_attacks_only", "Only the attacks that you named were run. The audit may find a much lower robust accuracy."
)
UNAWARE_ATTACKER = Diagnostic(
    "unaware_attacker",
    "Unaware attacker: these examples were made on the network alone and then filtered, which does not measure "
    "robustness. An attacker who knows the filter may do far better: omit `attacker` to see.",
)


def _report_masking(code: str, evidence: str) -> Diagnostic:
    return Diagnostic(f"masking.{code}", f"Sign of gradient masking: {evidence}")


def check_gradient_diagnostics(gradients: GradientDiagnostics, nan_gradients: int) -> Iterator[Diagnostic]:
    if gradients.zero_gradient_fraction > 0.1:
        evidence = f"{gradients.zero_gradient_fraction:.0%} of {gradients.image_count} checked images"
        yield _report_masking("zero_gradient", f"the gradient is missing or zero on {evidence}.")
    if count := max(nan_gradients, round(gradients.nan_gradient_fraction * gradients.image_count)):
        yield _report_masking("nan_gradient", f"{count:,} gradients held NaN or infinity, which was replaced by zero.")
    if gradients.has_shattered_gradients and not gradients.is_random:
        yield _report_masking(
            "shattered_gradient",
            "the gradient is shattered. For a very small step, its prediction of the loss has a median error of "
            f"{gradients.linearization_error:.0%}; the limit is 50%.",
        )
    if gradients.is_random:
        yield _report_masking("random_model", "the model gave different outputs for the same input.")
    if gradients.has_label_only_scores:
        yield _report_masking("label_only", "the scores jump at the decision boundary, so they carry only the label.")


def check_attack_results(rows: Sequence[AttackRow], paper_attack: str, image_count: int) -> Iterator[Diagnostic]:
    min_count, accuracies = get_min_success_count(image_count), {row.name: row.accuracy_alone for row in rows}
    one_step, iterative = accuracies.get("FGSM"), accuracies.get(paper_attack)
    if one_step is not None and iterative is not None and (iterative - one_step) * image_count >= 2 * min_count:
        evidence = f"Accuracy is {one_step:.1%} under FGSM and {iterative:.1%} under {paper_attack}."
        yield _report_masking("one_step_stronger", f"one step is stronger than many. {evidence}")
    first_index = next((index for index, row in enumerate(rows) if row.kind == "gradient"), None)
    counts: collections.Counter[str] = collections.Counter()
    for row in rows[first_index or 0 :]:
        if row.kind in ("search", "adaptive") and row.newly_broken:
            counts[row.name] += row.newly_broken
    if counts.total() >= min_count and (first_index is not None or iterative is not None):
        yield _report_masking(
            "black_box_stronger",
            f"black-box or adaptive attacks broke {counts.total()} of the {image_count} images after plain gradient "
            f"attacks had failed on them ({'; '.join(f'{name}: {count}' for name, count in counts.items())}).",
        )


def check_conclusiveness(unconverged_count: int, unbounded_accuracy: float) -> Iterator[Diagnostic]:
    if unconverged_count:
        yield Diagnostic(
            "inconclusive.not_converged",
            f"Inconclusive: the last cycle of attacks still broke {unconverged_count} images. Try a higher `effort`.",
        )
    if unbounded_accuracy > 0.15:
        yield Diagnostic(
            "inconclusive.unbounded_attack_fails",
            f"Inconclusive: with a budget that allows any image, the attacks failed on {unbounded_accuracy:.0%} of the "
            "robust images checked. The attacks do not work on this model, or it predicts one class everywhere.",
        )


def check_clean_accuracy(accuracy: float, class_count: int) -> Iterator[Diagnostic]:
    if accuracy <= 1 / class_count + 0.05:
        yield Diagnostic(
            "chance_accuracy",
            f"Clean accuracy, {accuracy:.1%}, is near chance for {class_count} classes. The likely causes are class "
            "order and preprocessing (see `input_range`), or too little training.",
        )


def create_notes(gradients: GradientDiagnostics) -> Iterator[str]:
    if gradients.has_softmax:
        yield "The model ends in softmax. The attacks used its logits."
    if gradients.logit_gap > 17:
        yield (
            f"The median gap between the top two logits is {gradients.logit_gap:.0f}, which saturates cross-entropy. "
            "The attacks used losses that do not saturate."
        )
