"""Train image classifiers behind an input filter, and find out how robust they really are."""

import importlib
from typing import TYPE_CHECKING, Any

from defenselab.registries import (
    DefenseSpec,
    register_architecture,
    register_attack,
    register_defense,
    register_objective,
)

__version__ = "0.4.0"
__all__ = [
    "Certificate",
    "DefenseSpec",
    "Report",
    "TrainResult",
    "TrainingObjective",
    "audit",
    "certify",
    "export_model",
    "load_model",
    "register_architecture",
    "register_attack",
    "register_defense",
    "register_objective",
    "train",
]

# Imported on first use, so that `--help` does not load Keras.
_LAZY_EXPORTS = {
    "Certificate": "report.certificate",
    "Report": "report.report",
    "TrainResult": "api",
    "TrainingObjective": "training.objectives",
    "audit": "evaluation.audit",
    "certify": "certification.certify",
    "export_model": "serving.export",
    "load_model": "models.loading",
    "train": "api",
}

if TYPE_CHECKING:
    from defenselab.api import TrainResult, train
    from defenselab.certification.certify import certify
    from defenselab.evaluation.audit import audit
    from defenselab.models.loading import load_model
    from defenselab.report.certificate import Certificate
    from defenselab.report.report import Report
    from defenselab.serving.export import export_model
    from defenselab.training.objectives import TrainingObjective
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module 'defenselab' has no attribute {name!r}")
        return getattr(importlib.import_module(f"defenselab.{_LAZY_EXPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
