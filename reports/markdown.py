"""The report as Markdown, for a pull request or a job's summary."""

import re
from collections.abc import Iterable, Sequence

from convcheck.results import Check, Report
from convcheck.text import printable

from .figures import ACCURACY_COLUMNS, COLUMNS, accuracy_rows, figures_of, findings, next_step, status_of


def render(report: Report) -> str:
    rows = [row for check in report.checks for row in _rows(check)]
    lines = [
        f"## {report.verdict.capitalize()}: {_text(report.model)}",
        "",
        f"{_text(report.headline)}. {_text(next_step(report))}",
        "",
    ]
    lines += _table(("check", "status", "output", *COLUMNS), rows, 3)
    lines += _table(ACCURACY_COLUMNS, accuracy_rows(report), 1) if accuracy_rows(report) else []
    for check in report.checks:
        said = [*[check.message] * (not check.passed), *findings(check), *check.notes]
        lines += [f"- **{_text(check.name)}**: {_text(line)}" for line in said]
    if report.baseline:
        lines += [f"- **Worse than {_text(report.baseline.path)}**: {_text(line)}" for line in report.baseline.worse]
    lines += [f"- {_text(line)}" for line in (f"Reference: {report.reference}; data: {report.data}", *report.notes)]
    return "\n".join([*lines, "", f"    {printable(report.command)}", ""] if report.command else [*lines, ""])


def _rows(check: Check) -> list[list[str]]:
    rows = [[check.name, status_of(own.status, check.simulated), own.name, *figures_of(own)] for own in check.outputs]
    return rows or [[check.name, status_of(check.status, check.simulated), *[""] * (len(COLUMNS) + 1)]]


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> list[str]:
    rule = "|" + "---|" * text_columns + "--:|" * (len(titles) - text_columns)
    return [f"| {' | '.join(titles)} |", rule, *(f"| {' | '.join(map(_text, row))} |" for row in rows), ""]


def _text(text: str) -> str:
    """No markup, no link and no mention."""
    escaped = re.sub(r"[\\`*_\[\]|~#!$]|(?<=:)/|(?<=www)\.", r"\\\g<0>", printable(text).replace("&", "&amp;"))
    return escaped.replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
