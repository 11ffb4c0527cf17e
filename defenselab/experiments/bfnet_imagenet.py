"""BFNet's Tables 1 to 3 and 6 to 9: pretrained ImageNet models."""

import functools
from collections.abc import Iterator

import attacks
from defenselab import protocols
from defenselab.adaptive.scoring import METHODS
from defenselab.config import TrainConfig
from defenselab.experiments.declaration import Cell, Claim, Measurement, ModelSpec, Table
from defenselab.registries import create_defense

V3, IRV2 = "inception_v3", "inception_resnet_v2"
_VERSIONS = ("Clean", "FGSM", "PGD", "MIM", "CW", "DeepFool", "L-BFGS")
# Row titles are keys in stored result files.
_METHOD_ROWS = METHODS | {"single": "Best single triple"}
_UNAWARE = (
    "The attacker is unaware of the filter, and its L∞ budget is 0.15 (the paper's 0.3). The bold value is the "
    "accuracy under an aware attack at only 4/255."
)
# Along FGSM, MIM, DeepFool, CW and L-BFGS.
_TABLE1 = {
    V3: (97.0, 97.5, 98.8, 99.2, 97.8),
    IRV2: (94.2, 98.4, 96.3, 98.8, 95.1),
    "resnet50_v2": (96.5, 98.0, 96.1, 98.1, 98.0),
}
# These two run along _VERSIONS.
_TABLE2 = {
    (V3, "recovered"): (95.0, 89.0, 90.7, 79.1, 89.1, 90.3, 81.3),
    (IRV2, "recovered"): (91.1, 87.2, 87.1, 75.3, 87.8, 85.0, 80.8),
    (V3, "defeated"): (95.0, 95.9, 98.0, 96.4, 94.1, 95.3, 96.2),
    (IRV2, "defeated"): (91.1, 93.1, 98.0, 94.3, 97.8, 92.0, 95.3),
}
_TABLE3 = {
    (V3, "none", 1): (78.8, 30.1, 0.2, 0.1, 0.1, 0.7, 0.0),
    (V3, "none", 5): (94.4, 65.2, 4.8, 5.5, 7.3, 0.5, 12.1),
    (V3, "adaptive", 1): (71.7, 71.0, 71.6, 63.1, 71.1, 70.1, 64.2),
    (V3, "adaptive", 5): (89.6, 84.0, 86.3, 74.6, 84.1, 85.2, 76.7),
    (IRV2, "none", 1): (80.4, 55.3, 0.8, 0.5, 0.3, 2.5, 0.0),
    (IRV2, "none", 5): (95.3, 72.1, 15.8, 10.2, 10.3, 8.5, 19.2),
    (IRV2, "adaptive", 1): (73.1, 70.1, 70.8, 60.5, 70.3, 70.5, 65.0),
    (IRV2, "adaptive", 5): (86.7, 83.1, 82.8, 71.7, 83.6, 85.6, 77.0),
}
_MODELS = ((V3, "none"), (V3, "bilateral"), (IRV2, "none"), (IRV2, "bilateral"))
# (L∞, L2) for each of _MODELS.
_DISTANCES = {
    "DeepFool": ((0.015, 0.43), (0.621, 148.29), (0.025, 0.44), (0.793, 187.45)),
    "L-BFGS": ((0.02, 0.67), (0.39, 90.52), (0.06, 0.77), (0.65, 90.65)),
}
_BUDGETS = (0.1, 0.15, 0.3, 0.5, 0.75, 1.0)
# Along _BUDGETS, for each of _MODELS.
_SUCCESSES: dict[str, tuple[tuple[float | None, ...], ...]] = {
    "FGSM": (
        (73.2, 78.6, 93.2, 99.0, 100.0, 100.0),
        (30.2, 36.6, 46.6, 63.2, 90.8, 99.8),
        (58.8, 65.6, 88.2, 98.0, 99.6, 99.6),
        (42.6, 55.4, 75.4, 91.0, 99.6, 99.6),
    ),
    "MIM": ((58.8, 65.6, 88.2, 98.0, 99.6, None), (21.0, 30.1, 42.2, 52.4, 53.4, None), (None,) * 6, (None,) * 6),
}


def _create_adaptive_spec(model: str, full: bool) -> ModelSpec:
    images = 1000 if full else 5 if model == IRV2 else 48
    steps = 1000 if full else 10
    config = TrainConfig(model=model, defense=create_defense("adaptive"), limit=images, attack_steps=steps)
    return ModelSpec(f"adaptive-{model}{'-full' * full}", "imagenet", images, config)


def _create_pretrained_spec(model: str, defense: str, full: bool) -> tuple[str, ModelSpec]:
    images = 1000 if full else 3 if model == IRV2 else 8
    return f"{model}, {defense}", ModelSpec(model, "imagenet", images, defense=create_defense(defense))


def _declare_table1(full: bool) -> Iterator[Cell]:
    for model, published in _TABLE1.items():
        for version, value in zip(("FGSM", "MIM", "DeepFool", "CW", "L-BFGS"), published, strict=True):
            recovery = Measurement(
                "measure_unaware",
                (
                    "oracle",
                    version,
                    "recovered",
                    "fooled",
                ),
            )
            yield Cell(model, version, value, _create_adaptive_spec(model, full), recovery)


def _declare_table2(full: bool) -> Iterator[Cell]:
    for (model, count), published in _TABLE2.items():
        for method, tries in (("top_five", "five tries"), ("adaptive", "one try")):
            for version, value in zip(_VERSIONS, published, strict=True):
                fraction = ("same_as_clean", "images") if version == "Clean" else (count, "fooled")
                row, measurement = (
                    f"{model}, {count}, {tries}",
                    Measurement(
                        "measure_unaware",
                        (
                            method,
                            version,
                            *fraction,
                        ),
                    ),
                )
                aware = Measurement("measure_aware") if method == "adaptive" and version == "PGD" else None
                yield Cell(
                    row,
                    version,
                    value if method == "top_five" else None,
                    _create_adaptive_spec(model, full),
                    measurement,
                    aware,
                )


def _declare_accuracies(row: str, spec: ModelSpec, method: str, top: int, published: tuple) -> Iterator[Cell]:
    for version, value in zip(_VERSIONS, published, strict=True):
        aware = Measurement("measure_aware") if (method, top, version) == ("adaptive", 1, "PGD") else None
        yield Cell(
            row,
            version,
            value,
            spec,
            Measurement(
                "measure_unaware",
                (
                    method,
                    version,
                    f"filtered_top{top}",
                ),
            ),
            aware,
        )


def _declare_table3(full: bool) -> Iterator[Cell]:
    for (model, method, top), published in _TABLE3.items():
        yield from _declare_accuracies(
            f"{model}, {method}, top-{top}", _create_adaptive_spec(model, full), method, top, published
        )


def _declare_baselines(full: bool) -> Iterator[Cell]:
    for method, title in _METHOD_ROWS.items():
        yield from _declare_accuracies(title, _create_adaptive_spec(V3, full), method, 1, (None,) * len(_VERSIONS))


def _declare_distances(name: str, full: bool) -> Iterator[Cell]:
    bfnet_attacks = protocols.create_bfnet_attacks(attacks.Linf(0), None if full else 20)
    for (model, defense), published in zip(_MODELS, _DISTANCES[name], strict=True):
        row, spec = _create_pretrained_spec(model, defense, full)
        for scale, units in ((2, "the paper's scale"), (1, "ours")):
            for norm, title, value in zip(("linf", "l2"), ("L∞", "L2"), published, strict=True):
                nearest = Measurement(
                    "measure_distance",
                    (
                        norm,
                        scale,
                        *(bfnet_attacks[each] for each in _DISTANCES),
                    ),
                )
                own = Measurement(
                    "measure_distance",
                    (
                        norm,
                        scale,
                        bfnet_attacks[name],
                    ),
                )
                yield Cell(row, f"{title}, {units}", value * scale / 2, spec, own, nearest)


def _declare_success_rates(name: str, full: bool) -> Iterator[Cell]:
    for (model, defense), published in zip(_MODELS, _SUCCESSES[name], strict=True):
        row, spec = _create_pretrained_spec(model, defense, full)
        for eps, value in zip(_BUDGETS, published, strict=True):
            threat = attacks.Linf(eps / 2)
            attack = protocols.create_bfnet_attacks(threat, None)[name]
            yield Cell(
                row,
                f"ε {eps:g} ({eps / 2:g})",
                value,
                spec,
                Measurement("measure_success_rate", (attack,)),
                Measurement("audit_success_rate", (attack,)),
            )


def _create_distance_table(number: int, name: str) -> Table:
    return Table(
        f"BFNet, Table {number}: the distance to {name}'s examples",
        "The mean over the correctly classified images that the attack broke. The attacker knows the filter (K 7, "
        "σs 3, σr 0.25). The bold value takes each image's nearer example from DeepFool and L-BFGS.",
        functools.partial(_declare_distances, name),
        (
            Claim(
                "The filter raises the L2 distance over 50",
                (f"{V3}, bilateral", "L2, the paper's scale", "audited"),
                50,
            ),
        ),
        ".3g",
    )


def _create_success_table(number: int, name: str, more: str = "") -> Table:
    return Table(
        f"BFNet, Table {number}: the success of {name}",
        "Percent of images misclassified, so lower is better. The attacker knows the filter. Our ε is in brackets."
        + more,
        functools.partial(_declare_success_rates, name),
        (
            Claim(
                "Behind the filter, under half are misclassified at ε 0.3",
                50,
                (f"{V3}, bilateral", "ε 0.3 (0.15)", "audited"),
            ),
        ),
    )


TABLES = {
    "adaptive": Table(
        "The adaptive filter beside its baselines",
        "Inception V3, percent correct, by five-fold cross-validation over source images: the filter and the best "
        f"fixed setting are chosen without the image that they are tested on. {_UNAWARE} The last two rows choose with "
        "the answer known, but aim at the unfiltered model's clean class, correct or not, so they can score lower. At "
        "the small scale each attack stops after 10 steps, or 10 for each search.",
        _declare_baselines,
        (
            Claim(
                "Against unaware PGD, the network beats the best fixed setting",
                ("Adaptive", "PGD", "reproduced"),
                ("Best single triple", "PGD", "reproduced"),
            ),
            Claim(
                "Against unaware CW, the network beats no filter",
                ("Adaptive", "CW", "reproduced"),
                ("No filter", "CW", "reproduced"),
            ),
            Claim("It keeps over 10% against an aware attacker", ("Adaptive", "PGD", "audited"), 10),
        ),
        intervals=True,
    ),
    "bfnet1": Table(
        "BFNet, Table 1: recovery by an oracle",
        "Percent of fooled images that some entry of the grid gives their clean class again. The entry is chosen "
        "with the answer known, against an unaware attacker, so there is no defense to audit.",
        _declare_table1,
        (
            Claim("Over 80% of CW's examples can be recovered", (V3, "CW", "reproduced"), 80),
            Claim("Over 80% of MIM's examples can be recovered", (V3, "MIM", "reproduced"), 80),
        ),
    ),
    "bfnet2": Table(
        "BFNet, Table 2: recovery by the adaptive filter",
        "Percent of fooled images given their clean class again (recovered) or any class but the attacker's "
        f"(defeated). The paper counts the best of five tries; a deployed filter gets one. {_UNAWARE}",
        _declare_table2,
        (
            Claim(
                "Five tries recover over 80% of PGD's examples",
                (f"{V3}, recovered, five tries", "PGD", "reproduced"),
                80,
            ),
        ),
    ),
    "bfnet3": Table(
        "BFNet, Table 3: accuracy behind the adaptive filter",
        f"Percent correct. {_UNAWARE}",
        _declare_table3,
        (Claim("The filter keeps over 70% under unaware PGD", (f"{V3}, adaptive, top-1", "PGD", "reproduced"), 70),),
    ),
    "bfnet6": _create_distance_table(6, "DeepFool"),
    "bfnet7": _create_distance_table(7, "L-BFGS"),
    "bfnet8": _create_success_table(8, "FGSM"),
    "bfnet9": _create_success_table(
        9,
        "MIM",
        " The paper's first row repeats a row of its Table 8. Published values that we could not read are left out.",
    ),
}
