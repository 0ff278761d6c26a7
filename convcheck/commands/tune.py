"""`tune`: search for schedules of a model's kernels, into a folder that `relax:tuning=DIR` applies."""

from pathlib import Path
from typing import Any, Unpack

from convcheck.build.backends import make_backend
from convcheck.build.builder import BuildRequest
from convcheck.build.spec import parse_spec
from convcheck.commands import options
from convcheck.commands.options import Location, Shared
from convcheck.defaults import OUT
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.loop import Progress
from convcheck.errors import CheckStopped, UsageError
from convcheck.files import make_folder
from convcheck.plugins import Tuning
from convcheck.sources.client import SourceClient
from convcheck.sources.samples import choose_samples
from convcheck.sources.translations import Translations
from convcheck.tensors import specs_of
from convcheck.workers.pool import WorkerPool

FOLDER = "tuning"
_SECONDS_FOR_A_TRIAL = 20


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
    """Adds `trials` to those that `out`/tuning already holds. Raises `CheckStopped` if the model cannot be built."""
    job, spec, tell = options.job_of(model, data, shared, Shared), parse_spec(backend), progress or (lambda _: None)
    if trials < 1:
        raise UsageError(f"--trials cannot be {trials}. Give 1 or more.")
    candidate = BackendCandidate(spec, make_backend(spec))
    if not candidate.backend.is_tunable:
        raise UsageError(f"'{backend}' cannot be tuned. Give relax, with its default pipeline and importer.")
    with WorkerPool(job.timeout, is_timed=True) as pool:
        tell(f"loading {job.model.label}")
        candidate.start(pool)
        source = SourceClient(job.model, pool)
        translations = Translations(source, pool.scratch, job.cache)
        first, _ = choose_samples(job.feeding, source, translations)
        if isinstance(made := translations.graph_for(first.inputs), CheckStopped):
            raise made
        source.close()
        tell(f"tuning for {trials:,} trials")
        order, folder = (
            BuildRequest(made.path, specs_of(first.inputs), (), plan=job.plan),
            make_folder(Path(out, FOLDER)),
        )
        result: Tuning = candidate.ask(
            pool, "tune", order, first.inputs, trials, folder, limit=job.timeout + trials * _SECONDS_FOR_A_TRIAL
        )
    return result
