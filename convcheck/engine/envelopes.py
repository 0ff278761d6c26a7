"""Computing envelopes in a worker, and caching them."""

import pickle
from collections.abc import Sequence
from pathlib import Path

from convcheck import registry
from convcheck.build.prepare import in_planned_precision
from convcheck.cache import key_of
from convcheck.errors import CheckStopped, Unsupported
from convcheck.graph import storage
from convcheck.graph.narrowing import Precision, with_precision
from convcheck.graph.plan import Plan, marked
from convcheck.judge.envelope import Envelope, EnvelopeMaker
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors, digest_of_tensors
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout, Worker


class Envelopes:
    """The envelope's worker, as the main process sees it. It is only for the thread that entered the pool.

    Both `of_model` and `of_graph` return the envelope, or the reason why there is none.
    """

    def __init__(self, pool: WorkerPool, translations: Translations) -> None:
        self._pool = pool
        self._translations = translations
        self._worker: Worker[_EnvelopeService] | None = None
        self._cause_of_death: str | None = None

    def start(self) -> "Worker[_EnvelopeService]":
        """Get the worker. The first call spawns it, without waiting for its imports."""
        if self._worker is None:
            self._worker = self._pool.spawn("envelope", _EnvelopeService)
        return self._worker

    def of_model(
        self, precision: Precision, plan: Plan | None, inputs: Tensors, thorough: bool, any_order: Sequence[str]
    ) -> Envelope | str:
        """Get the envelope of the whole model on one sample, from the cache if it is there."""
        try:
            translation = self._translations.graph_for(inputs)
        except Unsupported as error:
            return str(error)
        cache = self._translations.cache
        file = self._pool.scratch / "envelope.pickle"
        key = None
        if cache.is_enabled:
            key = key_of(translation.digest, precision, plan, digest_of_tensors(inputs), thorough, tuple(any_order))
        if key and cache.fetch(key, file.parent):
            cached: Envelope = pickle.loads(file.read_bytes())
            return cached
        if self._cause_of_death is not None:
            return self._cause_of_death
        envelope = self.of_graph(translation.path, precision, plan, inputs, thorough, any_order)
        if key and isinstance(envelope, Envelope):
            file.write_bytes(pickle.dumps(envelope))
            cache.store(key, [file])
        return envelope

    def of_graph(
        self,
        path: Path | None,
        precision: Precision,
        plan: Plan | None,
        inputs: Tensors,
        thorough: bool,
        any_order: Sequence[str],
    ) -> Envelope | str:
        """Compute the envelope of the graph in the file `path`, which may be a part of the model."""
        if path is None:
            return "there is no graph"
        worker = self.start()
        timeout = Timeout(self._pool.start_timeout, "computing the envelope")
        try:
            return worker.call(timeout, _EnvelopeService.make, path, precision, plan, inputs, thorough, any_order)
        except CheckStopped as error:
            if not worker.process.is_alive:
                self._cause_of_death = str(error)
            return str(error)


class _EnvelopeService:
    """The object in the envelope's worker. For each precision, it keeps the last graph ready to run."""

    def __init__(self) -> None:
        self._evaluator = registry.role("envelope")
        self._makers: dict[Precision, EnvelopeMaker] = {}
        self._loaded: dict[Precision, tuple[Path, Plan | None]] = {}

    def make(
        self,
        path: Path,
        precision: Precision,
        plan: Plan | None,
        inputs: Tensors,
        thorough: bool,
        any_order: Sequence[str],
    ) -> Envelope:
        if self._loaded.get(precision) != (path, plan):
            planned = in_planned_precision(marked(storage.load(path), plan))
            self._makers[precision] = EnvelopeMaker(self._evaluator, with_precision(planned, precision).graph)
            self._loaded[precision] = (path, plan)
        return self._makers[precision].make(inputs, thorough, any_order)
