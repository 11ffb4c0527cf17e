"""Reports as self-contained HTML pages."""

from collections.abc import Sequence

import jinja2
import numpy as np

from defenselab.report import text
from defenselab.report.certificate import Certificate
from defenselab.report.report import Report

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("defenselab.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.globals["text"] = text
_templates.filters["percent"] = text.format_percent


def render_report(report: Report) -> str:
    return _templates.get_template("report.html").render(report=report)


def render_comparison(reports: Sequence[Report]) -> str:
    return _templates.get_template("comparison.html").render(reports=reports)


def render_certificate(certificate: Certificate) -> str:
    ticks = certificate.select_radii()
    curve = [(radius, certificate.get_accuracy(radius)) for radius in np.linspace(0, ticks[-1], 341)]
    return _templates.get_template("certificate.html").render(certificate=certificate, ticks=ticks, curve=curve)
