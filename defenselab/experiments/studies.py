"""Our own comparisons on CIFAR-10 at L∞ 8/255."""

import dataclasses
from collections.abc import Iterator

import attacks
from defenselab import protocols
from defenselab.config import TrainConfig
from defenselab.experiments.declaration import Cell, Claim, Measurement, ModelSpec, Table
from defenselab.registries import create_defense

_THREAT = attacks.Linf(8 / 255)
_COLUMN = "Its paper's attack"


def create_small_cifar_spec(defense: str, adv: str = "pgd") -> ModelSpec:
    config = TrainConfig(model="cifar_cnn", defense=create_defense(defense), adv=adv, epochs=7 if adv == "pgd" else 3)
    return ModelSpec(f"cifar10-cifar_cnn-{defense}-{adv}", "cifar10", 500, config)


def _create_resnet_spec(defense: str) -> ModelSpec:
    config = TrainConfig(model="resnet18", defense=create_defense(defense), adv="pgd", attack_steps=5, epochs=24)
    return ModelSpec(f"cifar10-resnet18-{defense}-pgd", "cifar10", 1000, config)


def _declare_row(row: str, spec: ModelSpec | None) -> Iterator[Cell]:
    pgd = protocols.create_paper_pgd(_THREAT, (32, 32, 3), row == "bilateral")[0]
    yield Cell(row, "Clean", None, spec, Measurement("measure_accuracy"))
    yield Cell(row, _COLUMN, None, spec, Measurement("measure_accuracy", (pgd,)), Measurement("audit_accuracy", (pgd,)))


def _declare_filters(full: bool) -> Iterator[Cell]:
    for defense in ("none", "bilateral", "halftone"):
        yield from _declare_row(defense, _create_resnet_spec(defense) if full else create_small_cifar_spec(defense))
    recipe = TrainConfig(model="resnet18", defense=create_defense("none"), epochs=80, weight_average=0.998, awp=0.005)
    best = ModelSpec("cifar10-resnet18-recipe", "cifar10", 1000, recipe)
    yield from _declare_row("none, with weight averaging and AWP", best if full else None)


def _declare_votes(full: bool) -> Iterator[Cell]:
    def base(defense: str) -> ModelSpec:
        return (
            _create_resnet_spec(defense)
            if full
            else dataclasses.replace(create_small_cifar_spec(defense), image_count=100)
        )

    for defense in ("none", "halftone"):
        yield from _declare_row(defense, base(defense))
    for votes, levels in ((4, 2), (16, 2), (16, 16), (32, 2)):
        vote = create_defense("halftone_vote", votes=votes, vote_spread=levels / 255)
        yield from _declare_row(f"{votes} votes, ±{levels}/255", dataclasses.replace(base("halftone"), defense=vote))
    single = base("halftone")
    config = dataclasses.replace(single.training, defense=create_defense("halftone_vote", votes=4))  # type: ignore[type-var]
    yield from _declare_row(
        "trained through 4 votes", ModelSpec(f"{single.name}-4-votes", "cifar10", single.image_count, config)
    )
    yield from _declare_row("trained through 16 votes", _create_resnet_spec("halftone_vote") if full else None)


def _create_claim(text: str, more: str, less: str, kind: str = "audited") -> Claim:
    return Claim(text, (more, _COLUMN, kind), (less, _COLUMN, kind))


TABLES = {
    "filters": Table(
        "The two filters on CIFAR-10 at L∞ 8/255",
        "Percent correct, after PGD training. The paper's attack is PGD-20 for the "
        "bilateral filter and PGD-5 for the others.",
        _declare_filters,
        (
            _create_claim("Under its paper's attack, the halftone beats no filter", "halftone", "none", "reproduced"),
            _create_claim("The halftone adds robustness", "halftone", "none"),
            _create_claim("The bilateral filter adds robustness", "bilateral", "none"),
        ),
        intervals=True,
    ),
    "vote": Table(
        "A vote over several halftones",
        "Percent correct. The vote is put on the finished halftone model of the table above, except in a row "
        "that trains through it, at ±2/255, and so against averaged gradients.",
        _declare_votes,
        (
            _create_claim("Sixteen votes beat one halftone", "16 votes, ±2/255", "halftone"),
            _create_claim("Sixteen votes beat no filter", "16 votes, ±2/255", "none"),
        ),
        intervals=True,
    ),
}
