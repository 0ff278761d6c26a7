"""`convert`: regenerate the model, load what was written, and compare that with the source."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from convcheck import registry
from convcheck.build import delivery
from convcheck.build.backends import make_backend
from convcheck.build.spec import Spec, parse_spec
from convcheck.commands import options
from convcheck.commands.options import Judging, Location
from convcheck.commands.session import Session
from convcheck.engine import checks as lineup
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.loop import Progress
from convcheck.errors import ConversionError, UsageError, listing
from convcheck.files import make_folder
from convcheck.results import Report
from convcheck.user_code import split_reference
from convcheck.workers.pool import WorkerPool


def convert(
    model: Any,
    to: str,
    data: Any = None,
    *,
    out: Location | None = None,
    progress: Progress | None = None,
    **arguments: Unpack[Judging],
) -> Any:
    """The regenerated model, as the target's own kind of object. Raises `ConversionError` unless it passed.

    The files and the report are kept only if `out` names a folder.
    """
    with tempfile.TemporaryDirectory(prefix="convcheck-") as scratch:
        folder = Path(out or scratch)
        report = write_conversion(model, to, data, out=folder, progress=progress, **arguments)
        if not report.passed:
            raise ConversionError(report)
        return make_backend(_target(to)).open(folder)


def write_conversion(
    model: Any, to: str, data: Any = None, *, out: Location, progress: Progress | None = None, **given: Unpack[Judging]
) -> Report:
    """What was written stays in `out` even if it fails, beside the report that says so."""
    spec, job = _target(to), options.job_of(model, data, given)
    backend = make_backend(spec)
    loading = dataclasses.replace(job.model.options, any_batch=not backend.needs_fixed_shapes and job.plan is None)
    job = dataclasses.replace(job, model=dataclasses.replace(job.model, options=loading))
    folder, read = make_folder(Path(out)), list(_files([model, data, given.get("weights")]))
    delivery.require_room(folder, backend.file_names(), read)
    candidates = lineup.line_up(job, [spec])
    with WorkerPool(job.timeout) as pool:
        staged = make_folder(pool.scratch / "written")
        next(c for c in candidates if isinstance(c, BackendCandidate) and c.name == spec.text).folder = staged
        session = Session(pool, job, candidates, {}, progress)
        session.keep_to_one_build(backend.needs_fixed_shapes)
        report = session.finish(None, resume=False)
        # A writer that failed may have left a part of its files.
        is_whole = any(c.samples for c in report.checks if c.name.startswith(spec.text))
        delivery.require_room(folder, backend.file_names(), read)
        written = delivery.deliver(staged, folder, backend.file_names()) if is_whole else ()
    report = dataclasses.replace(report, written=written, folder=str(folder))
    report.save(folder)
    return report


def _target(text: str) -> Spec:
    spec = parse_spec(text)
    if not make_backend(spec).file_names():
        able = (name for name in registry.backend_names() if make_backend(parse_spec(name)).file_names())
        raise UsageError(f"'{text}' cannot write a model. --to takes one of: {listing(able, 20)}.")
    return spec


def _files(given: Iterable[object]) -> Iterable[Path]:
    for text in (os.fspath(item) for item in given if isinstance(item, str | os.PathLike)):
        yield reference[0] if (reference := split_reference(text)) else Path(text)
