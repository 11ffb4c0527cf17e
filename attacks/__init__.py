"""Adversarial attacks on any classifier of images in [0, 1], on TensorFlow or JAX."""

import prefilter  # noqa: F401 (it configures TensorFlow, so it must be imported first)
from attacks.apgd import APGD
from attacks.autoattack import AutoAttack
from attacks.base import Attack, FixedBudgetAttack, MinimumNormAttack, Result
from attacks.boundary_search import BoundarySearch
from attacks.candidates import BestCandidates
from attacks.carlini_wagner import CarliniWagnerL2
from attacks.combinators import EOT, BoundaryNormal, Chain, FiniteDifference, Restarts, Transfer
from attacks.deepfool import DeepFool
from attacks.fab import FAB
from attacks.fgsm import FGSM
from attacks.inputs import AttackInputs
from attacks.l1 import L1
from attacks.lbfgs import LBFGS
from attacks.mim import MIM
from attacks.oracle import Oracle
from attacks.pgd import PGD
from attacks.random_search import RandomSearch
from attacks.square import Square
from attacks.square_l2 import SquareL2
from attacks.starts import DiverseRestarts, NearestBoundary
from attacks.surrogates import bpda
from attacks.threats import L2, Linf, RatioL2, RatioLinf, Threat

__all__ = [
    "APGD",
    "EOT",
    "FAB",
    "FGSM",
    "L1",
    "L2",
    "LBFGS",
    "MIM",
    "PGD",
    "Attack",
    "AttackInputs",
    "AutoAttack",
    "BestCandidates",
    "BoundaryNormal",
    "BoundarySearch",
    "CarliniWagnerL2",
    "Chain",
    "DeepFool",
    "DiverseRestarts",
    "FiniteDifference",
    "FixedBudgetAttack",
    "Linf",
    "MinimumNormAttack",
    "NearestBoundary",
    "Oracle",
    "RandomSearch",
    "RatioL2",
    "RatioLinf",
    "Restarts",
    "Result",
    "Square",
    "SquareL2",
    "Threat",
    "Transfer",
    "bpda",
]
