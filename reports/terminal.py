"""The report as a compact table, plain or in colour. Lines are left for the terminal to wrap."""

import io

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from convcheck.errors import counted, listing
from convcheck.results import Check, Report
from convcheck.text import printable

from .figures import ACCURACY_COLUMNS, COLUMNS, LAYER_COLUMNS, accuracy_rows, figures_of, findings, layer_row, status_of

_COLOURS = {"pass": "green", "fail": "red"}
_OUTPUTS_SHOWN = 8
_LAYERS_SHOWN = 20


def render(report: Report) -> str:
    return _compose(report).plain


def render_in_colour(report: Report) -> str:
    Console(file=(buffer := io.StringIO()), force_terminal=True, color_system="standard").print(
        _compose(report), soft_wrap=True, end=""
    )
    return buffer.getvalue()


def _compose(report: Report) -> Text:
    samples = counted(max(check.samples for check in report.checks), "sample")
    lines = [
        _text(f"{report.model} ({report.kind}); reference: {report.reference}", "bold"),
        _text(f"{samples} of {' '.join(report.inputs) or 'no inputs'}; data: {report.data}"),
        *(_text(f"note: {note}", "dim") for note in report.notes),
        Text(),
        *_table(("check", "status", "output", *COLUMNS), [row for check in report.checks for row in _rows(check)], 3),
        Text(),
        *_accuracy(report),
        *(line for check in report.checks for line in _layers(check)),
    ]
    remarks = _remarks(report)
    verdict = _text(report.verdict.upper(), f"bold {_colour(report.verdict)}") + _text(f": {report.headline}")
    return Text("\n").join([*lines, *remarks, *([Text()] if remarks else []), verdict, *_culprits(report)])


def _rows(check: Check) -> list[list[Text]]:
    def row(name: str, status: str, cells: list[str]) -> list[Text]:
        return [_text(name), _text(status_of(status, check.simulated), _colour(status)), *map(_text, cells)]

    if not check.outputs:
        return [row(check.name, check.status, [])]
    crowded = len(check.outputs) > _OUTPUTS_SHOWN
    worst_first = sorted(check.outputs, key=lambda output: (output.status != "fail", -(output.z or 0)))
    shown = worst_first[:_OUTPUTS_SHOWN] if crowded else check.outputs
    rows = [row("" if n else check.name, o.status, [o.name, *figures_of(o)]) for n, o in enumerate(shown)]
    return rows + [[Text(), Text(), _text(f"{len(check.outputs) - len(shown)} more", "dim")]] * crowded


def _layers(check: Check) -> list[Text]:
    """A long table is cut down to the nodes that add most. The report's files hold all."""
    if not any(layer.local_z is not None or layer.pairing for layer in check.layers):  # They were not asked for.
        return []
    worst = sorted(check.layers, key=lambda layer: -(layer.local_z or 0))[:_LAYERS_SHOWN]
    rows = [list(map(_text, layer_row(layer))) for layer in check.layers if layer in worst]
    more = [_text(f"and {len(check.layers) - len(rows):,} more in the report", "dim")] * (len(rows) < len(check.layers))
    return [*_table((f"{check.name}: node", *LAYER_COLUMNS[1:]), rows, 3), *more, Text()] if rows else []


def _culprits(report: Report) -> list[Text]:
    lines = [
        _text(f"{check.name}: ", "bold red") + _text(line)
        for check in report.checks
        for line in findings(check, report)
    ]
    if (baseline := report.baseline) is None:
        return lines
    title = (
        _text(f"Worse than {baseline.path}:", "bold red")
        if baseline.worse
        else _text(f"Nothing is worse than in {baseline.path}.", "bold green")
    )
    return [*lines, Text(), title, *(_text(f"  {line}") for line in baseline.worse)]


def _accuracy(report: Report) -> list[Text]:
    rows = [list(map(_text, row)) for row in accuracy_rows(report)]
    return [*_table(ACCURACY_COLUMNS, rows, 1), Text()] if rows else []


def _table(titles: tuple[str, ...], rows: list[list[Text]], text_columns: int) -> list[Text]:
    rows = [[_text(title, "bold") for title in titles], *rows]
    widths = [max(cell_len(row[column].plain) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = []
    for row in rows:
        for column, cell in enumerate(row):
            cell.align("left" if column < text_columns else "right", widths[column])
        lines.append(Text("  ").join(row))
        lines[-1].rstrip()
    return lines


def _remarks(report: Report) -> list[Text]:
    """What several checks have to say alike is said once."""
    speakers: dict[tuple[str, str], list[str]] = {}
    for check in report.checks:
        said = [] if check.passed else [(check.message, _colour(check.status))]
        changes = [f"{change.sample} ({change.reference} to {change.got})" for change in check.changed]
        said += [(f"predictions changed in {listing(changes, 3)}", "dim")] * bool(changes)
        for remark in [*said, *((note, "dim") for note in check.notes)]:
            speakers.setdefault(remark, []).append(check.name)
    return [_text(f"{', '.join(names)}: ", style) + _text(remark) for (remark, style), names in speakers.items()]


def _colour(status: str) -> str:
    return _COLOURS.get(status, "yellow")


def _text(text: str, style: str = "") -> Text:
    return Text().append(printable(text), style or None)
