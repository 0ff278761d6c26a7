"""What `bench`, `tune` and `conformance` print."""

import shlex
from collections import Counter
from pathlib import Path

from convcheck.cli.screen import print_grid, text_of
from convcheck.commands.bench import Benchmark, Row
from convcheck.commands.conformance import Support
from convcheck.errors import counted, listing
from convcheck.kit.attempts import Outcome
from convcheck.plugins import Tuning
from convcheck.text import printable

_KERNELS_SHOWN = 15
_LONGEST_NAME = 48
_COLOURS = {"pass": "green", "fail": "red", "reference": ""}


def show_benchmark(benchmark: Benchmark, out: Path) -> int:
    """Gives the exit status."""
    titles = ("model", "batch", "backend", "accuracy", "median ms", "mean", "std", "p95", "rows/s", "build s")
    rows = [[text_of(title, "bold") for title in titles]]
    for row in benchmark.rows:
        figures = [*map(row.latency_ms.get, ("median", "mean", "std", "p95")), row.throughput, row.build_s]
        words = [
            text_of(row.model),
            text_of(str(row.batch)),
            text_of(row.backend),
            text_of(row.status, _COLOURS.get(row.status, "yellow")),
        ]
        rows.append(words + [text_of(_number(figure)) for figure in figures])
    print_grid(rows, (1, *range(4, len(titles))))
    for row in (row for row in benchmark.rows if row.profile):
        _show_profile(row)
    graphs = (
        f"graph: {check.message}" for report in benchmark.reports for check in report.checks[:1] if not check.passed
    )
    print()
    for line in dict.fromkeys(
        [*(f"{r.backend}: {r.message}" for r in benchmark.rows if r.message), *graphs, *benchmark.notes]
    ):
        print(printable(line))
    print(
        printable(
            f"Figures: {out / 'bench.json'} and bench.csv"
            + "; profiles and Chrome traces in profile/" * bool(benchmark.files)
        )
    )
    return benchmark.exit_code


def _show_profile(row: Row) -> None:
    counters = list(row.profile[0].counters)
    rows = [[f"{row.backend}, batch {row.batch}: kernel", "calls", "ms", "share", *counters, "shapes", "origin"]]
    for kernel in row.profile[:_KERNELS_SHOWN]:
        figures = [
            str(kernel.calls),
            _number(kernel.ms),
            f"{kernel.share:.1%}",
            *(f"{kernel.counters[c]:,}" for c in counters),
        ]
        rows.append([_short(kernel.name), *figures, _short(kernel.shapes), listing(kernel.origins, 2)])
    print()
    print_grid(
        [[text_of(cell, "" if n else "bold") for cell in cells] for n, cells in enumerate(rows)],
        range(1, 4 + len(counters)),
    )
    if rest := row.profile[_KERNELS_SHOWN:]:
        print(f"and {counted(len(rest), 'more kernel')}, with {sum(kernel.share for kernel in rest):.1%}")


def show_tuning(tuning: Tuning, backend: str) -> int:
    folder = str(tuning.folder)
    spec = f'{backend}:tuning="{folder}"' if set(folder) & set(":,+") else f"{backend}:tuning={folder}"
    print(
        f"{counted(tuning.trials, 'trial')}, {tuning.total_trials:,} in all. "
        f"Of {counted(tuning.kernels, 'kernel')}, {tuning.improved} beat the rules."
    )
    print(f"The model takes {_number(tuning.tuned_ms)} ms, against {_number(tuning.rules_ms)} ms by the rules alone.")
    print(printable(f"To apply it: --backends {shlex.quote(spec)}. Run tune again to go on."))
    return 0


def show_support(support: Support) -> int:
    rows, table = [["operator", "right", "wrong", "refused", "first fault"]], support.by_operator()
    for operator, counts in {**table, "all": sum(table.values(), Counter[Outcome]())}.items():
        faults = sorted(
            (a for a in support.attempts if a.operator == operator and a.outcome != "right"),
            key=lambda a: a.outcome == "refused",
        )
        figures = (counts["right"], counts["wrong"] + counts["unnoticed"], counts["refused"])
        rows.append([operator, *map(str, figures), f"{faults[0].case}: {faults[0].message}"[:120] if faults else ""])
    print_grid([[text_of(cell, "" if n else "bold") for cell in cells] for n, cells in enumerate(rows)], (1, 2, 3))
    return int(any(attempt.outcome == "wrong" for attempt in support.attempts))


def _number(value: float | None) -> str:
    return (
        "-"
        if value is None
        else f"{value:,.0f}"
        if value >= 1000
        else f"{value:.3g}"
        if value >= 0.001
        else f"{value:.4f}"
    )


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"
