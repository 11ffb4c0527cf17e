"""Fills in a run's options from its data, its architecture and its objective."""

import dataclasses

from defenselab.config import ResolvedTrainConfig, TrainConfig, infer_dataset_family
from defenselab.data.split import Split
from defenselab.options import with_defaults
from defenselab.registries import ARCHITECTURES, OBJECTIVES, Architecture
from defenselab.training.objectives import GaussianObjective
from prefilter.errors import InputError

# For an architecture that declares no defaults of its own.
_GENERIC_DEFAULTS = {
    "optimizer": "adam",
    "l2": 0.0,
    "batch_size": 128,
    "epochs": 12,
    "attack_steps": 5,
    "sgd_rate": 0.1,
    "adam_rate": 1.5e-3,
}


def resolve_defaults(config: TrainConfig, data: Split, architecture: Architecture | None = None) -> ResolvedTrainConfig:
    """`data` is what will be trained on. `architecture` replaces the one that `config.model` names."""
    is_mnist, adv = infer_dataset_family(data.shape) == "mnist", config.adv or config.defense.default_objective
    config, objective = dataclasses.replace(config, adv=adv), OBJECTIVES[adv]
    model = config.model or config.defense.default_architecture or ("mnist_cnn" if is_mnist else "resnet18")
    defaults = {**_GENERIC_DEFAULTS, "augment": not is_mnist, **(architecture or ARCHITECTURES[model]).defaults}
    config = with_defaults(
        config,
        **{key: value for key, value in defaults.items() if key not in ("attack_steps", "sgd_rate", "adam_rate")},
    )
    config = objective.resolve_defaults(config, data.shape, defaults)
    if config.sigma is not None and not issubclass(objective, GaussianObjective):
        raise InputError("`sigma` applies only to `adv=gaussian`.")
    if config.defense.name == "ordered_dither" and (config.eps, config.sigma) != (None, None):
        raise InputError(f"`defense=ordered_dither` trains with no attack or noise. Omit `adv={adv}`.")
    resolved = ResolvedTrainConfig(**vars(config) | {"model": model, "norm": objective.norm})
    batch_size = min(resolved.batch_size, len(data))
    resolved = dataclasses.replace(resolved, batch_size=batch_size, defense=config.defense.resolve_defaults(data.shape))
    learning_rate = defaults["sgd_rate"] * batch_size / 256 if config.optimizer == "sgd" else defaults["adam_rate"]
    return with_defaults(resolved, steps_per_epoch=len(data) // batch_size, learning_rate=learning_rate)
