"""`tune`: search for faster schedules of a model's kernels, which `relax:tuning=DIR` then applies."""

from pathlib import Path
from typing import Any, Unpack

from convcheck.build.backends import make_backend, require_no_calibration
from convcheck.build.builder import Builder
from convcheck.build.client import BuilderClient
from convcheck.build.requests import BuildRequest
from convcheck.build.spec import parse_spec
from convcheck.commands.job import make_job
from convcheck.commands.options import Location, Shared
from convcheck.defaults import OUT
from convcheck.errors import UsageError
from convcheck.files import make_folder
from convcheck.plugins import Tuning
from convcheck.progress import Progress, report_progress
from convcheck.sources.opening import open_model
from convcheck.tensors import specs_of
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout

FOLDER = "tuning"
_SECONDS_PER_TRIAL = 20


def tune(
    model: Any,
    trials: int,
    data: Any = None,
    *,
    backend: str = "relax",
    out: Location = OUT,
    progress: Progress | None = None,
    **shared: Unpack[Shared],
) -> Tuning:
    """Add `trials` to those that `out`/tuning already holds. Raise `CheckStopped` if the model cannot be built."""
    job = make_job(model, data, shared, Shared)
    spec = parse_spec(backend)
    require_no_calibration(spec)
    if trials < 1:
        raise UsageError(f"--trials cannot be {trials}. Give 1 or more.")
    if not make_backend(spec).is_tunable:
        raise UsageError(f"'{backend}' cannot be tuned. Give relax, with its default pipeline and importer.")
    with WorkerPool(job.timeout, is_timed=True) as pool:
        worker = BuilderClient(spec).start(pool)
        opened = open_model(pool, job.request, progress, use_stored_outputs=False)
        inputs = opened.first.inputs
        request = BuildRequest(opened.translations.graph_for(inputs).path, specs_of(inputs))
        opened.source.close()
        report_progress(progress, f"tuning for {trials:,} trials")
        timeout = Timeout(job.timeout + trials * _SECONDS_PER_TRIAL, "tuning")
        return worker.call(timeout, Builder.tune, request, inputs, trials, make_folder(Path(out, FOLDER)))
