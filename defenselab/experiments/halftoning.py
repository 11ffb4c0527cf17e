"""The halftoning paper's Table 1 and Figure 4."""

from collections.abc import Iterator

from defenselab import protocols
from defenselab.config import TrainConfig
from defenselab.experiments.declaration import Cell, Claim, Measurement, ModelSpec, Table
from defenselab.registries import create_defense

# Column -> (--adv, norm)
_COLUMNS = {
    "PGD-L∞": ("pgd", "linf"),
    "PGD-L2": ("pgd_l2", "l2"),
    "Mult-L∞": ("mult_linf", "ratio_linf"),
    "Mult-L2": ("mult_l2", "ratio_l2"),
}
# Filter -> its published rows, after standard and after adversarial training: clean, then the columns.
_PUBLISHED = {
    "none": ((94.03, 0.01, 0.20, 0.05, 0.01), (83.31, 51.15, 50.68, 54.10, 40.29)),
    "gaussian": ((90.17, 0.20, 1.34, 0.17, 0.05), (75.96, 44.59, 47.12, 45.07, 32.48)),
    "nonlocal": ((88.66, 0.02, 0.49, 0.03, 0.00), (75.47, 44.67, 45.29, 16.59, 14.53)),
    "jpeg": ((90.06, 2.97, 4.82, 1.81, 0.22), (24.97, 38.99, 43.72, 59.15, 44.72)),
    "bit_depth": ((78.87, 15.26, 10.84, 10.79, 4.52), (71.66, 47.34, 42.40, 48.50, 41.63)),
    "halftone": ((88.57, 9.53, 11.98, 5.54, 1.07), (84.37, 60.01, 56.56, 67.37, 88.44)),
}


def _create_spec(defense: str, adv: str, full: bool) -> ModelSpec:
    common = {"defense": create_defense(defense), "adv": adv, "attack_steps": None if adv == "none" else 5}
    if full:
        config = TrainConfig(model="resnet18", epochs=24, **common)  # type: ignore[arg-type]
        return ModelSpec(f"cifar10-resnet18-{defense}-{adv}", "cifar10", 1000, config)
    # Non-local means costs a CPU twenty times what the network does.
    steps, batch, images = (40, 16, 20) if defense == "nonlocal" else (200, 64, 50)
    short = {"epochs": 1, "steps_per_epoch": steps, "batch_size": batch, "optimizer": "adam"}
    config = TrainConfig(model="cifar_cnn", **common, **short)  # type: ignore[arg-type]
    return ModelSpec(f"cifar10-short-{defense}-{adv}", "cifar10", images, config, effort="quick")


def _declare_table1(full: bool) -> Iterator[Cell]:
    for adversarial, track in enumerate(("standard", "adversarial")):
        for defense, published in _PUBLISHED.items():
            row, (clean, *attacked) = f"{defense}, {track}", published[adversarial]
            yield Cell(
                row,
                "Clean",
                clean,
                _create_spec(defense, "pgd" if adversarial else "none", full),
                Measurement("measure_accuracy"),
            )
            for (column, (adv, norm)), value in zip(_COLUMNS.items(), attacked, strict=True):
                pgd = protocols.create_halftoning_pgd(protocols.create_threat(norm, None, (32, 32, 3)))
                spec = _create_spec(defense, adv if adversarial else "none", full)
                yield Cell(
                    row,
                    column,
                    value,
                    spec,
                    Measurement("measure_accuracy", (pgd,)),
                    Measurement("audit_accuracy", (pgd,)),
                )


def _declare_figure4(full: bool) -> Iterator[Cell]:
    pgd = protocols.create_halftoning_pgd(protocols.create_threat("linf", None, (32, 32, 3)))
    for defense in _PUBLISHED:
        for column, relative in (("Mean square change", False), ("Over the features' own mean square", True)):
            yield Cell(
                defense,
                column,
                None,
                _create_spec(defense, "none", full),
                Measurement(
                    "measure_feature_change",
                    (
                        pgd,
                        relative,
                    ),
                ),
            )


def _create_halftone_claim(text: str, track: str, kind: str) -> Claim:
    return Claim(text, (f"halftone, {track}", "PGD-L∞", kind), (f"none, {track}", "PGD-L∞", kind), True)


TABLES = {
    "halftone1": Table(
        "Halftoning, Table 1: CIFAR-10",
        "Percent correct. In the adversarial rows each column is its own model, trained on that attack, and the clean "
        "one is PGD-L∞'s. Mult-L2 is our reading, and not comparable with the published values. The small scale "
        "trains each model for a few seconds: it shows that the table runs, and little else.",
        _declare_table1,
        (
            _create_halftone_claim("Without adversarial training, the halftone beats no filter", "standard", "audited"),
            _create_halftone_claim("With it, the halftone beats no filter under PGD-5", "adversarial", "reproduced"),
            _create_halftone_claim("With it, the halftone beats no filter under the audit", "adversarial", "audited"),
        ),
    ),
    "features": Table(
        "Halftoning, Figures 3 and 4: the change in features",
        "The last convolution's output for a clean image and for its PGD-L∞ example, in Table 1's standard models. "
        "Each model has its own scale, so compare the second column. Each run's directory gets the images, as "
        "`features.png`.",
        _declare_figure4,
        (
            Claim(
                "An attack moves the features less behind the halftone",
                ("none", "Over the features' own mean square", "reproduced"),
                ("halftone", "Over the features' own mean square", "reproduced"),
                True,
            ),
        ),
        ".3g",
    ),
}
