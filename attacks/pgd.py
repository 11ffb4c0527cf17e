"""Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks" (2018)."""

import dataclasses
import math

from attacks.base import check_minimums
from attacks.losses import Loss
from attacks.projected_gradient import PGDConfig, ProjectedGradientAttack


@dataclasses.dataclass(frozen=True)
class PGD(ProjectedGradientAttack):
    """Projected gradient ascent from a random start. Under a ratio threat this is MultAV.

    Attributes:
        steps: The number of steps.
        step_size: In the threat's units. By default the steps add up to 2.5 budgets, each at
            least a quarter of one.
        loss: "ce", "margin", "dlr", or "cw": the margin, clipped at `confidence`.
        random_start: Whether to start from a uniform sample of the ball, and not from the clean image.
    """

    steps: int = 20
    step_size: float | None = None
    loss: str = "ce"
    confidence: float = 50.0
    random_start: bool = True

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, step_size=self.threat.from_norm(0.0), confidence=0)
        _ = self.config

    @property
    def config(self) -> PGDConfig:
        if self.step_size is None:
            step_norm = self.threat.radius * min(max(2.5 / self.steps, 0.25), 1)
        else:
            step_norm = self.threat.to_norm(self.step_size)
        name, maximum = ("margin", self.confidence) if self.loss == "cw" else (self.loss, math.inf)
        return PGDConfig(self.steps, step_norm, self.random_start, Loss(name, self.targeted, maximum))
