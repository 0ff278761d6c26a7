"""The worker that computes envelopes."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from convcheck.errors import CheckStopped
from convcheck.graph import storage
from convcheck.graph.narrowing import Precision, with_precision
from convcheck.judge.envelope import Envelope, EnvelopeMaker
from convcheck.run import registry
from convcheck.run.crew import Crew
from convcheck.run.translations import Translations
from convcheck.run.worker import SLOWEST_START
from convcheck.tensors import Tensors


class _Host:
    """Inside the worker."""

    def __init__(self) -> None:
        self._evaluator = registry.role("envelope")
        self._makers: dict[Precision, tuple[Path, EnvelopeMaker]] = {}

    def envelope(self, path: Path, precision: Precision, *arguments: Any) -> Envelope:
        if precision not in self._makers or self._makers[precision][0] != path:
            graph = with_precision(storage.load(path), precision).graph
            self._makers[precision] = (path, EnvelopeMaker(self._evaluator, graph))
        return self._makers[precision][1].make(*arguments)


class Envelopes:
    """Only for the thread that entered the crew."""

    def __init__(self, crew: Crew, translations: Translations) -> None:
        self._crew, self._translations = crew, translations
        self._limit = max(crew.timeout, SLOWEST_START)
        self._started: Future[None] | None = None
        self._death: str | None = None

    def start(self) -> Future[None]:
        if self._started is None:
            self._worker = self._crew.hire("envelope")
            self._started = self._crew.submit(lambda: self._worker.hold(_Host, limit=self._limit))
        return self._started

    def make(self, precision: Precision, inputs: Tensors, thorough: bool, any_order: Sequence[str]) -> Envelope | str:
        """The envelope, or why there is none."""
        translation = self._translations.graph_for(inputs)
        if isinstance(translation, CheckStopped):
            return str(translation)
        if self._death is not None:
            return self._death
        arguments = (translation.path, precision, inputs, thorough, any_order)
        try:
            self.start().result()
            made: Envelope = self._worker.call(
                "envelope", *arguments, doing="computing the envelope", limit=self._limit
            )
        except CheckStopped as error:
            self._death = None if self._worker.alive else str(error)
            return str(error)
        return made
