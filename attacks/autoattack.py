"""The standard suite of Croce and Hein, "Reliable Evaluation of Adversarial Robustness" (2020)."""

import dataclasses

import numpy as np

from attacks.apgd import APGD
from attacks.base import FixedBudgetAttack
from attacks.candidates import BestCandidates, run_restarts
from attacks.fab import FAB
from attacks.inputs import AttackInputs
from attacks.oracle import Oracle
from attacks.square import Square
from attacks.square_l2 import SquareL2
from attacks.threats import L2


@dataclasses.dataclass(frozen=True)
class AutoAttack(FixedBudgetAttack):
    """APGD, targeted APGD, targeted FAB and Square, each on the images that the earlier ones did not break."""

    def __post_init__(self) -> None:
        FAB(self.threat)  # It refuses any threat but L∞ and L2.

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        square = (SquareL2 if isinstance(self.threat, L2) else Square)(self.threat)
        attacks = APGD(self.threat), APGD(self.threat, loss="dlr", rivals=9), FAB(self.threat), square

        def run_attack(index: int, indices: np.ndarray) -> BestCandidates:
            return attacks[index].search(model, inputs.select(indices), 4 * seed + index)

        return run_restarts(inputs, len(attacks), run_attack)
