"""The loop: each sample goes to the reference and to every contender, and their outputs go to the judge."""

from collections.abc import Callable, Sequence

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import CheckStopped, UsageError, listing
from convcheck.judge.case import Case
from convcheck.judge.tally import Tally
from convcheck.results import GRAPH_CHECK
from convcheck.run.contenders import Contender
from convcheck.run.crew import Crew
from convcheck.run.sources import OpenSource
from convcheck.run.stopwatch import Stopwatch
from convcheck.run.translations import Translations
from convcheck.tensors import Tensors, specs_of

Progress = Callable[[str], None]


class Comparison:
    def __init__(
        self, crew: Crew, source: OpenSource, translations: Translations, stopwatch: Stopwatch, progress: Progress
    ) -> None:
        self._crew, self._source, self._translations = crew, source, translations
        self._stopwatch, self._progress = stopwatch, progress

    def run(self, dataset: Dataset, tallies: dict[Contender, Tally]) -> None:
        """One pass over the data, with these contenders side by side."""
        for contender in tallies:
            contender.start(self._crew)
        for number, sample in enumerate(dataset.samples()):
            running = [contender for contender in tallies if contender.stopped is None]
            if not running:
                break
            if number == 0:
                self._progress(f"building {listing(contender.name for contender in running)}")
            else:
                self._progress(f"comparing sample {number + 1:,}" + (f" of {dataset.size:,}" if dataset.size else ""))
            with self._stopwatch.timing("reference"):
                reference = self.reference(sample)
            with self._stopwatch.timing("build" if number == 0 else "run"):
                results = self._results(running, sample.inputs, reference)
            with self._stopwatch.timing("judge"):
                witness = next((outputs for c, outputs in results.items() if c.name == GRAPH_CHECK), None)
                case = Case(sample, reference, witness)
                for contender, outputs in results.items():
                    tallies[contender].take(case, outputs)
        with self._stopwatch.timing("judge"):
            for contender, tally in tallies.items():
                contender.close()
                tally.settle()

    def reference(self, sample: Sample) -> Tensors:
        try:
            reference = self._source.run(sample.inputs)
        except CheckStopped as error:
            shapes = " ".join(map(str, specs_of(sample.inputs)))
            raise UsageError(
                f"{self._source.label} does not run on sample {sample.name} ({shapes}): {error}. "
                "Give inputs that it takes, with --input or --data."
            ) from error
        if not reference:
            raise UsageError(f"{self._source.label} returns no tensors, so there is nothing to compare. Return some.")
        return reference

    def _results(self, running: Sequence[Contender], inputs: Tensors, reference: Tensors) -> dict[Contender, Tensors]:
        waits: dict[Contender, Callable[[], Tensors]] = {}
        for contender in running:
            try:
                task = contender.task(inputs, reference, self._translations)
                waits[contender] = task if contender.runs_here else self._crew.submit(task).result
            except CheckStopped as error:
                contender.stop(error)
        results = {}
        for contender in sorted(waits, key=lambda contender: not contender.runs_here):
            try:
                results[contender] = waits[contender]()
            except CheckStopped as error:
                contender.stop(error)
        return results
