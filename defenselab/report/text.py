"""Reports as text: the terminal summary, and the comparison table as CSV and LaTeX."""

import csv
import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from defenselab.report.certificate import Certificate
from defenselab.report.report import AttackRow, Report
from defenselab.report.statistics import compare_paired

_NORMS = {"linf": "L∞", "l2": "L2", "l1": "L1", "ratio_linf": "ratio L∞", "ratio_l2": "ratio L2"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "∞": r"$\infty$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " "}
)
COLUMNS = (
    "Model",
    "Threat",
    "Images",
    "Clean %",
    "Paper's attack",
    "Under it %",
    "Worst case %",
    "95% interval",
    "Method",
    "Masking",
)


def format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def format_budget(eps: float) -> str:
    levels = eps * 255
    return f"{levels:.0f}/255" if 0 < eps < 0.15 and abs(levels - round(levels)) < 1e-4 else f"{eps:.3g}"


def format_threat(threat: dict[str, Any]) -> str:
    return f"{_NORMS[threat['norm']]} {format_budget(threat['eps'])}"


def format_method(report: Report) -> str:
    if report.unaware:
        return "unaware attacker"
    return (
        f"{report.settings['effort']} audit" if report.audited else ", ".join(report.settings["attacks"]) or "no attack"
    )


def get_visible_attacks(report: Report) -> list[AttackRow]:
    """The curve's short runs are left out unless one broke an image."""
    return [row for row in report.attacks if row.kind != "curve" or row.newly_broken]


def format_distances(row: AttackRow) -> str:
    assert row.distances is not None
    values = {name: "undefined" if value is None else f"{value:.4g}" for name, value in row.distances.items()}
    return (
        f"L2 median {values['median_l2']}, mean {values['mean_l2']}; "
        f"L∞ median {values['median_linf']}, mean {values['mean_linf']}; "
        f"failed on {row.distances['failures']} of {row.attacked}"
    )


def create_unaware_table(report: Report) -> list[list[str]]:
    """In percent. The last two columns are fractions of the images that the attack fooled."""
    table = [["Unaware attack", "Top-1", "Top-5", "Filtered top-1", "Filtered top-5", "Recovered", "Defeated"]]
    for row in report.unaware:
        of_all = (
            format_percent(count / row.images) for count in (row.top1, row.top5, row.filtered_top1, row.filtered_top5)
        )
        of_fooled = (
            format_percent(count / row.fooled if row.fooled else None) for count in (row.recovered, row.defeated)
        )
        table.append([row.name, *of_all, *of_fooled])
    return table


def format_summary(report: Report) -> str:
    lines = [
        f"{report.model['name']}, {report.count} images",
        f"  Clean accuracy: {format_percent(report.clean_accuracy)}%",
    ]
    if report.interval:
        title = f"Attack, {format_threat(report.threat)}"
        width = max(len(name) for name in (title, *(row.name for row in get_visible_attacks(report))))
        lines.append(f"\n  {title:{width}}{'alone':>7}{'worst case so far':>19}")
        for row in get_visible_attacks(report):
            lines.append(
                f"  {row.name:{width}}{format_percent(row.accuracy_alone):>7}{format_percent(row.accuracy_so_far):>19}"
            )
            lines += [f"    {format_distances(row)}"] if row.distances else []
        low, high = map(format_percent, report.interval)
        lines.append(
            f"\n  Robust accuracy: at most {format_percent(report.robust_accuracy)}% "
            f"(95% interval {low} to {high}; {format_method(report)}, {report.queries:,} queries)"
        )
    if report.certified_accuracy is not None:
        lines.append(
            f"  Certified accuracy: at least {format_percent(report.certified_accuracy)}% "
            f"at {format_threat(report.threat)}, against any attack"
        )
    for point in (point for point in report.curve if point.audited and point.eps != report.threat["eps"]):
        lines.append(f"  At {format_budget(point.eps)}: at most {format_percent(point.accuracy)}%")
    if report.unaware:
        lines.append(f"\n  At {format_threat(report.threat)}, where an attack has a budget:")
        lines += [
            f"  {name:15}" + "".join(f"{cell:>15}" for cell in cells) for name, *cells in create_unaware_table(report)
        ]
    if report.paper:
        paper = report.paper
        lines.append(
            f"  The {paper['paper']} paper's {paper['attack']}, last iterate only: {format_percent(paper['accuracy'])}%"
        )
    return "\n".join([*lines, *(f"  Warning: {w}" for w in report.warnings), *(f"  Note: {n}" for n in report.notes)])


def format_certificate(certificate: Certificate) -> str:
    lines = [
        f"{certificate.model['name']}, {len(certificate.radii)} images",
        f"  Clean accuracy: {format_percent(certificate.clean_accuracy)}%",
        f"\n  {certificate.norm.upper()} radius{'certified accuracy':>21}",
        *(f"  {r:9g}{format_percent(certificate.get_accuracy(r)):>20}%" for r in certificate.select_radii()[1:]),
    ]
    return "\n".join([*lines, "", *(textwrap.fill(line, 100) for line in (certificate.guarantee, *certificate.notes))])


def format_paired_verdicts(reports: Sequence[Report]) -> list[str]:
    """Compares each report with the first, if both attacked the same images under the same threat."""

    def get_conditions(report: Report) -> tuple[Any, ...]:
        return report.threat, report.settings.get("data_sha256"), report.images["id"], report.interval is None

    def get_outcomes(report: Report) -> np.ndarray:
        return np.array([cause is None for cause in report.images["broken_by"]])

    first, lines = reports[0], []
    for report in reports[1:]:
        if report.interval and get_conditions(report) == get_conditions(first):
            difference = compare_paired(get_outcomes(report), get_outcomes(first))
            verdict = "higher" if difference.value > 0 else "lower"
            lines.append(
                f"{report.model['name']} is {verdict if difference.is_significant else 'not measurably different'} "
                f"in robust accuracy, against {first.model['name']}: {difference.format()}."
            )
    return lines


def create_comparison_table(reports: Sequence[Report]) -> list[list[str]]:
    return [
        [
            report.model["name"],
            format_threat(report.threat),
            str(report.count),
            format_percent(report.clean_accuracy),
            report.paper["attack"] if report.paper else "",
            format_percent(report.paper["accuracy"]) if report.paper else "",
            format_percent(report.robust_accuracy),
            " to ".join(map(format_percent, report.interval or ())),
            format_method(report),
            "yes" if report.masking else "none seen" if report.audited else "",
        ]
        for report in reports
    ]


def format_csv(reports: Sequence[Report]) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    rows = (
        [f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row]
        for row in create_comparison_table(reports)
    )
    csv.writer(out).writerows([COLUMNS, *rows])
    return out.getvalue().replace("∞", "inf")


def format_latex(reports: Sequence[Report]) -> str:
    head, *rows = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
        for row in (COLUMNS, *create_comparison_table(reports))
    )
    return "\n".join(
        [r"\begin{tabular}{llrrlrrlll}", r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
    )
