"""The attacks that `attacks` and `extra_attacks` can name."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

import attacks
import bfnet
from attacks import APGD, Attack, Oracle, Threat, surrogates
from defenselab import protocols
from defenselab.defenses.preprocessor import find_preprocessor
from defenselab.evaluation.runner import AttackRunner
from defenselab.evaluation.state import Stage
from defenselab.registries import ATTACKS, AttackPreset
from prefilter.errors import InputError


class AttackContext:
    """What an attack can be built from: the threat, the paper's attack and the model's surrogates."""

    def __init__(self, runner: AttackRunner, threat: Threat) -> None:
        self.runner, self.threat = runner, threat
        is_bilateral = isinstance(
            find_preprocessor(runner.model.classifier), bfnet.BilateralFilter | bfnet.AdaptiveFilter
        )
        self.paper_pgd, self.paper = protocols.create_paper_pgd(threat, runner.data.shape, is_bilateral)

    @functools.cached_property
    def sample(self) -> np.ndarray:
        return self.runner.model.sample

    @functools.cached_property
    def surrogates(self) -> dict[str, Oracle]:
        classifiers = surrogates.build_surrogates(self.runner.model.classifier, self.sample[:4])
        return {name: Oracle(classifier, self.sample, len(self.sample)) for name, classifier in classifiers.items()}

    @functools.cached_property
    def relaxed_model(self) -> Oracle | None:
        classifier = surrogates.build_relaxed_model(self.runner.model.classifier)
        return Oracle(classifier, self.sample, len(self.sample)) if classifier else None

    def create_stage(self, attack: str | Attack, attacks_all: bool = True) -> Stage:
        if isinstance(attack, Attack):
            if attack.targeted:
                raise InputError(f"Expected an untargeted attack. Received {attack}.")
            return Stage(type(attack).__name__, "custom", attack, attacks_all)
        name = {"fgsm": "FGSM", "pgd": f"PGD-{self.paper_pgd.steps}"}.get(attack, attack)
        return Stage(name, ATTACKS[attack].kind, ATTACKS[attack].build(self), attacks_all)


def _create_multiplicative_pgd(norm: str, context: AttackContext) -> Attack:
    has_norm = protocols.get_norm_name(context.threat) == norm
    return protocols.create_halftoning_pgd(context.threat if has_norm else protocols.create_threat(norm, None, ()))


def _create_surrogate_apgd(name: str, context: AttackContext) -> Attack:
    if name in context.surrogates:
        return attacks.Transfer(APGD(context.threat), context.surrogates[name])
    if name == "transfer":
        raise InputError("Found no filter to remove from this model, so there is nothing to transfer from.")
    return APGD(context.threat)  # Our own filters already pass the gradient straight through.


_PRESETS: dict[str, tuple[str, Callable[[AttackContext], Attack]]] = {
    "fgsm": ("paper", lambda context: attacks.FGSM(context.threat)),
    "pgd": ("paper", lambda context: context.paper_pgd),
    "pgd_cw": ("paper", lambda context: dataclasses.replace(context.paper_pgd, loss="cw")),
    "mim": ("paper", lambda context: attacks.MIM(context.threat)),
    "mult_linf": ("paper", functools.partial(_create_multiplicative_pgd, "ratio_linf")),
    "mult_l2": ("paper", functools.partial(_create_multiplicative_pgd, "ratio_l2")),
    "apgd": ("gradient", lambda context: APGD(context.threat)),
    "apgd_dlr": ("gradient", lambda context: APGD(context.threat, loss="dlr")),
    "apgd_targeted": ("gradient", lambda context: APGD(context.threat, loss="dlr", rivals=9)),
    "restarts": ("gradient", lambda context: attacks.Restarts(APGD(context.threat))),
    "eot": ("adaptive", lambda context: attacks.EOT(APGD(context.threat), 8, 1 / 255)),
    "bpda": ("adaptive", functools.partial(_create_surrogate_apgd, "bpda")),
    "transfer": ("adaptive", functools.partial(_create_surrogate_apgd, "transfer")),
    "square": ("search", lambda context: attacks.Square(context.threat)),
    "random_search": ("search", lambda context: attacks.RandomSearch(context.threat)),
    "boundary_search": ("search", lambda context: attacks.BoundarySearch(context.threat)),
    "fab": ("gradient", lambda context: attacks.FAB(context.threat)),
    "autoattack": ("gradient", lambda context: attacks.AutoAttack(context.threat)),
    "deepfool": ("distance", lambda _: attacks.DeepFool()),
    "cw": ("distance", lambda _: attacks.CarliniWagnerL2()),
    "lbfgs": ("distance", lambda _: attacks.LBFGS()),
}
for _name, _preset in _PRESETS.items():
    ATTACKS.add(_name, AttackPreset(*_preset), __name__)
