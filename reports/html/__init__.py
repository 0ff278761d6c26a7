"""The report as one HTML file that needs no network and no script, and a suite's index in the same style."""

import re
from pathlib import Path
from typing import Any

import jinja2

from convcheck.errors import counted, listing
from convcheck.judge.allowance import LIMIT
from convcheck.results import Report, Suite
from convcheck.tensors import show_shape
from convcheck.text import printable

from .. import figures
from . import charts

_FUNCTIONS = (
    *(counted, listing, show_shape, figures.accuracy_rows, figures.figure, figures.figures_of, figures.status_of),
    *(figures.layer_row, figures.next_step, figures.stage_of, charts.gauge_percent, charts.layer_chart, charts.strip),
)


def render(report: Report) -> str:
    names = list(dict.fromkeys(output.name for check in report.checks for output in check.outputs))
    failing = {output.name for check in report.checks for output in check.outputs if output.status == "fail"}
    return _page("report.jinja", report=report, output_names=sorted(names, key=lambda name: name not in failing))


def render_index(suite: Suite) -> str:
    names = dict.fromkeys(check.name for entry in suite.entries if entry.report for check in entry.report.checks)
    return _page("index.jinja", suite=suite, check_names=list(names))


def _page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    # A saved report may have been edited, so its paths and pictures are used only in their own plain forms.
    environment.tests["folder"] = lambda text: bool(re.fullmatch(r"[\w-]+(/[\w-]+)*", text or ""))
    environment.tests["base64"] = lambda text: bool(re.fullmatch(r"[A-Za-z0-9+/=]+", text or ""))
    environment.globals |= {function.__name__: function for function in _FUNCTIONS}
    columns = {
        "columns": figures.COLUMNS,
        "accuracy_columns": figures.ACCURACY_COLUMNS,
        "layer_columns": figures.LAYER_COLUMNS,
    }
    return environment.get_template(template).render(limit=LIMIT, **columns, **values)
