"""What the commands print."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from convcheck import registry
from convcheck.errors import counted
from convcheck.tensors import show_shape
from convcheck.text import printable

if TYPE_CHECKING:
    from convcheck.commands.doctor import Diagnosis
    from convcheck.commands.inspect import Inspection
    from convcheck.commands.record import Recording
    from convcheck.commands.repair import Repair
    from convcheck.results import Report, Suite

_QUIET_SECONDS = 3.0
_WIDTH_OF_A_PIPE = 200


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """On standard error: a spinner on a terminal, or else a line now and then once the run is taking a while."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda step: status.update(Text(printable(step)))
        return
    last = time.monotonic()

    def tell(step: str) -> None:
        nonlocal last
        # Loading is the first thing that can go wrong, and an error should stand alone.
        stage = step.split()[0]
        if stage in ("building", "locating", "timing", "tuning", "checking") or (
            stage in ("comparing", "recording") and time.monotonic() - last > _QUIET_SECONDS
        ):
            print(printable(step), file=sys.stderr, flush=True)
            last = time.monotonic()

    yield tell


def show_report(report: "Report", out: Path) -> int:
    """Gives the exit status."""
    console = _console()
    console.print(Text.from_ansi(registry.renderer("ansi")(report)), soft_wrap=True)
    if report.written:
        warning = "" if report.passed else ", which did NOT pass"
        console.print(text_of(f"Written to {out}: {', '.join(report.written)}{warning}"), soft_wrap=True)
    console.print(text_of(f"Report: {out / 'report.html'}, with its other forms beside it", "dim"), soft_wrap=True)
    return report.exit_code


def show_repair(repair: "Repair", out: Path) -> int:
    status = show_report(repair.report, out)
    if repair.plan is None:
        failed = any(check.status in ("fail", "crashed", "unsupported") for check in repair.report.checks)
        print("No plan helps." if failed else "No plan was written, since the check could not be made.")
        return 1 if failed else status
    path = shlex.quote(str(out / "plan.json"))
    steps = repair.plan.summary()
    print(
        printable(
            f"Repaired. Pass --plan {path} to compare or convert, which will:" if steps else "It needs no repair."
        )
    )
    for step in steps:
        print(printable(f"  {step}"))
    return status


def show_suite(suite: "Suite", out: Path) -> int:
    colours = {"pass": "green", "fail": "red", "incomplete": "yellow"}
    print_grid(
        [
            [
                text_of(e.name, "bold"),
                text_of(e.verdict, colours[e.verdict]),
                text_of(e.report.headline if e.report else e.error),
            ]
            for e in suite.entries
        ]
    )
    print(f"\n{suite.verdict.upper()}: {suite.headline}")
    print(printable(f"Index: {out / 'index.html'}, with suite.json and junit.xml beside it"))
    return suite.exit_code


def show_recording(recording: "Recording") -> None:
    for note in recording.notes:
        print(printable(f"note: {note}"))
    again = f"convcheck compare MODEL --data {shlex.quote(str(recording.folder))}"
    print(printable(f"Recorded {counted(recording.samples, 'sample')}. To use them as the reference: {again}"))


def show_inspection(inspection: "Inspection") -> None:
    rows = [("model", f"{inspection.model} ({inspection.kind})")]
    for label, specs in (("input", inspection.inputs), ("output", inspection.outputs)):
        rows += [(label, f"{spec.name}  {show_shape(spec.shape)}  {spec.dtype}") for spec in specs]
    if inspection.operators:
        size = (
            f"{counted(sum(inspection.operators.values()), 'node')}, {inspection.weight_bytes / 1e6:,.2f} MB of weights"
        )
        rows += [("graph", size), ("operators", ", ".join(f"{name} {n}" for name, n in inspection.operators.items()))]
    rows += [("note", note) for note in inspection.notes]
    for name, survey in inspection.backends.items():
        lines = [*([f"lacks {line}" for line in survey.lacks] or ["lacks nothing"]), *survey.notes]
        rows += [("" if position else name, line) for position, line in enumerate(lines)]
    print_grid([[text_of(label, "bold"), text_of(line)] for label, line in rows])


def show_diagnosis(diagnosis: "Diagnosis") -> None:
    print_grid(
        [
            [text_of("machine", "bold"), text_of(diagnosis.machine)],
            [text_of("reads", "bold"), text_of("; ".join([*diagnosis.frontends, "file.py:function"]))],
        ]
    )
    print()
    states = {True: text_of("available", "green"), False: text_of("unavailable", "yellow")}
    print_grid(
        [
            [text_of(f.name, "bold"), states[f.available], text_of(f.detail)]
            for f in (*diagnosis.backends, *diagnosis.extras)
        ]
    )


def print_grid(rows: list[list[Text]], numbers: Container[int] = ()) -> None:
    grid = Table.grid(padding=(0, 2))
    for position in range(len(rows[0])):
        grid.add_column(
            no_wrap=position < len(rows[0]) - 1, overflow="fold", justify="right" if position in numbers else "left"
        )
    for row in rows:
        grid.add_row(*row)
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def text_of(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
