"""`cifar_cnn` on 200 test images: the robust accuracy, and the time. The reference keeps every iterate of PGD-100
and of 50 steps on gradients averaged over 8 noise draws, each with cross-entropy and with the margin. ART runs
APGD-CE, APGD-DLR and Square, each on the images not yet broken."""

from collections.abc import Iterator

import attacks
import defenselab
from benchmarks import inputs
from benchmarks.peers import AttackTarget
from benchmarks.timing import time_call


def measure_rows() -> Iterator[list[str]]:
    yield ["Filter", "Standard audit", "Reference", "ART", "Ratio to ART"]
    for name in ("none", "halftone"):
        yield [name, *_measure_row(AttackTarget(inputs.get_run_path(f"cifar10-cifar_cnn-{name}-pgd")))]


def _measure_row(target: AttackTarget) -> list[str]:
    threat, data = attacks.Linf(target.eps), (target.images, target.labels)

    def audit() -> float | None:
        return defenselab.audit(target.model, *data, threat).robust_accuracy

    def every_iterate() -> float:
        is_robust = target.correct.copy()
        for loss in ("ce", "margin"):
            averaged = attacks.EOT(attacks.PGD(threat, 50, loss=loss), 8, 1 / 255)
            for attack in (attacks.PGD(threat, 100, loss=loss), averaged):
                is_robust[is_robust] = ~attack(target.model, *(array[is_robust] for array in data)).broken
        return float(is_robust.mean())

    def art() -> float:
        is_robust = target.correct.copy()
        for attack in (
            *map(target.create_art_apgd, ("cross_entropy", "difference_logits_ratio")),
            target.create_art_square(),
        ):
            is_robust &= target.is_correct(target.run_art(attack, is_robust))
        return float(is_robust.mean())

    results = [time_call(runner) for runner in (audit, every_iterate, art)]
    return [
        *(f"{accuracy:.1%}, {seconds:.0f} s" for seconds, accuracy in results),
        f"{results[2][0] / results[0][0]:.1f}x",
    ]
