"""Dong et al., "Boosting Adversarial Attacks with Momentum" (2018)."""

import dataclasses

from attacks.base import check_minimums
from attacks.losses import Loss
from attacks.projected_gradient import PGDConfig, ProjectedGradientAttack


@dataclasses.dataclass(frozen=True)
class MIM(ProjectedGradientAttack):
    """Gradient ascent with momentum, from the clean image.

    Attributes:
        steps: The number of steps.
        decay: The momentum's decay factor.
        step_size: In the threat's units. By default the steps add up to two budgets.
    """

    steps: int = 10
    step_size: float | None = None
    decay: float = 1.0

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, step_size=self.threat.from_norm(0.0), decay=0)

    @property
    def config(self) -> PGDConfig:
        default_norm = self.threat.radius * min(2 / self.steps, 1)
        step_norm = default_norm if self.step_size is None else self.threat.to_norm(self.step_size)
        return PGDConfig(self.steps, step_norm, False, Loss("ce", self.targeted), self.decay)
