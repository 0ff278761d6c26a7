"""The loop: each sample goes to the reference and to every contender, and their outputs go to the judge."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import CheckStopped, listing
from convcheck.judge.case import Case
from convcheck.judge.tally import Tally
from convcheck.results import GRAPH_CHECK
from convcheck.run.checkpoint import Checkpoint
from convcheck.run.contenders import BackendContender, Contender, History
from convcheck.run.crew import Crew
from convcheck.run.reference import Reference
from convcheck.run.stopwatch import Stopwatch
from convcheck.run.translations import Translations
from convcheck.tensors import Tensors, specs_of

Progress = Callable[[str], None]
_Waits = dict[Contender, Callable[[], Tensors]]

GRAPH_SAMPLES = 100
"""After so many, a large model's `graph` check rests: every backend that passes has then checked the graph too."""


@dataclass(frozen=True)
class Answer:
    """What another machine has computed for a sample, under the names of the checks."""

    reference: Tensors | None
    results: Mapping[str, Tensors | CheckStopped]
    histories: Mapping[str, History]

    def outputs(self, contender: Contender) -> Tensors:
        contender.history.absorb(self.histories.get(contender.name, History()))
        if isinstance(result := self.results[contender.name], CheckStopped):
            raise result
        return result


Answers = Callable[[Iterable[Sample], int], Iterator[tuple[Sample, Answer | None]]]
"""Gets the samples, and how many of the first need no answer."""


@dataclass(frozen=True)
class Comparison:
    crew: Crew
    reference: Reference
    translations: Translations
    tallies: dict[Contender, Tally]
    checkpoint: Checkpoint
    stopwatch: Stopwatch
    progress: Progress
    is_large: bool
    answers: Answers | None
    """If given, the backends and the reference run elsewhere."""

    def run(self, dataset: Dataset, turn: Sequence[Contender], keeps: Callable[[Contender], bool]) -> None:
        """One pass over the data, with these contenders side by side. Each begins after the samples it has seen."""
        for contender in turn:
            if not (self.answers and isinstance(contender, BackendContender)):
                contender.start(self.crew)
        ahead = {contender: contender.history.place for contender in turn}
        digest, is_first, shapes = 0, True, None
        samples = self._read(dataset)
        answered = (
            self.answers(samples, min(ahead.values(), default=0)) if self.answers else ((s, None) for s in samples)
        )
        for number, (sample, answer) in enumerate(answered):
            if all(contender.stopped for contender in turn):
                break
            digest = self.checkpoint.advanced(digest, sample)
            if running := [c for c in turn if c.stopped is None and number >= ahead.get(c, 0)]:
                count = f"{number + 1:,}" + (f" of {dataset.size:,}" if dataset.size else "")
                self.progress(
                    f"building {listing(c.name for c in running)}" if is_first else f"comparing sample {count}"
                )
                # Builds go side by side. A large model's runs can each fill the cores, and would only jostle.
                in_turn, shapes = self.is_large and shapes == specs_of(sample.inputs), specs_of(sample.inputs)
                self._compare(sample, answer, running, number, "build" if is_first else "run", in_turn)
                for contender in (contender for contender in running if contender.stopped is None):
                    contender.history.place = number + 1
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
                if not keeps(contender):
                    contender.close()

    def _read(self, dataset: Dataset) -> Iterator[Sample]:
        """Files are read a sample ahead. The user's own code stays on the user's thread."""
        samples = dataset.samples()
        if not dataset.is_ours:
            yield from samples
            return
        coming = self.crew.submit(next, samples, None)
        while (sample := coming.result()) is not None:
            coming = self.crew.submit(next, samples, None)
            yield sample

    def _compare(
        self,
        sample: Sample,
        answer: Answer | None,
        running: Sequence[Contender],
        number: int,
        stage: str,
        in_turn: bool,
    ) -> None:
        backends = [contender for contender in running if isinstance(contender, BackendContender)]
        resting = [c for c in backends if c.name == GRAPH_CHECK and self._may_rest(number, backends)]
        waits = self._started([c for c in backends if c not in resting], sample, self.reference.first, answer, in_turn)
        with self.stopwatch.timing("reference"):
            reference = (answer and answer.reference) or self.reference.outputs(sample)
        with self.stopwatch.timing(stage):
            waits |= self._started([c for c in running if c not in backends], sample, reference, None, in_turn)
            results = self._collected(waits, sample)
        case = Case(sample, reference)
        if resting and any(self.tallies[contender].doubts(case, outputs) for contender, outputs in results.items()):
            results = self._collected(self._started(resting, sample, reference, answer, in_turn), sample) | results
        with self.stopwatch.timing("judge"):
            case = Case(sample, reference, next((y for c, y in results.items() if c.name == GRAPH_CHECK), None))
            for contender, outputs in results.items():
                self.tallies[contender].take(case, outputs)

    def _may_rest(self, number: int, backends: Sequence[BackendContender]) -> bool:
        is_covered = any(
            c.name != GRAPH_CHECK and not c.backend.source_form and c.precision == "fp32" for c in backends
        )
        return self.is_large and number >= GRAPH_SAMPLES and is_covered

    def _started(
        self, contenders: Sequence[Contender], sample: Sample, reference: Tensors, answer: Answer | None, in_turn: bool
    ) -> _Waits:
        if answer is not None:
            return {contender: functools.partial(answer.outputs, contender) for contender in contenders}
        waits: _Waits = {}
        for contender in contenders:
            try:
                task = contender.task(sample.inputs, reference, self.translations)
                waits[contender] = task if in_turn or contender.runs_here else self.crew.submit(task).result
            except CheckStopped as error:
                contender.stop(error, sample)
        return waits

    def _collected(self, waits: _Waits, sample: Sample) -> dict[Contender, Tensors]:
        results = {}
        for contender in sorted(waits, key=lambda contender: not contender.runs_here):
            try:
                results[contender] = waits[contender]()
            except CheckStopped as error:
                contender.stop(error, sample)
        return results
