"""`compare` and `assert_equivalent`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast, get_args

from convcheck.cluster.shards import sharded
from convcheck.commands.job import Job, make_job, unique_specs
from convcheck.commands.options import Asserting, Judging, Location
from convcheck.engine.checks import Checks
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.running import run_checks
from convcheck.errors import UsageError, listing
from convcheck.files import make_folder
from convcheck.graph.narrowing import Precision
from convcheck.locate.locating import locate
from convcheck.plugins import LoadOptions
from convcheck.progress import Progress
from convcheck.results import WARNING, Report
from convcheck.sources.identify import identify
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
    job = make_job(model, data, arguments).with_load_options(shares_draws=True)
    job = job.with_request(name_map={**job.config.map, **(map or {})})
    checks = _choose_checks(job, backends, _as_list(against), precision)
    if resume and out is None:
        raise UsageError("resume needs the folder of the unfinished run. Pass out.")
    if cluster is not None and (quantizing := [one.name for one in checks.backends if one.quantizes]):
        raise UsageError(f"--cluster cannot calibrate {listing(quantizing)}. Leave it out, or convert the model first.")
    job = job.with_one_graph(checks)
    folder = None if out is None else make_folder(Path(out))
    nodes = contextlib.nullcontext() if cluster is None else sharded(cluster, job.request, checks.built, job.timeout)
    with nodes as remote, WorkerPool(job.timeout) as pool:
        envelopes = Envelopes(pool)
        opened = job.open_model(pool, checks, progress, start_checks=remote is None, envelopes=envelopes)
        run = run_checks(
            opened,
            checks,
            job.rules,
            progress,
            checkpoint_folder=folder,
            resume=resume,
            remote=remote,
            envelopes=envelopes,
        )
        report = job.annotated(locate(run, job.locating, progress), run.checks)
    if folder is not None:
        report = dataclasses.replace(report, folder=str(folder))
        report.save(folder)
        run.checkpoint.finish()
    return report


def assert_equivalent(model: Any, port: Any, data: Any = None, **arguments: Unpack[Asserting]) -> Report:
    """Raise `AssertionError`, with the summary of the differences, unless `port` passes against `model`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = compare(model, data, against=[port], **arguments)
    if not report.passed:
        raise AssertionError(f"{report.headline}\n{report}")
    for note in (note for check in report.checks for note in check.notes if note.startswith(WARNING)):
        warnings.warn(note.removeprefix(WARNING), stacklevel=2)
    return report


def _as_list(against: Any) -> list[Any]:
    if against is None:
        return []
    return list(against) if isinstance(against, list | tuple) else [against]


def _choose_checks(
    job: Job, backends: str | Iterable[str] | None, ports: Sequence[Any], precision: str | None
) -> Checks:
    if backends is None:
        backends = _default_backends(job, ports)
    checks = job.checks_for(unique_specs(backends))
    if precision is not None and (precision not in get_args(Precision) or not ports):
        raise UsageError(
            f"--precision says what the ports of --against compute in: {listing(get_args(Precision))}. "
            "For a backend, write relax:precision=fp16."
        )
    options = job.request.model.options
    port_options = LoadOptions(
        options.trust_code, is_port=True, shares_draws=True, plugins=options.plugins, arguments=options.arguments
    )
    for port in ports:
        identified = identify(port, port_options)
        checks = checks.with_port(identified, cast(Precision, precision or "fp32"), job.request.name_map)
    if not checks:
        raise UsageError("there is nothing to compare with. Name a backend with --backends, or a port with --against.")
    return checks


def _default_backends(job: Job, ports: Sequence[Any]) -> tuple[str, ...]:
    if job.plan is not None:
        return (job.plan.backend,)
    return () if ports else DEFAULT_BACKENDS
