"""Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples" (2015)."""

import dataclasses

from attacks.losses import Loss
from attacks.projected_gradient import PGDConfig, ProjectedGradientAttack


@dataclasses.dataclass(frozen=True)
class FGSM(ProjectedGradientAttack):
    """One step of the whole budget, from the clean image."""

    @property
    def config(self) -> PGDConfig:
        return PGDConfig(1, self.threat.radius, False, Loss("ce", self.targeted))
