"""The worker that computes envelopes."""

from pathlib import Path

from convcheck.errors import CheckStopped
from convcheck.graph import storage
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
        self._makers: dict[Path, EnvelopeMaker] = {}

    def envelope(self, path: Path, inputs: Tensors, thorough: bool) -> Envelope:
        if path not in self._makers:
            graph = storage.load(path)
            self._makers = {path: EnvelopeMaker(self._evaluator(graph), graph)}
        return self._makers[path].make(inputs, thorough)


class Envelopes:
    """Only for the thread that entered the crew."""

    def __init__(self, crew: Crew, translations: Translations) -> None:
        self._translations = translations
        self._limit = max(crew.timeout, SLOWEST_START)
        self._worker = crew.hire("envelope")
        self._started = crew.submit(lambda: self._worker.hold(_Host, limit=self._limit))
        self._death: str | None = None

    def make(self, inputs: Tensors, thorough: bool) -> Envelope | str:
        """The envelope, or why there is none."""
        translation = self._translations.graph_for(inputs)
        if isinstance(translation, CheckStopped):
            return str(translation)
        if self._death is not None:
            return self._death
        try:
            self._started.result()
            doing = "computing the envelope"
            made: Envelope = self._worker.call(
                "envelope", translation.path, inputs, thorough, doing=doing, limit=self._limit
            )
        except CheckStopped as error:
            self._death = None if self._worker.alive else str(error)
            return str(error)
        return made
