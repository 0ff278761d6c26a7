"""`bench`: each model, batch size, precision and backend, timed in turn beside the source's framework."""

import csv
import dataclasses
import io
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from convcheck.build.backends import PRECISION
from convcheck.build.spec import Spec, parse_spec
from convcheck.codegen.spelling import Names
from convcheck.commands import options
from convcheck.commands.options import Job, Judging, Location
from convcheck.commands.session import Session
from convcheck.data.generator import generate
from convcheck.engine import checks as lineup
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.loop import Progress
from convcheck.errors import CheckStopped, UsageError, listing
from convcheck.files import save_files
from convcheck.results import Check, Kernel, Report
from convcheck.tensors import Tensors, is_float, specs_of
from convcheck.text import cell
from convcheck.timing import profiling
from convcheck.timing.latency import TimingOptions, summary
from convcheck.workers.pool import WorkerPool

DEFAULT_BACKENDS = ("relax", "onnxruntime")
REFERENCE = "reference"
_FILLS = ("data", "zeros", "ones", "random")
_SAMPLES = 2
_SETTLING_SECONDS = 0.3
"""Thread pools spin for a while after their last task."""


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    backend: str
    status: str
    """Of its accuracy check; `reference` for the source's own framework."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    throughput: float | None = None
    """Rows of a batch in a second."""
    build_s: float | None = None
    message: str = ""
    profile: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Benchmark:
    rows: tuple[Row, ...]
    reports: tuple[Report, ...]
    """The accuracy of each model at each batch size."""
    notes: tuple[str, ...]
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def exit_code(self) -> int:
        statuses = {row.status for row in self.rows} | {
            check.status for report in self.reports for check in report.checks
        }
        return 1 if "fail" in statuses else 0 if statuses <= {"pass", REFERENCE} else 3

    def save(self, folder: Location) -> None:
        """bench.json, bench.csv and the profiles; for one model, also the report of its first batch size."""
        writer, figures = csv.writer(table := io.StringIO()), ("median", "mean", "std", "p95")
        writer.writerow(
            ["model", "batch", "backend", "status", *(f"{name}_ms" for name in figures), "throughput", "build_s"]
        )
        for r in self.rows:
            writer.writerow(
                [
                    cell(r.model),
                    r.batch,
                    cell(r.backend),
                    r.status,
                    *map(r.latency_ms.get, figures),
                    r.throughput,
                    r.build_s,
                ]
            )
        document = json.dumps(
            {"schema": 1, "notes": self.notes, "rows": list(map(dataclasses.asdict, self.rows))}, indent=1
        )
        save_files(Path(folder), {"bench.json": document, "bench.csv": table.getvalue(), **self.files})
        if len({report.model for report in self.reports}) == 1:
            self.reports[0].save(folder)


@dataclass(frozen=True)
class _Wishes:
    protocol: TimingOptions
    fill: str
    per_op: bool
    counters: bool


def bench(
    models: Any,
    data: Any = None,
    backends: str | Iterable[str] | None = None,
    *,
    batch_sizes: str | Iterable[int] | None = None,
    precisions: str | Iterable[str] | None = None,
    warmup: int = TimingOptions.warmup,
    repeats: int = TimingOptions.repeats,
    min_time: float = TimingOptions.min_seconds,
    end_to_end: bool = False,
    fill: str = "data",
    threads: int | None = None,
    per_op: bool = False,
    counters: bool = False,
    out: Location | None = None,
    progress: Progress | None = None,
    **arguments: Unpack[Judging],
) -> Benchmark:
    """`models` is one model or a list. Each backend is checked first, and only then timed, while the others wait."""
    for flag, number, least in (
        ("--warmup", warmup, 0),
        ("--repeats", repeats, 1),
        ("--min-time", min_time, 0),
        ("--threads", threads, 1),
    ):
        if number is not None and not least <= number < 1e9:
            raise UsageError(f"{flag} cannot be {number}. Give {least} or more.")
    if fill not in _FILLS:
        raise UsageError(f"--fill cannot be '{fill}'. Give one of: {listing(_FILLS)}.")
    wishes = _Wishes(TimingOptions(warmup, repeats, min_time, end_to_end), fill, per_op or counters, counters)
    specs = _in_precisions(options.specs_of_backends(backends or DEFAULT_BACKENDS), options.names_of(precisions))
    given: Judging = {**arguments, "samples": arguments.get("samples") or _SAMPLES, "locate": False}
    sizes: list[int | None] = [*_sizes(batch_sizes)] or [arguments.get("batch_size")]
    variants: list[Judging] = [{**given, "batch_size": size} for size in sizes]
    jobs = [
        options.job_of(model, data, variant)
        for model in (models if isinstance(models, list | tuple) else [models])
        for variant in variants
    ]
    rows, reports, files, stems = list[Row](), list[Report](), dict[str, bytes](), Names()
    for job in jobs:
        with WorkerPool(job.timeout, threads, is_timed=True) as pool:
            run = _Run(pool, job, specs, wishes, progress or (lambda _: None))
            rows += run.rows(files, stems)
            reports.append(run.report)
    how = "with" if end_to_end else "without"
    note = f"{WorkerPool(1, threads).threads} threads; inputs: {fill}; timed {how} the transfer of inputs and outputs"
    result = Benchmark(tuple(rows), tuple(reports), (note,), files)
    if out is not None:
        result.save(out)
    return result


def _sizes(given: str | Iterable[int] | None) -> list[int]:
    try:
        return list(map(int, options.names_of(given if isinstance(given, str) else list(map(str, given or ())))))
    except ValueError:
        raise UsageError(f"--batch-size cannot be {given!r}. Give whole numbers, as in 1,8.") from None


def _in_precisions(specs: list[Spec], precisions: list[str]) -> list[Spec]:
    """A SPEC that names its own precision keeps it."""
    texts = (
        spec.text if name == "fp32" or PRECISION in spec.options else f"{spec.text}:{PRECISION}={name}"
        for spec in specs
        for name in precisions or ["fp32"]
    )
    return list(map(parse_spec, dict.fromkeys(texts)))


class _Run:
    """One model at one batch size."""

    def __init__(self, pool: WorkerPool, job: Job, specs: list[Spec], wishes: _Wishes, tell: Progress) -> None:
        self._pool, self._job, self._wishes, self._tell = pool, job, wishes, tell
        self._candidates = lineup.line_up(job, specs)
        self._session = Session(pool, job, self._candidates, {}, tell)
        self._session.keeps_workers = True
        self.report = self._session.finish(None, resume=False)
        self._inputs = _filled(self._session.first.inputs, wishes.fill, job.feeding.seed)
        self._batch = next((len(x) for x in self._inputs.values() if x.ndim), 1)
        if job.feeding.batch_size not in (None, self._batch):
            raise UsageError(
                f"{job.model.label} was fed a batch of {self._batch}, not {job.feeding.batch_size}. "
                "Give more rows, or another --batch-size."
            )

    def rows(self, files: dict[str, bytes], stems: Names) -> Iterator[Row]:
        blank, checks = (
            Row(self._job.model.label, self._batch, self._session.source.description.framework, REFERENCE),
            {},
        )
        yield self._timed(blank, self._session.source.time)
        for candidate in self._candidates[1:]:
            assert isinstance(candidate, BackendCandidate)
            check = self.report[candidate.name]
            row = dataclasses.replace(
                blank, backend=candidate.name, status=check.status, build_s=check.durations_s.get("build")
            )
            row = dataclasses.replace(row, message=check.message * (not check.passed or check.simulated))
            if candidate.stopped is None:
                row = self._timed(row, lambda *arguments: candidate.on_its_build(self._pool, "time", *arguments))  # noqa: B023
            if self._wishes.per_op and row.latency_ms:
                row = self._profiled(row, candidate, files, stems)
            candidate.close()
            checks[check.name] = dataclasses.replace(check, latency_ms=row.latency_ms, profile=row.profile)
            yield row
        updated: tuple[Check, ...] = tuple(checks.get(check.name, check) for check in self.report.checks)
        self.report = dataclasses.replace(self.report, checks=updated)

    def _timed(self, row: Row, measure: Any) -> Row:
        self._tell(f"timing {row.backend}")
        time.sleep(_SETTLING_SECONDS)
        try:
            figures = summary(measure(self._inputs, self._wishes.protocol))
        except CheckStopped as error:
            return dataclasses.replace(row, status="fail" if row.status == "fail" else error.status, message=str(error))
        return dataclasses.replace(row, latency_ms=figures, throughput=1000 * row.batch / figures["median"])

    def _profiled(self, row: Row, candidate: BackendCandidate, files: dict[str, bytes], stems: Names) -> Row:
        try:
            kernels, events, notes = candidate.on_its_build(
                self._pool, "profile", self._inputs, min(self._wishes.protocol.repeats, 20), self._wishes.counters
            )
        except CheckStopped as error:
            kernels, events, notes = (), [], (f"no profile: {error}",)
        if kernels:
            files |= profiling.as_files(
                stems.fresh(f"{Path(row.model).stem} {row.batch} {row.backend}"), kernels, events
            )
        return dataclasses.replace(row, profile=kernels, message="; ".join(filter(None, [row.message, *notes])))


def _filled(inputs: Tensors, fill: str, seed: int) -> Tensors:
    """Random integers would be no valid indices, so those stay the sample's."""
    if fill in ("zeros", "ones"):
        return {name: np.full_like(array, fill == "ones") for name, array in inputs.items()}
    floats = specs_of({name: array for name, array in inputs.items() if is_float(array.dtype)})
    return inputs | generate(floats, {}, seed, 0) if fill == "random" else inputs
