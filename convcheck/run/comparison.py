"""The loop: each sample goes to the reference and to every contender, and their outputs go to the judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import CheckStopped, listing
from convcheck.judge.case import Case
from convcheck.judge.tally import Tally
from convcheck.results import GRAPH_CHECK
from convcheck.run.checkpoint import Checkpoint
from convcheck.run.contenders import Contender
from convcheck.run.crew import Crew
from convcheck.run.reference import Reference
from convcheck.run.stopwatch import Stopwatch
from convcheck.run.translations import Translations
from convcheck.tensors import Tensors

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Comparison:
    crew: Crew
    reference: Reference
    translations: Translations
    tallies: dict[Contender, Tally]
    checkpoint: Checkpoint
    stopwatch: Stopwatch
    progress: Progress

    def run(self, dataset: Dataset, turn: Sequence[Contender], is_last: bool) -> None:
        """One pass over the data, with these contenders side by side. Each begins after the samples it has seen."""
        for contender in turn:
            contender.start(self.crew)
        ahead = {contender: self.tallies[contender].samples for contender in turn}
        digest, is_first = 0, True
        for number, sample in enumerate(dataset.samples()):
            if all(contender.stopped for contender in turn):
                break
            digest = self.checkpoint.advanced(digest, sample)
            if running := [c for c in turn if c.stopped is None and number >= ahead.get(c, 0)]:
                count = f"{number + 1:,}" + (f" of {dataset.size:,}" if dataset.size else "")
                self.progress(
                    f"building {listing(c.name for c in running)}" if is_first else f"comparing sample {count}"
                )
                for contender in self._compare(sample, running, "build" if is_first else "run"):
                    self.checkpoint.mark(contender, digest)
                self.checkpoint.save()
                is_first = False
            for contender in [contender for contender, seen in ahead.items() if seen == number + 1]:
                self.checkpoint.require_same_data(contender, digest)
                del ahead[contender]
        for contender, seen in ahead.items():
            if seen and contender.stopped is None:  # The data ended early.
                self.checkpoint.require_same_data(contender, None)
        with self.stopwatch.timing("judge"):
            for contender in turn:
                self.tallies[contender].settle()
                if not (is_last and self.tallies[contender].failed):  # The search for culprits can use its worker.
                    contender.close()

    def _compare(self, sample: Sample, running: Sequence[Contender], stage: str) -> list[Contender]:
        """Gives those that ran."""
        with self.stopwatch.timing("reference"):
            reference = self.reference.outputs(sample)
        with self.stopwatch.timing(stage):
            results = self._results(running, sample, reference)
        with self.stopwatch.timing("judge"):
            witness = next((outputs for c, outputs in results.items() if c.name == GRAPH_CHECK), None)
            case = Case(sample, reference, witness)
            for contender, outputs in results.items():
                self.tallies[contender].take(case, outputs)
        return list(results)

    def _results(self, running: Sequence[Contender], sample: Sample, reference: Tensors) -> dict[Contender, Tensors]:
        waits: dict[Contender, Callable[[], Tensors]] = {}
        for contender in running:
            try:
                task = contender.task(sample.inputs, reference, self.translations)
                waits[contender] = task if contender.runs_here else self.crew.submit(task).result
            except CheckStopped as error:
                contender.stop(error, sample)
        results = {}
        for contender in sorted(waits, key=lambda contender: not contender.runs_here):
            try:
                results[contender] = waits[contender]()
            except CheckStopped as error:
                contender.stop(error, sample)
        return results
