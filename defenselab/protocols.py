"""The budgets and attacks that the two papers use, by dataset family."""

from collections.abc import Sequence

import attacks
from attacks import Threat
from defenselab.config import infer_dataset_family

THREATS: dict[str, type[Threat]] = {
    "linf": attacks.Linf,
    "l2": attacks.L2,
    "l1": attacks.L1,
    "ratio_linf": attacks.RatioLinf,
    "ratio_l2": attacks.RatioL2,
}

# BFNet's ImageNet budget, 0.3 on its scale of [-1, 1].
BFNET_IMAGENET_EPS = 0.15
_LINF_BUDGETS = {"mnist": 0.3, "cifar": 8 / 255, "imagenet": 4 / 255}
# The halftoning paper's budget and step size for each of its five-step attacks.
_HALFTONING = {"linf": (8 / 255, 3 / 255), "l2": (1.0, 3.0), "ratio_linf": (1.08, 1.03), "ratio_l2": (1.3, 1.03)}
# Neither paper uses L1, so these are ours.
_HALFTONING["l1"] = (2.0, 1.0)


def get_norm_name(threat: Threat) -> str:
    return next(name for name, threat_class in THREATS.items() if isinstance(threat, threat_class))


def create_threat(norm: str, eps: float | None, image_shape: Sequence[int]) -> Threat:
    default_eps = _LINF_BUDGETS[infer_dataset_family(image_shape)] if norm == "linf" else _HALFTONING[norm][0]
    return THREATS[norm](default_eps if eps is None else eps)


def create_halftoning_pgd(threat: Threat) -> attacks.PGD:
    """Returns the halftoning paper's attack. The step size keeps its ratio to the budget."""
    eps, step_size = _HALFTONING[get_norm_name(threat)]
    return _create_pgd(threat, 5, threat.to_norm(step_size) / threat.to_norm(eps))


def create_paper_pgd(threat: Threat, image_shape: Sequence[int], is_bilateral: bool) -> tuple[attacks.PGD, str]:
    """Returns the PGD that the paper for this data and filter reports, and that paper's name."""
    family = infer_dataset_family(image_shape)
    if get_norm_name(threat) != "linf" or (family == "cifar" and not is_bilateral):
        return create_halftoning_pgd(threat), "halftoning"
    steps, step_fraction = {"mnist": (40, 1 / 30), "cifar": (20, 1 / 4), "imagenet": (40, 1 / 4)}[family]
    return _create_pgd(threat, steps, step_fraction), "BFNet"


def create_bfnet_attacks(threat: Threat, max_steps: int | None) -> dict[str, attacks.Attack]:
    """Returns the six attacks of BFNet's ImageNet tables. A `max_steps` under 100 also shortens their searches."""
    max_steps = max_steps or 1000
    is_short = max_steps < 100
    return {
        "FGSM": attacks.FGSM(threat),
        "PGD": _create_pgd(threat, min(max_steps, 40), 1 / 4),
        "MIM": attacks.MIM(threat, min(max_steps, 10)),
        "CW": attacks.CarliniWagnerL2(searches=2 if is_short else 9, steps=max_steps),
        "DeepFool": attacks.DeepFool(min(max_steps, 50), rivals=3 if is_short else 9),
        "L-BFGS": attacks.LBFGS(3 if is_short else 8, min(max(max_steps // 2, 1), 20)),
    }


def _create_pgd(threat: Threat, steps: int, step_fraction: float) -> attacks.PGD:
    return attacks.PGD(threat, steps, threat.from_norm(threat.radius * step_fraction))
