"""What the commands print. Where a `show_` function returns a number, that is the exit status."""

import contextlib
import shlex
import sys
import time
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from convcheck import registry
from convcheck.errors import counted
from convcheck.progress import Progress, ProgressLine
from convcheck.tensors import show_shape
from convcheck.text import printable

if TYPE_CHECKING:
    from convcheck.commands.doctor import Diagnosis
    from convcheck.commands.inspect import Inspection
    from convcheck.commands.record import Recording
    from convcheck.commands.repair import Repair
    from convcheck.results import Report, Suite

_SECONDS_BETWEEN_COUNTS = 3.0
_WIDTH_OF_A_PIPE = 200
_VERDICT_COLOURS = {"pass": "green", "fail": "red", "incomplete": "yellow"}
_WARNINGS = {"pass": "", "fail": ", which did NOT pass", "incomplete": ", which was NOT fully checked"}


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show progress on standard error: as a spinner on a terminal, and otherwise as occasional lines."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda line: status.update(Text(printable(line)))
        return
    last_printed = time.monotonic()

    def print_line(line: ProgressLine) -> None:
        nonlocal last_printed
        if line.kind == "opening":  # Bad input shows up at this stage, and its error should stand alone.
            return
        if line.kind == "count" and time.monotonic() - last_printed <= _SECONDS_BETWEEN_COUNTS:
            return
        print(printable(line), file=sys.stderr, flush=True)
        last_printed = time.monotonic()

    yield print_line


def show_report(report: "Report", out: Path) -> int:
    console = _console()
    console.print(Text.from_ansi(registry.renderer("ansi")(report)), soft_wrap=True)
    if report.written:
        warning = _WARNINGS[report.verdict]
        console.print(text_of(f"Written to {out}: {', '.join(report.written)}{warning}"), soft_wrap=True)
    console.print(text_of(f"Report: {out / 'report.html'}, with its other formats beside it", "dim"), soft_wrap=True)
    return report.exit_code


def show_repair(repair: "Repair", out: Path) -> int:
    status = show_report(repair.report, out)
    if repair.plan is None:
        if any(check.status in ("fail", "crashed", "unsupported") for check in repair.report.checks):
            print("No plan helps.")
            return 1
        print("No plan was written, since the check could not be made.")
    elif steps := repair.plan.summary():
        path = shlex.quote(str(out / "plan.json"))
        print(printable(f"Repaired. Pass --plan {path} to compare or convert, which will:"))
        for step in steps:
            print(printable(f"  {step}"))
    else:
        print("The backend needs no repair.")
    return status


def show_suite(suite: "Suite", out: Path) -> int:
    rows = []
    for entry in suite.entries:
        summary = entry.report.headline if entry.report else entry.error
        verdict = text_of(entry.verdict, _VERDICT_COLOURS[entry.verdict])
        rows.append([text_of(entry.name, "bold"), verdict, text_of(summary)])
    print_grid(rows)
    print(f"\n{suite.verdict.upper()}: {suite.headline}")
    print(printable(f"Index: {out / 'index.html'}, with suite.json and junit.xml beside it"))
    return suite.exit_code


def show_recording(recording: "Recording") -> None:
    for note in recording.notes:
        print(printable(f"note: {note}"))
    command = f"convcheck compare MODEL --data {shlex.quote(str(recording.folder))}"
    print(printable(f"Recorded {counted(recording.samples, 'sample')}. To use them as the reference: {command}"))


def show_inspection(inspection: "Inspection") -> None:
    rows = [("model", f"{inspection.model} ({inspection.kind})")]
    for label, specs in (("input", inspection.inputs), ("output", inspection.outputs)):
        rows += [(label, f"{spec.name}  {show_shape(spec.shape)}  {spec.dtype}") for spec in specs]
    if inspection.operators:
        nodes = counted(sum(inspection.operators.values()), "node")
        rows.append(("graph", f"{nodes}, {inspection.weight_bytes / 1e6:,.2f} MB of weights"))
        rows.append(("operators", ", ".join(f"{name} {count}" for name, count in inspection.operators.items())))
    rows += [("note", note) for note in inspection.notes]
    for name, survey in inspection.backends.items():
        first, *others = [f"lacks {missing}" for missing in survey.lacks] or ["lacks nothing"]
        rows.append((name, first))
        rows += [("", line) for line in (*others, *survey.notes)]
    _print_labelled(rows)


def show_diagnosis(diagnosis: "Diagnosis") -> None:
    _print_labelled([("machine", diagnosis.machine), ("reads", "; ".join([*diagnosis.frontends, "file.py:function"]))])
    print()
    rows = []
    for finding in (*diagnosis.backends, *diagnosis.extras):
        state = text_of("available", "green") if finding.available else text_of("unavailable", "yellow")
        rows.append([text_of(finding.name, "bold"), state, text_of(finding.detail)])
    print_grid(rows)


def print_grid(rows: Sequence[Sequence[Text]], numeric_columns: Container[int] = ()) -> None:
    """Print aligned columns. Only the last one wraps."""
    grid = Table.grid(padding=(0, 2))
    columns = len(rows[0])
    for column in range(columns):
        is_last = column == columns - 1
        grid.add_column(no_wrap=not is_last, overflow="fold", justify="right" if column in numeric_columns else "left")
    for row in rows:
        grid.add_row(*row)
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def text_of(text: str, style: str = "") -> Text:
    """Wrap a string for rich, so that it is read neither as markup nor as terminal escapes."""
    return Text(printable(text), style)


def _print_labelled(rows: Sequence[tuple[str, str]]) -> None:
    print_grid([[text_of(label, "bold"), text_of(line)] for label, line in rows])


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
