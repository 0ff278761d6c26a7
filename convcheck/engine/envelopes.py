"""The worker that computes envelopes."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

from convcheck import registry
from convcheck.build.prepare import in_planned_precision
from convcheck.cache import key_of
from convcheck.errors import CheckStopped
from convcheck.graph import storage
from convcheck.graph.narrowing import Precision, with_precision
from convcheck.graph.plan import Plan, marked
from convcheck.judge.envelope import Envelope, EnvelopeMaker
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors, digest_of_tensors
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import SLOWEST_START


class _Host:
    """Inside the worker."""

    def __init__(self) -> None:
        self._evaluator = registry.role("envelope")
        self._makers: dict[Precision, tuple[object, EnvelopeMaker]] = {}

    def envelope(self, path: Path, precision: Precision, plan: Plan | None, *arguments: Any) -> Envelope:
        if precision not in self._makers or self._makers[precision][0] != (path, plan):
            graph = with_precision(in_planned_precision(marked(storage.load(path), plan)), precision).graph
            self._makers[precision] = ((path, plan), EnvelopeMaker(self._evaluator, graph))
        return self._makers[precision][1].make(*arguments)


class Envelopes:
    """Only for the thread that entered the pool."""

    def __init__(self, pool: WorkerPool, translations: Translations) -> None:
        self._pool, self._translations = pool, translations
        self._limit = max(pool.timeout, SLOWEST_START)
        self._started: Future[None] | None = None
        self._death: str | None = None

    def start(self) -> Future[None]:
        if self._started is None:
            self._worker = self._pool.spawn("envelope")
            self._started = self._pool.submit(lambda: self._worker.hold(_Host, limit=self._limit))
        return self._started

    def make(
        self, precision: Precision, plan: Plan | None, inputs: Tensors, thorough: bool, any_order: Sequence[str]
    ) -> Envelope | str:
        """The envelope, or why there is none."""
        made = self._translations.graph_for(inputs)
        if isinstance(made, CheckStopped):
            return str(made)
        cache, file, arguments = (
            self._translations.cache,
            self._pool.scratch / "envelope.pickle",
            (precision, plan, inputs, thorough, any_order),
        )
        key = cache.root and key_of(made.digest, precision, plan, digest_of_tensors(inputs), thorough, tuple(any_order))
        if key and cache.fetch(key, file.parent):
            return cast(Envelope, pickle.loads(file.read_bytes()))
        envelope = self.make_from(self._death or made.path, *arguments)
        if key and not isinstance(envelope, str):
            file.write_bytes(pickle.dumps(envelope))
            cache.store(key, [file])
        return envelope

    def make_from(self, graph: Path | str, precision: Precision, plan: Plan | None, *arguments: Any) -> Envelope | str:
        """`graph` may be the reason that there is none."""
        if isinstance(graph, str):
            return graph
        try:
            self.start().result()
            made: Envelope = self._worker.call(
                "envelope", graph, precision, plan, *arguments, doing="computing the envelope", limit=self._limit
            )
        except CheckStopped as error:
            self._death = None if self._worker.alive else str(error)
            return str(error)
        return made
