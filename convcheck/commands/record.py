"""`record`: write samples and reference outputs as a dataset that `compare` reads back."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from convcheck import registry
from convcheck.commands.job import make_job
from convcheck.commands.options import Location, Shared
from convcheck.data.recorded import write_recorded
from convcheck.data.sample import Sample
from convcheck.defaults import OUT
from convcheck.progress import Progress, report_progress
from convcheck.sources.opening import OpenModel, open_model
from convcheck.workers.pool import WorkerPool


@dataclass(frozen=True)
class Recording:
    """A recorded dataset. It is also a path, so it can be given as `data`."""

    folder: Path
    samples: int
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.folder)


def record(
    model: Any, data: Any = None, out: Location = OUT, *, progress: Progress | None = None, **shared: Unpack[Shared]
) -> Recording:
    """Run `model` on the samples, and write them with its outputs into `out`, replacing only an earlier recording."""
    job = make_job(model, data, shared, Shared).with_load_options(shares_draws=True)
    with WorkerPool(job.timeout) as pool:
        opened = open_model(pool, job.request, progress, translate=False, use_stored_outputs=False)
        source = opened.source
        versions = registry.run_versions(source.description.libraries)
        samples = _with_outputs(opened, progress)
        count = write_recorded(Path(out), samples, source.label, source.fingerprint(), opened.reference.name, versions)
    return Recording(Path(out), count, (*job.notes, *opened.notes))


def _with_outputs(model: OpenModel, progress: Progress | None) -> Iterator[Sample]:
    for number, sample in enumerate(model.dataset.samples(), start=1):
        report_progress(progress, f"recording sample {number:,}", "count")
        yield dataclasses.replace(sample, expected=model.reference.unconverted_outputs(sample))
