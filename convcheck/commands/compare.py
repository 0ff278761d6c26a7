"""`compare` and `assert_equivalent`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from convcheck.cluster.joining import joined
from convcheck.cluster.shards import Shards
from convcheck.commands import options
from convcheck.commands.options import Judging, Location
from convcheck.commands.session import Session
from convcheck.engine import checks as lineup
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.loop import Progress
from convcheck.errors import UsageError
from convcheck.files import make_folder
from convcheck.results import Report
from convcheck.workers.pool import WorkerPool

DEFAULT_BACKENDS = ("relax", "torch")


def compare(
    model: Any,
    data: Any = None,
    backends: str | Iterable[str] | None = None,
    against: Any = None,
    *,
    map: Mapping[str, str] | None = None,
    precision: str | None = None,
    out: Location | None = None,
    resume: bool = False,
    cluster: str | None = None,
    progress: Progress | None = None,
    **arguments: Unpack[Judging],
) -> Report:
    """Run `model`, each of `backends` and each port in `against` on the same samples, and judge their outputs.

    The arguments are the command line's options. Nothing is written unless `out` names a folder, and nothing is
    printed: `progress` gets a line at each step. Bad usage or input raises `UsageError`.
    """
    job = options.job_of(model, data, arguments)
    ports = [] if against is None else list(against) if isinstance(against, list | tuple) else [against]
    usual = [job.plan.backend] if job.plan else () if ports else DEFAULT_BACKENDS
    specs = options.specs_of_backends(backends if backends is not None else usual)
    renamed = {**job.config.map, **(map or {})}
    candidates = lineup.line_up(job, specs, ports, precision, renamed)
    if resume and out is None:
        raise UsageError("resume needs the folder of the unfinished run. Pass out.")
    folder = None if out is None else make_folder(Path(out))
    with contextlib.ExitStack() as stack:
        shards = None
        if cluster is not None:
            remote = [candidate for candidate in candidates if isinstance(candidate, BackendCandidate)]
            if any(candidate.backend.exclusive for candidate in remote):
                raise UsageError("a remote board serves one machine at a time. Leave --cluster out.")
            shards = Shards(stack.enter_context(joined(cluster)), job.model, remote, job.timeout, job.cache)
            stack.callback(shards.close)
        session = Session(stack.enter_context(WorkerPool(job.timeout)), job, candidates, renamed, progress, shards)
        report = session.finish(folder, resume)
    if folder is not None:
        report = dataclasses.replace(report, folder=str(folder))
        report.save(folder)
        session.tidy_up()
    return report


def assert_equivalent(model: Any, port: Any, data: Any = None, **arguments: Any) -> Report:
    """Raise `AssertionError`, with the summary of the differences, unless `port` passes against `model`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = compare(model, data, against=[port], **arguments)
    if not report.passed:
        raise AssertionError(f"{report.headline}\n{report}")
    return report
