"""The report as one HTML file that needs no network and no script."""

import math
from pathlib import Path

import jinja2

from convcheck.errors import counted
from convcheck.judge.allowance import LIMIT
from convcheck.results import Report
from convcheck.tensors import show_shape

from ..figures import ACCURACY_COLUMNS, COLUMNS, accuracy_rows, figure, figures_of, status_of

_DECADES = 3


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = (accuracy_rows, counted, figure, figures_of, show_shape, status_of, gauge_percent)
    return environment.get_template("report.jinja").render(
        report=report,
        columns=COLUMNS,
        accuracy_columns=ACCURACY_COLUMNS,
        limit=LIMIT,
        **{function.__name__: function for function in words},
    )


def gauge_percent(z: float) -> float:
    """Where z lies on a logarithmic bar that has the limit in its middle."""
    decades = math.log10(z / LIMIT) if z > 0 else -_DECADES
    return round(50 + 50 * max(-_DECADES, min(_DECADES, decades)) / _DECADES, 1)
