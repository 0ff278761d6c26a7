"""`tune`: search for schedules of a model's kernels, into a folder that `relax:tuning=DIR` applies."""

from pathlib import Path
from typing import Any, Unpack

from convcheck.commands import options
from convcheck.commands.options import Location, Shared
from convcheck.defaults import OUT
from convcheck.errors import CheckStopped, UsageError
from convcheck.files import make_folder
from convcheck.plugins import Tuning
from convcheck.run.backends import make_backend
from convcheck.run.building import Order
from convcheck.run.comparison import Progress
from convcheck.run.contenders import BackendContender
from convcheck.run.crew import Crew
from convcheck.run.feeding import choose_samples
from convcheck.run.sources import OpenSource
from convcheck.run.spec import parse_spec
from convcheck.run.translations import Translations
from convcheck.tensors import specs_of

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
    contender = BackendContender(spec, make_backend(spec))
    if not contender.backend.is_tunable:
        raise UsageError(f"'{backend}' cannot be tuned. Give relax, with its default pipeline and importer.")
    with Crew(job.timeout, is_timed=True) as crew:
        tell(f"loading {job.model.label}")
        contender.start(crew)
        source = OpenSource(job.model, crew)
        translations = Translations(source, crew.scratch, job.cache)
        first, _ = choose_samples(job.feeding, source, translations)
        if isinstance(made := translations.graph_for(first.inputs), CheckStopped):
            raise made
        source.close()
        tell(f"tuning for {trials:,} trials")
        order, folder = Order(made.path, specs_of(first.inputs), (), plan=job.plan), make_folder(Path(out, FOLDER))
        result: Tuning = contender.ask(
            crew, "tune", order, first.inputs, trials, folder, limit=job.timeout + trials * _SECONDS_FOR_A_TRIAL
        )
    return result
