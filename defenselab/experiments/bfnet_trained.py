"""BFNet's Tables 4 and 5: adversarial training on MNIST and CIFAR-10."""

import dataclasses
from collections.abc import Iterator, Mapping

import attacks
from defenselab import protocols
from defenselab.config import TrainConfig
from defenselab.experiments.declaration import Cell, Claim, Measurement, ModelSpec, Table
from defenselab.experiments.studies import create_small_cifar_spec
from defenselab.registries import create_defense

_LATTICE = create_defense("bilateral", method="lattice")
_MNIST = {
    "BFNet, PGD-trained": ("bfnet", create_defense("bilateral"), "pgd", (99.0, 95.5, 98.0, 93.2, None)),
    "The same, with the lattice": ("bfnet-lattice", _LATTICE, "pgd", (99.0, 95.5, 98.0, 93.2, None)),
    "No filter (Madry et al.)": ("none", create_defense("none"), "pgd", (98.8, 95.6, 93.2, 94.0, 93.9)),
    "BFNet, FGSM-trained": ("bfnet-fgsm", create_defense("bilateral"), "fgsm", (99.0, 98.1, 36.4, 88.2, 96.0)),
}
_CIFAR = {
    "BFNet, ResNet-18, PGD-trained": ("resnet18", "bilateral", "pgd", (87.1, 55.2, 50.4)),
    "No filter, ResNet-18 (Madry et al.)": ("resnet18", "none", "pgd", (87.3, 56.1, 45.6)),
    "BFNet, small, PGD-trained": ("cifar_cnn", "bilateral", "pgd", (73.1, 64.5, 38.1)),
    "BFNet, small, FGSM-trained": ("cifar_cnn", "bilateral", "fgsm", (76.5, 70.6, 12.2)),
}


def _declare_row(
    row: str, spec: ModelSpec | None, columns: Mapping[str, attacks.Attack], published: tuple[float | None, ...]
) -> Iterator[Cell]:
    yield Cell(row, "Clean", published[0], spec, Measurement("measure_accuracy"))
    for (column, attack), value in zip(columns.items(), published[1:], strict=True):
        yield Cell(
            row,
            column,
            value,
            spec,
            Measurement("measure_accuracy", (attack,)),
            Measurement("audit_accuracy", (attack,)),
        )


def _declare_table4(full: bool) -> Iterator[Cell]:
    threat = attacks.Linf(0.3)
    pgd = protocols.create_paper_pgd(threat, (28, 28, 1), True)[0]
    columns = {"FGSM": attacks.FGSM(threat), "PGD-40": pgd}
    columns |= {f"CW, κ {kappa}": dataclasses.replace(pgd, loss="cw", confidence=kappa) for kappa in (0, 50)}
    for row, (name, defense, adv, published) in _MNIST.items():
        config = TrainConfig(model="mnist_cnn", defense=defense, adv=adv, epochs=4 if adv == "pgd" else 2)
        if full:
            steps = {"attack_steps": pgd.steps, "step_size": pgd.step_size} if adv == "pgd" else {}
            config = dataclasses.replace(config, epochs=22, **steps)  # type: ignore[arg-type]
        yield from _declare_row(
            row, ModelSpec(f"mnist-{name}{'-full' * full}", "mnist", 1000, config), columns, published
        )


def _declare_table5(full: bool) -> Iterator[Cell]:
    threat = attacks.Linf(8 / 255)
    pgd = protocols.create_paper_pgd(threat, (32, 32, 3), True)[0]
    for row, (model, defense, adv, published) in _CIFAR.items():
        spec: ModelSpec | None = None
        if full:
            steps = {"attack_steps": pgd.steps, "step_size": pgd.step_size} if adv == "pgd" else {}
            config = TrainConfig(model=model, defense=create_defense(defense), adv=adv, epochs=30, **steps)  # type: ignore[arg-type]
            spec = ModelSpec(f"cifar10-{model}-{defense}-{adv}-bfnet", "cifar10", 1000, config)
        elif model == "cifar_cnn":
            spec = create_small_cifar_spec(defense, adv)
        yield from _declare_row(row, spec, {"FGSM": attacks.FGSM(threat), "PGD-20": pgd}, published)


TABLES = {
    "bfnet4": Table(
        "BFNet, Table 4: MNIST at L∞ 0.3",
        "Percent correct. The paper's filter is the lattice, so its values appear in both rows. The small scale trains "
        "on all of MNIST, against PGD-10 in place of PGD-40.",
        _declare_table4,
        (
            Claim(
                "The filter adds robustness",
                ("BFNet, PGD-trained", "PGD-40", "audited"),
                ("No filter (Madry et al.)", "PGD-40", "audited"),
            ),
            Claim(
                "The lattice adds robustness",
                ("The same, with the lattice", "PGD-40", "audited"),
                ("No filter (Madry et al.)", "PGD-40", "audited"),
            ),
            Claim("BFNet keeps over 97% under PGD-40", ("BFNet, PGD-trained", "PGD-40", "reproduced"), 97, True),
            Claim("Trained on FGSM, it keeps over 30%", ("BFNet, FGSM-trained", "PGD-40", "audited"), 30, True),
        ),
    ),
    "bfnet5": Table(
        "BFNet, Table 5: CIFAR-10 at L∞ 8/255",
        "Percent correct. The small scale trains against PGD-3 in place of PGD-20.",
        _declare_table5,
        (
            Claim(
                "On ResNet-18, the filter adds robustness",
                ("BFNet, ResNet-18, PGD-trained", "PGD-20", "audited"),
                ("No filter, ResNet-18 (Madry et al.)", "PGD-20", "audited"),
            ),
            Claim("The small BFNet keeps over 37%", ("BFNet, small, PGD-trained", "PGD-20", "audited"), 37, True),
        ),
    ),
}
