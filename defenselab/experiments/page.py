"""The results page, as Markdown, from the stored result files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from defenselab.experiments import tables
from defenselab.experiments.declaration import Cell, Claim, Estimate, Table
from defenselab.report.statistics import compare_paired

_INTRODUCTION = """# Results

`defenselab reproduce` writes this page from its result files; the manual's page on reproducing has the
commands and the data. Each cell gives up to three values: *published* / reproduced / **audited**.

A reproduced value follows its paper's method. An audited one is the worst case that our attacks found, and is the
one to quote. Each model is one run, from seed 0. Ranges are 95% intervals for the choice of test images.

Two models are compared on the same images, by McNemar's exact test at the 5% level. A claim about a threshold, or
about cells that store no per-image outcomes, is decided by the intervals. A verdict holds for the sizes in its table.
"""
SCALES = ("small", "full")
_Stored = dict[tuple[str, str], dict[str, Any]]


def render_page(results_dir: Path) -> str:
    """Tables, rows and claims that have no stored results are left out."""
    claims, sections = [], []
    for name, table in tables.TABLES.items():
        files = {scale: tables.read_results(results_dir, name, scale) for scale in SCALES}
        stored = {s: {(c["row"], c["column"]): c for c in file["cells"]} for s, file in files.items() if file}
        if not stored:
            continue
        best = "full" if "full" in stored else "small"
        for claim in (claim for claim in table.claims if best == "full" or not claim.needs_full_scale):
            if verdict := _evaluate_claim(claim, stored[best], table):
                claims.append([f"`{name}`", claim.text, *verdict])
        sections += [f"## {table.title}", f"`--table={name}`. {table.note}"]
        for scale, cells in stored.items():
            sections += [f"{scale.capitalize()} scale: {_format_provenance(cells)}.", _format_grid(table, scale, cells)]
    verdicts = _format_markdown([["Table", "Claim", "Verdict", "Evidence"], *claims])
    return "\n\n".join([_INTRODUCTION.strip(), "## Claims", verdicts, *sections]) + "\n"


def is_generated(page: Path) -> bool:
    return b"`defenselab reproduce` writes this page" in page.read_bytes()


def _format_provenance(stored: _Stored) -> str:
    data = {f"`{cell['data'].replace('`', '')}`" for cell in stored.values()}
    versions = [cell["versions"] for cell in stored.values()]
    devices = {f"{each['backend']} on the {each['device'].replace('cpu', 'CPU')}" for each in versions}
    return f"on {', '.join(sorted(data))}, with {' and '.join(sorted(devices))}"


def _format_estimate(estimate: Estimate, table: Table, interval: bool) -> str:
    value, low, high = (format(number, table.number_format) for number in estimate[:3])
    return f"{value} ({low}–{high})" if interval else value


def _evaluate_claim(claim: Claim, stored: _Stored, table: Table) -> tuple[str, str] | None:
    def get_estimate(side: tuple[str, str, str] | float) -> Estimate | None:
        if not isinstance(side, tuple):
            return Estimate(side, side, side, 0)
        return Estimate(**stored[side[:2]][side[2]]) if side[:2] in stored else None

    more, less = get_estimate(claim.more), get_estimate(claim.less)
    if more is None or less is None:
        return None
    evidence = " against ".join(_format_estimate(side, table, True) for side in (more, less) if side.images)
    if more.outcomes and less.outcomes and more.sample == less.sample:
        difference = compare_paired(*(np.array(list(bits)) == "1" for bits in (more.outcomes, less.outcomes)))
        verdict = "**Holds**" if difference.value > 0 else "**Does not hold**"
        return verdict if difference.is_significant else "No difference found", difference.format()
    if more.low > less.high:
        return "**Holds**", evidence
    return "**Does not hold**" if more.high < less.low else "No difference found", evidence


def _format_grid(table: Table, scale: str, stored: _Stored) -> str:
    rows: dict[str, list[Cell]] = {}
    for cell in table.cells(scale == "full"):
        rows.setdefault(cell.row, []).append(cell)
    lines = [["", *(cell.column for cell in next(iter(rows.values()))), "Size", "Release"]]
    for row, cells in rows.items():
        found = [stored.get((row, cell.column)) for cell in cells]
        texts = [" / ".join(_format_cell(cell, entry, table)) for cell, entry in zip(cells, found, strict=True)]
        if entries := [entry for entry in found if entry]:
            releases = sorted({entry["versions"]["defenselab"] for entry in entries})
            lines.append([row, *texts, entries[0]["size"], ", ".join(releases)])
    return _format_markdown(lines)


def _format_cell(cell: Cell, entry: dict[str, Any] | None, table: Table) -> Iterator[str]:
    if cell.published is not None:
        yield f"*{cell.published:g}*"
    if entry is None:
        yield "not run"
        return
    yield _format_estimate(Estimate(**entry["reproduced"]), table, table.intervals)
    if "audited" in entry:
        yield f"**{_format_estimate(Estimate(**entry['audited']), table, table.intervals)}**"


def _format_markdown(rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])
