import dataclasses
import json

import numpy as np
import pytest
from commands import ROOT, format_flags
from scipy import stats

import attacks
import defenselab
from defenselab.cli.main import main
from defenselab.config import TrainConfig
from defenselab.experiments import page, tables
from defenselab.experiments.declaration import Cell, Claim, Estimate, Measurement, ModelSpec, Table
from defenselab.experiments.runner import ExperimentRunner
from defenselab.registries import create_defense
from defenselab.report.statistics import compare_paired

PGD = attacks.PGD(attacks.Linf(8 / 255), 3)
TINY = ModelSpec(
    "tiny", "cifar10", 12, TrainConfig(model="mnist_cnn", adv="none", epochs=2, batch_size=16), effort="quick"
)


def cells(full):
    yield Cell("a", "Clean", 12.5, TINY, Measurement("measure_accuracy"))
    yield Cell("a", "PGD", None, TINY, Measurement("measure_accuracy", (PGD,)), Measurement("audit_accuracy", (PGD,)))
    yield Cell("a", "Features", None, TINY, Measurement("measure_feature_change", (PGD, True)))
    yield Cell("b", "Clean", None, dataclasses.replace(TINY, image_count=999), Measurement("measure_accuracy"))
    yield Cell("b", "PGD", 7.5, None, None)
    yield Cell(
        "b",
        "Features",
        None,
        dataclasses.replace(TINY, defense=create_defense("mean")),
        Measurement("measure_distance", ("l2", 1, attacks.DeepFool())),
    )


def test_a_table_runs_once_and_its_page_says_what_was_not_run(dataset, tmp_path, monkeypatch):
    clean = ("a", "Clean", "reproduced")
    claims = [
        Claim("yes", clean, 10),
        Claim("no", 10, clean),
        Claim("short", clean, 10, True),
        Claim("equal", clean, clean),
    ]
    claims.append(Claim("missing", ("b", "PGD", "audited"), 0))
    monkeypatch.setattr(tables, "TABLES", {"vote": Table("Title", "", cells, tuple(claims))})
    version, command = (
        defenselab.__version__,
        ["reproduce", *format_flags(table="vote", cifar10=dataset, work_dir=tmp_path)],
    )
    assert main(command) == 0
    text, stored = (tmp_path / "results.md").read_text(), json.loads((tmp_path / "results/vote-small.json").read_text())
    first, second, change, distance = (cell["reproduced"]["value"] for cell in stored["cells"])
    assert stored["cells"][1]["audited"]["value"] <= second <= first and change > 0 and distance > 0
    assert f"| a | *12.5* / {first:.1f} |" in text and "| b | not run | *7.5* / not run |" in text
    for verdict in (
        "yes | **Holds",
        "no | **Does not",
        "equal | No difference found | +0.0 points",
    ):
        assert verdict in text
    assert "| short |" not in text and "| missing |" not in text
    assert {cell["versions"]["defenselab"] for cell in stored["cells"]} == {defenselab.__version__}
    assert (tmp_path / "tiny/features.png").exists()
    (report,) = tmp_path.glob("audits/*/report.json")
    monkeypatch.setattr("defenselab.__version__", "99")
    monkeypatch.setattr("defenselab.training.step.Trainer.__call__", None)
    assert main(command) == 0 and json.loads(report.read_text())["versions"]["defenselab"] == "99"
    monkeypatch.setattr("attacks.Attack.run", None)
    assert main(command) == 0 and (tmp_path / "results.md").read_text() == text.replace(f"| {version} |", "| 99 |")
    (tmp_path / "results.md").write_text("My notes")
    assert main(command) == 2 and (tmp_path / "results.md").read_text() == "My notes"


@pytest.mark.parametrize("name", tables.TABLES)
def test_declarations_are_consistent_at_both_scales(name):
    table, trained = tables.TABLES[name], {}
    for full in (False, True):
        declared = {(cell.row, cell.column): cell for cell in table.cells(full)}
        for side in (side for claim in table.claims for side in claim[1:3] if isinstance(side, tuple)):
            assert getattr(declared[side[:2]], side[2])
        for cell in declared.values():
            assert all(
                hasattr(ExperimentRunner, measurement.method)
                for measurement in (cell.reproduced, cell.audited)
                if measurement
            )
    for other in tables.TABLES.values():
        for spec in (cell.spec for full in (False, True) for cell in other.cells(full) if cell.spec):
            assert trained.setdefault(spec.name, spec.training) == spec.training


def test_a_means_interval_is_students_cut_at_zero():
    assert Estimate.from_values(np.array([4.0, 5.0, 6.0]))[:4] == pytest.approx(
        (5, 5 - 2.4841, 5 + 2.4841, 3), abs=1e-4
    )
    assert Estimate.from_values(np.array([1.0, 2.0, 3.0]))[:4] == pytest.approx((2, 0, 2 + 2.4841, 3), abs=1e-4)


def test_the_results_page_is_what_the_stored_files_give():
    assert (ROOT / "docs/results.md").read_text() == page.render_page(ROOT / "docs/results")


def test_a_paired_test_decides_what_overlapping_intervals_cannot():
    better, worse = np.arange(500) < 260, np.arange(500) < 250
    claim, table = Claim("", ("a", "", "audited"), ("b", "", "audited")), Table("", "", cells)
    for sample, verdict in (("same", "**Holds**"), ("other", "No difference found")):
        estimates = {"a": Estimate.from_outcomes(better, "same"), "b": Estimate.from_outcomes(worse, sample)}
        stored = {(row, ""): {"audited": estimate._asdict()} for row, estimate in estimates.items()}
        assert page._evaluate_claim(claim, stored, table)[0] == verdict


def test_the_paired_test_matches_scipy_and_its_interval_covers_the_truth():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        draws = rng.random(200)
        first, second = draws < 0.5, (draws > 0.08) & (draws < 0.53)
        difference = compare_paired(first, second)
        expected = stats.binomtest(int((first & ~second).sum()), int((first != second).sum())).pvalue
        assert difference.p_value == pytest.approx(expected)
        is_covered.append(difference.low <= 0.05 <= difference.high)
    assert 0.92 < np.mean(is_covered) < 0.98
