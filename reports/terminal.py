"""The report as a compact table, plain or in colour. Long lines are left for the terminal to wrap."""

import io

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from convcheck.errors import counted
from convcheck.results import Baseline, Check, QuantizedLayer, Report
from convcheck.text import printable

from .advice import findings
from .tables import (
    ACCURACY_COLUMNS,
    ERROR_COLUMNS,
    LAYER_COLUMNS,
    QUANTIZED_COLUMNS,
    accuracy_rows,
    error_cells,
    format_status,
    layer_row,
    quantized_row,
    with_cache_folded,
)

_COLOURS = {"pass": "green", "fail": "red"}
_OUTPUTS_SHOWN = 8
_LAYERS_SHOWN = 20
_QUANTIZED_LAYERS_SHOWN = 5


def render(report: Report) -> str:
    return _compose(report).plain


def render_in_colour(report: Report) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, force_terminal=True, color_system="standard")
    console.print(_compose(report), soft_wrap=True, end="")
    return buffer.getvalue()


def _compose(report: Report) -> Text:
    sections = [
        _losses(report),
        _header(report),
        _checks_table(report),
        _accuracy_table(report),
        *map(_layers_table, report.checks),
        *_quantized_tables(report),
        _remarks(report),
        _verdict(report),
    ]
    if report.baseline is not None:
        sections.append(_regressions(report.baseline))
    return Text("\n\n").join(Text("\n").join(lines) for lines in sections if lines)


def _losses(report: Report) -> list[Text]:
    checks = [check for check in report.checks if check.quantized_layers and check.loss is not None]
    return [
        _text(f"{one.name} ({one.status}): ", f"bold {_colour(one.status)}") + _text(str(one.loss)) for one in checks
    ]


def _header(report: Report) -> list[Text]:
    samples = counted(max(check.samples for check in report.checks), "sample")
    return [
        _text(f"{report.model} ({report.kind}); reference: {report.reference}", "bold"),
        _text(f"{samples} of {' '.join(report.inputs) or 'no inputs'}; data: {report.data}"),
        *(_text(f"note: {note}", "dim") for note in (*report.notes, *report.coverage)),
    ]


def _checks_table(report: Report) -> list[Text]:
    rows = [row for check in report.checks for row in _check_rows(check)]
    return _table(("check", "status", "output", *ERROR_COLUMNS), rows, text_columns=3)


def _check_rows(check: Check) -> list[list[Text]]:
    """Make a row for each output. If there are too many, show only the worst."""

    def row(name: str, status: str, cells: list[str]) -> list[Text]:
        return [_text(name), _text(format_status(status, check.simulated), _colour(status)), *map(_text, cells)]

    if not check.outputs:
        return [row(check.name, check.status, [])]
    outputs = with_cache_folded(check.outputs)
    if len(outputs) > _OUTPUTS_SHOWN:
        outputs.sort(key=lambda output: (output.status != "fail", -(output.z or 0)))
    rows = []
    for position, output in enumerate(outputs[:_OUTPUTS_SHOWN]):
        name = check.name if position == 0 else ""
        rows.append(row(name, output.status, [output.name, *error_cells(output)]))
    if hidden := outputs[_OUTPUTS_SHOWN:]:
        rows.append([Text(), Text(), _text(f"{len(hidden)} more", "dim")])
    return rows


def _accuracy_table(report: Report) -> list[Text]:
    rows = [list(map(_text, row)) for row in accuracy_rows(report)]
    return _table(ACCURACY_COLUMNS, rows, text_columns=1) if rows else []


def _layers_table(check: Check) -> list[Text]:
    """Show the nodes that add the most error, in the graph's order. The report's files hold every node."""
    was_requested = any(layer.local_z is not None or layer.pairing for layer in check.layers)
    if not was_requested:
        return []
    worst = sorted(check.layers, key=lambda layer: -(layer.local_z or 0))[:_LAYERS_SHOWN]
    rows = [list(map(_text, layer_row(layer))) for layer in check.layers if layer in worst]
    lines = _table((f"{check.name}: node", *LAYER_COLUMNS[1:]), rows, text_columns=3)
    if len(rows) < len(check.layers):
        lines.append(_text(f"and {len(check.layers) - len(rows):,} more in the report", "dim"))
    return lines


def _quantized_tables(report: Report) -> list[list[Text]]:
    """Show the layers that cause the most error. Backends that were built from one quantized graph share a table."""
    names_by_layers: dict[tuple[QuantizedLayer, ...], list[str]] = {}
    for check in (check for check in report.checks if check.quantized_layers):
        names_by_layers.setdefault(check.quantized_layers, []).append(check.name)
    tables = []
    for layers, names in names_by_layers.items():
        rows = [list(map(_text, quantized_row(layer))) for layer in layers[:_QUANTIZED_LAYERS_SHOWN]]
        lines = [_text(f"{', '.join(names)}: the layers that cause the most error", "bold")]
        lines += _table(QUANTIZED_COLUMNS, rows, text_columns=3)
        if len(rows) < len(layers):
            lines.append(_text(f"and {len(layers) - len(rows):,} more in the report", "dim"))
        tables.append(lines)
    return tables


def _remarks(report: Report) -> list[Text]:
    """List the checks' messages and notes. One that several checks share is shown once, after all their names."""
    names_by_remark: dict[tuple[str, str], list[str]] = {}
    for check in report.checks:
        for remark in _remarks_of(check):
            names_by_remark.setdefault(remark, []).append(check.name)
    return [_text(f"{', '.join(names)}: ", style) + _text(text) for (text, style), names in names_by_remark.items()]


def _remarks_of(check: Check) -> list[tuple[str, str]]:
    """List a check's remarks, each with the style for the check's name."""
    remarks = []
    if not check.passed:
        remarks.append((check.message, _colour(check.status)))
    if check.changed:
        changes = [f"{change.sample} (from class {change.reference} to {change.got})" for change in check.changed]
        rest = int(check.metrics.get("changed", len(changes))) - len(changes[:3])  # Only the first 100 are listed.
        more = f" and {rest:,} more" if rest > 0 else ""
        remarks.append((f"predictions changed in {', '.join(changes[:3])}{more}", "dim"))
    return remarks + [(note, "dim") for note in (*check.notes, *check.coverage)]


def _verdict(report: Report) -> list[Text]:
    """Show the verdict, followed by each check's culprits."""
    lines = [_text(report.verdict.upper(), f"bold {_colour(report.verdict)}") + _text(f": {report.headline}")]
    for check in report.checks:
        lines += [_text(f"{check.name}: ", "bold red") + _text(line) for line in findings(check, report.folder or None)]
        if check.traceback:
            lines += [_text(f"{check.name}: ", "bold red") + _text("its traceback:")]
            lines += [_text(f"  {line}") for line in check.traceback.splitlines()]
    return lines


def _regressions(baseline: Baseline) -> list[Text]:
    if not baseline.worse:
        return [_text(f"Nothing is worse than in {baseline.path}.", "bold green")]
    return [_text(f"Worse than {baseline.path}:", "bold red"), *(_text(f"  {line}") for line in baseline.worse)]


def _table(titles: tuple[str, ...], rows: list[list[Text]], text_columns: int) -> list[Text]:
    """Lay out a table. The first `text_columns` columns are aligned left, and the others right. A row may be short."""
    rows = [[_text(title, "bold") for title in titles], *rows]
    widths = [0] * len(titles)
    for row in rows:
        for column, cell in enumerate(row):
            widths[column] = max(widths[column], cell_len(cell.plain))
    lines = []
    for row in rows:
        for column, cell in enumerate(row):
            cell.align("left" if column < text_columns else "right", widths[column])
        line = Text("  ").join(row)
        line.rstrip()  # Rich strips in place.
        lines.append(line)
    return lines


def _colour(status: str) -> str:
    return _COLOURS.get(status, "yellow")


def _text(text: str, style: str = "") -> Text:
    return Text().append(printable(text), style or None)
