"""Runs tables, and keeps each one's estimates in a result file."""

import logging
from pathlib import Path
from typing import Any

from defenselab.config import TABLE_NAMES
from defenselab.evaluation.audit import get_versions
from defenselab.experiments import bfnet_imagenet, bfnet_trained, halftoning, studies
from defenselab.experiments.declaration import SkippedExperiment
from defenselab.experiments.runner import ExperimentRunner
from defenselab.storage import files

FORMAT_VERSION = 2
_DECLARED = {**studies.TABLES, **halftoning.TABLES, **bfnet_trained.TABLES, **bfnet_imagenet.TABLES}
TABLES = {name: _DECLARED[name] for name in TABLE_NAMES}
_log = logging.getLogger(__name__)


def run_table(name: str, scale: str, runner: ExperimentRunner, results_dir: Path) -> None:
    """The result file is written after each cell. A stored cell stays until a new estimate replaces it."""
    stored = read_results(results_dir, name, scale) or {"cells": []}
    cells = {(cell["row"], cell["column"]): cell for cell in stored["cells"]}
    skipped = set()
    results_dir.mkdir(parents=True, exist_ok=True)
    for cell in TABLES[name].cells(scale == "full"):
        if cell.spec is None:
            continue
        measurement = {"reproduced": cell.reproduced, "audited": cell.audited}
        try:
            estimates = {
                kind: getattr(runner, a.method)(cell.spec, *a.arguments) for kind, a in measurement.items() if a
            }
        except SkippedExperiment as reason:
            if str(reason) not in skipped:
                _log.warning("Not run: %s, %s. %s", cell.row, cell.column, reason)
            skipped.add(str(reason))
            continue
        cells[cell.row, cell.column] = {
            "row": cell.row,
            "column": cell.column,
            "size": cell.spec.size_description,
            "data": Path(str(runner.datasets[cell.spec.data].dataset)).name,
            "versions": get_versions(),
            **{kind: estimate._asdict() for kind, estimate in estimates.items()},
        }
        content = {"format_version": FORMAT_VERSION, "cells": list(cells.values())}
        files.write_json(results_dir / f"{name}-{scale}.json", content)


def read_results(results_dir: Path, name: str, scale: str) -> dict[str, Any] | None:
    path = results_dir / f"{name}-{scale}.json"
    if not path.exists():
        return None
    stored = files.read_versioned_json(path, FORMAT_VERSION)
    if stored["format_version"] == 1:  # It records only the versions that wrote its last cell.
        stored["cells"] = [{"versions": stored["versions"], **cell} for cell in stored["cells"]]
    return stored
