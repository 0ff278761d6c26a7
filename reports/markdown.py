"""The report as Markdown, for a pull request or a job's summary."""

import re
from collections.abc import Iterable, Sequence

from convcheck.results import Check, Report
from convcheck.text import printable

from .advice import findings, next_step, subject_of
from .tables import (
    ACCURACY_COLUMNS,
    ERROR_COLUMNS,
    QUANTIZED_COLUMNS,
    accuracy_rows,
    error_cells,
    format_status,
    quantized_row,
    with_cache_folded,
)

_QUANTIZED_LAYERS_SHOWN = 5


def render(report: Report) -> str:
    lines = [
        f"## {report.verdict.capitalize()}: {_escape(subject_of(report))}",
        "",
        f"{_escape(report.headline)}. {_escape(next_step(report))}",
        "",
    ]
    rows = [row for check in report.checks for row in _check_rows(check)]
    lines += _table(("check", "status", "output", *ERROR_COLUMNS), rows, text_columns=3)
    if accuracy := accuracy_rows(report):
        lines += _table(ACCURACY_COLUMNS, accuracy, text_columns=1)
    for check in (check for check in report.checks if check.quantized_layers):
        lines += [f"The layers of **{_escape(check.name)}** that cause the most error ({check.loss}):", ""]
        worst = check.quantized_layers[:_QUANTIZED_LAYERS_SHOWN]
        lines += _table(QUANTIZED_COLUMNS, map(quantized_row, worst), text_columns=3)
    for check in report.checks:
        lines += [f"- **{_escape(check.name)}**: {_escape(remark)}" for remark in _remarks(check)]
    if baseline := report.baseline:
        lines += [f"- **Worse than {_escape(baseline.path)}**: {_escape(line)}" for line in baseline.worse]
    notes = [f"Reference: {report.reference}; data: {report.data}", *report.notes, *report.coverage]
    lines += [f"- {_escape(note)}" for note in notes]
    for check in report.checks:
        if check.traceback:
            lines += _code_block(f"The traceback of {_escape(check.name)}:", check.traceback.splitlines())
    if report.command:
        lines += _code_block("To run it again:", [report.command])
    return "\n".join(lines) + "\n"


def _code_block(title: str, lines: Sequence[str]) -> list[str]:
    """The title ends the list before it. Without one, an indented line would be part of the last item, and markup."""
    return ["", title, "", *(f"    {printable(line)}" for line in lines)]


def _remarks(check: Check) -> list[str]:
    remarks = [*findings(check), *check.notes, *check.coverage]
    return remarks if check.passed else [check.message, *remarks]


def _check_rows(check: Check) -> list[list[str]]:
    """Make a row for each output, or a single row with only the status if the check has no outputs."""
    if not check.outputs:
        blanks = [""] * (1 + len(ERROR_COLUMNS))
        return [[check.name, format_status(check.status, check.simulated), *blanks]]
    return [
        [check.name, format_status(output.status, check.simulated), output.name, *error_cells(output)]
        for output in with_cache_folded(check.outputs)
    ]


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> list[str]:
    """Lay out a table. The first `text_columns` columns are aligned left, and the others right."""
    header = f"| {' | '.join(titles)} |"
    alignments = "|" + "---|" * text_columns + "--:|" * (len(titles) - text_columns)
    body = [f"| {' | '.join(map(_escape, row))} |" for row in rows]
    return [header, alignments, *body, ""]


def _escape(text: str) -> str:
    """Escape text so that it cannot become markup, a link or an @mention."""
    text = printable(text).replace("&", "&amp;")
    text = re.sub(r"[\\`*_\[\]|~#!$]|(?<=:)/|(?<=www)\.", r"\\\g<0>", text)
    return text.replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
