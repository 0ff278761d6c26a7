"""The loop: each sample goes to the reference and to every candidate, and their outputs go to the judge."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from convcheck.data.sample import Dataset, Sample
from convcheck.engine.candidates import BackendCandidate, Candidate, History
from convcheck.engine.checkpoint import Checkpoint
from convcheck.errors import CheckStopped, listing
from convcheck.judge.case import Case
from convcheck.judge.judge import Judge
from convcheck.results import GRAPH_CHECK
from convcheck.sources.reference import Reference
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors, specs_of
from convcheck.timing.stopwatch import Stopwatch
from convcheck.workers.pool import WorkerPool

Progress = Callable[[str], None]
_Waits = dict[Candidate, Callable[[], Tensors]]

GRAPH_SAMPLES = 100
"""After so many, a large model's `graph` check rests: every backend that passes has then checked the graph too."""


@dataclass(frozen=True)
class Answer:
    """What another machine has computed for a sample, under the names of the checks."""

    reference: Tensors | None
    results: Mapping[str, Tensors | CheckStopped]
    histories: Mapping[str, History]

    def outputs(self, candidate: Candidate) -> Tensors:
        candidate.history.absorb(self.histories.get(candidate.name, History()))
        if isinstance(result := self.results[candidate.name], CheckStopped):
            raise result
        return result


Answers = Callable[[Iterable[Sample], int], Iterator[tuple[Sample, Answer | None]]]
"""Gets the samples, and how many of the first need no answer."""


@dataclass(frozen=True)
class Comparison:
    pool: WorkerPool
    reference: Reference
    translations: Translations
    tallies: dict[Candidate, Judge]
    checkpoint: Checkpoint
    stopwatch: Stopwatch
    progress: Progress
    is_large: bool
    answers: Answers | None
    """If given, the backends and the reference run elsewhere."""

    def run(self, dataset: Dataset, turn: Sequence[Candidate], keeps: Callable[[Candidate], bool]) -> None:
        """One pass over the data, with these candidates side by side. Each begins after the samples it has seen."""
        for candidate in turn:
            if not (self.answers and isinstance(candidate, BackendCandidate)):
                candidate.start(self.pool)
        ahead = {candidate: candidate.history.place for candidate in turn}
        digest, is_first, shapes = 0, True, None
        samples = self._read(dataset)
        answered = (
            self.answers(samples, min(ahead.values(), default=0)) if self.answers else ((s, None) for s in samples)
        )
        for number, (sample, answer) in enumerate(answered):
            if all(candidate.stopped for candidate in turn):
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
                for candidate in (candidate for candidate in running if candidate.stopped is None):
                    candidate.history.place = number + 1
                    self.checkpoint.mark(candidate, digest)
                self.checkpoint.save()
                is_first = False
            for candidate in [candidate for candidate, seen in ahead.items() if seen == number + 1]:
                self.checkpoint.require_same_data(candidate, digest)
                del ahead[candidate]
        for candidate, seen in ahead.items():
            if seen and candidate.stopped is None:  # The data ended early.
                self.checkpoint.require_same_data(candidate, None)
        with self.stopwatch.timing("judge"):
            for candidate in turn:
                self.tallies[candidate].settle()
                if not keeps(candidate):
                    candidate.close()

    def _read(self, dataset: Dataset) -> Iterator[Sample]:
        """Files are read a sample ahead. The user's own code stays on the user's thread."""
        samples = dataset.samples()
        if not dataset.is_ours:
            yield from samples
            return
        coming = self.pool.submit(next, samples, None)
        while (sample := coming.result()) is not None:
            coming = self.pool.submit(next, samples, None)
            yield sample

    def _compare(
        self,
        sample: Sample,
        answer: Answer | None,
        running: Sequence[Candidate],
        number: int,
        stage: str,
        in_turn: bool,
    ) -> None:
        backends = [candidate for candidate in running if isinstance(candidate, BackendCandidate)]
        resting = [c for c in backends if c.name == GRAPH_CHECK and self._may_rest(number, backends)]
        waits = self._started([c for c in backends if c not in resting], sample, self.reference.first, answer, in_turn)
        with self.stopwatch.timing("reference"):
            reference = (answer and answer.reference) or self.reference.outputs(sample)
        with self.stopwatch.timing(stage):
            waits |= self._started([c for c in running if c not in backends], sample, reference, None, in_turn)
            results = self._collected(waits, sample)
        case = Case(sample, reference)
        if resting and any(self.tallies[candidate].doubts(case, outputs) for candidate, outputs in results.items()):
            results = self._collected(self._started(resting, sample, reference, answer, in_turn), sample) | results
        with self.stopwatch.timing("judge"):
            case = Case(sample, reference, next((y for c, y in results.items() if c.name == GRAPH_CHECK), None))
            for candidate, outputs in results.items():
                self.tallies[candidate].take(case, outputs)

    def _may_rest(self, number: int, backends: Sequence[BackendCandidate]) -> bool:
        is_covered = any(
            c.name != GRAPH_CHECK and not c.backend.source_form and c.precision == "fp32" for c in backends
        )
        return self.is_large and number >= GRAPH_SAMPLES and is_covered

    def _started(
        self, candidates: Sequence[Candidate], sample: Sample, reference: Tensors, answer: Answer | None, in_turn: bool
    ) -> _Waits:
        if answer is not None:
            return {candidate: functools.partial(answer.outputs, candidate) for candidate in candidates}
        waits: _Waits = {}
        for candidate in candidates:
            try:
                task = candidate.task(sample.inputs, reference, self.translations)
                waits[candidate] = task if in_turn or candidate.runs_here else self.pool.submit(task).result
            except CheckStopped as error:
                candidate.stop(error, sample)
        return waits

    def _collected(self, waits: _Waits, sample: Sample) -> dict[Candidate, Tensors]:
        results = {}
        for candidate in sorted(waits, key=lambda candidate: not candidate.runs_here):
            try:
                results[candidate] = waits[candidate]()
            except CheckStopped as error:
                candidate.stop(error, sample)
        return results
