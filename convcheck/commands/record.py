"""`record`: samples and reference outputs, as a dataset that `compare` reads back."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from convcheck import registry
from convcheck.commands import options
from convcheck.commands.options import Location, Shared
from convcheck.data.recorded import write_recorded
from convcheck.data.sample import Sample
from convcheck.defaults import OUT
from convcheck.engine.loop import Progress
from convcheck.sources.client import SourceClient
from convcheck.sources.reference import Reference
from convcheck.sources.samples import choose_samples
from convcheck.sources.translations import Translations
from convcheck.workers.pool import WorkerPool


@dataclass(frozen=True)
class Recording:
    """It is a path too, so it can be given as `data`."""

    folder: Path
    samples: int
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.folder)


def record(
    model: Any, data: Any = None, out: Location = OUT, *, progress: Progress | None = None, **shared: Unpack[Shared]
) -> Recording:
    """Run `model` on the samples, and write both into `out`. Only an earlier recording there is replaced."""
    job, tell = options.job_of(model, data, shared, Shared), progress or (lambda _: None)
    with WorkerPool(job.timeout) as pool:
        tell(f"loading {job.model.label}")
        source = SourceClient(job.model, pool)
        description = source.load()
        first, dataset = choose_samples(job.feeding, source, Translations(source, pool.scratch, job.cache))
        # The outputs are this model's, whatever outputs came with the data.
        reference = Reference(source, _bare(first), dataclasses.replace(dataset, stored_in=None), {})

        def with_outputs() -> Iterator[Sample]:
            for number, sample in enumerate(map(_bare, dataset.samples()), start=1):
                tell(f"recording sample {number:,}")
                yield dataclasses.replace(sample, expected=reference.outputs(sample))

        versions = registry.run_versions(description.libraries)
        count = write_recorded(
            Path(out), with_outputs(), job.model.label, source.fingerprint(), reference.name, versions
        )
    return Recording(Path(out), count, (*job.notes, *description.notes, *dataset.notes, *reference.notes))


def _bare(sample: Sample) -> Sample:
    return dataclasses.replace(sample, expected=None)
