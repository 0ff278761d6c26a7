"""A dataset's shards on the cluster. The nodes only run the samples: this machine judges them, in their order, so the
figures are those of a run without a cluster.
"""

import atexit
import collections
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convcheck.build.backends import make_backend
from convcheck.build.spec import Spec
from convcheck.cache import Cache
from convcheck.cluster.joining import MOST_RETRIES
from convcheck.cluster.transfer import ShippedFiles, place_of
from convcheck.data.sample import Sample
from convcheck.engine.candidates import BackendCandidate, History
from convcheck.engine.loop import Answer
from convcheck.errors import CheckStopped, Crashed, brief
from convcheck.graph.plan import Plan
from convcheck.sources.client import SourceClient
from convcheck.sources.identify import Model
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors
from convcheck.user_code import split_reference
from convcheck.workers.pool import WorkerPool

_SAMPLES_IN_A_SHARD = 8
_SHARDS_FOR_A_NODE = 2
"""One runs while the other is on its way."""


@dataclass(frozen=True)
class _Brief:
    model: Model
    checks: list[tuple[Spec, Plan | None]]
    parcel: ShippedFiles
    folder: Path
    """The user's current one."""
    timeout: float
    uses_cache: bool


@dataclass(frozen=True)
class _Sent:
    shard: list[Sample]
    station: Any
    promise: Any


class Shards:
    def __init__(
        self, ray: Any, model: Model, candidates: Sequence[BackendCandidate], timeout: float, cache: Cache
    ) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        texts = [*([] if model.is_live else [str(model.given)]), *(candidate.spec.name for candidate in candidates)]
        paths = [reference[0] for reference in map(split_reference, texts) if reference]
        paths += [path for path in (model.given, model.options.weights) if isinstance(path, Path)]
        paths += [Path(str(c.spec.options["tuning"])) for c in candidates if "tuning" in c.spec.options]
        checks = [(candidate.spec, candidate.plan) for candidate in candidates]
        self._ray, self._names = ray, [candidate.name for candidate in candidates]
        self._brief = ray.put(
            _Brief(model, checks, ShippedFiles.of(ray, paths), Path.cwd(), timeout, cache.root is not None)
        )
        self._station = ray.remote(num_cpus=0)(Station)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        places = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes] or ["DEFAULT"]
        self._stations = collections.deque(map(self._open, places))
        self.nodes = len(places)

    def answers(self, samples: Iterable[Sample], skipped: int) -> Iterator[tuple[Sample, Answer | None]]:
        """The first `skipped` samples, which an earlier run has seen, get none."""
        rest, pending = iter(samples), collections.deque[_Sent]()
        yield from ((sample, None) for sample in itertools.islice(rest, skipped))
        while True:
            if shard := list(itertools.islice(rest, _SAMPLES_IN_A_SHARD)):
                pending.append(self._send(shard))
            if not pending:
                return
            if not shard or len(pending) >= _SHARDS_FOR_A_NODE * self.nodes:
                sent = pending.popleft()
                yield from zip(sent.shard, self._received(sent), strict=True)

    def close(self) -> None:
        for station in self._stations:
            station.__ray_terminate__.remote()

    def _open(self, place: Any) -> Any:
        return self._station.options(scheduling_strategy=place).remote(self._brief)

    def _send(self, shard: list[Sample]) -> _Sent:
        if not self._stations:
            self._stations.append(self._open("DEFAULT"))
        self._stations.rotate()
        station = self._stations[0]
        return _Sent(shard, station, station.run.remote([(s.inputs, s.expected is None) for s in shard]))

    def _received(self, sent: _Sent, retries: int = MOST_RETRIES) -> list[Answer]:
        """Ray's own retries would be used up on a lost node before it had noticed the loss."""
        try:
            return list(self._ray.get(sent.promise))
        except self._ray.exceptions.RayError as error:
            if retries and not isinstance(error, self._ray.exceptions.RayTaskError):
                self._stations = collections.deque(s for s in self._stations if s is not sent.station)
                return self._received(self._send(sent.shard), retries - 1)
            lost = Crashed(f"the cluster could not run it: {brief(getattr(error, 'cause', None) or error)}")
            return [Answer(None, dict.fromkeys(self._names, lost), {})] * len(sent.shard)


class Station:
    """On a node: the source and each backend, in workers of their own as anywhere else."""

    def __init__(self, brief: _Brief) -> None:
        import ray

        self._pool = WorkerPool(brief.timeout).__enter__()
        atexit.register(self._pool.__exit__)
        brief.parcel.unpack(ray, root := self._pool.scratch / "files")
        (folder := place_of(brief.folder, root)).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)

        def moved(given: Any) -> Any:
            if isinstance(given, str) and (reference := split_reference(given)):
                return f"{moved(reference[0])}:{reference[1]}"
            return place_of(brief.folder / given, root) if isinstance(given, Path) else given

        self._candidates = []
        for spec, plan in brief.checks:
            tuning = {"tuning": str(moved(Path(str(spec.options["tuning"]))))} if "tuning" in spec.options else {}
            own = Spec(spec.text, moved(spec.name), spec.options | tuning)
            self._candidates.append(candidate := BackendCandidate(own, make_backend(own)))
            candidate.plan = plan
            candidate.start(self._pool)
        options = dataclasses.replace(brief.model.options, weights=moved(brief.model.options.weights))
        self._source = SourceClient(Model(moved(brief.model.given), brief.model.label, options), self._pool)
        self._source.load()
        self._translations = Translations(self._source, self._pool.scratch, Cache.of(brief.uses_cache))
        self._outputs: Tensors = {}

    def run(self, shard: list[tuple[Tensors, bool]]) -> list[Answer]:
        return [self._answer(inputs, needs_reference) for inputs, needs_reference in shard]

    def _answer(self, inputs: Tensors, needs_reference: bool) -> Answer:
        try:
            reference = self._source.run(inputs) if needs_reference or not self._outputs else None
        except CheckStopped:  # The user's machine runs it again, and reports that.
            reference = None
            self._source.revive()
        self._outputs = reference or self._outputs
        results: dict[str, Tensors | CheckStopped] = {}
        for candidate in self._candidates:
            candidate.history = History()
            try:
                results[candidate.name] = (
                    candidate.stopped or candidate.task(inputs, self._outputs, self._translations)()
                )
            except CheckStopped as error:
                candidate.stop(error)
                results[candidate.name] = error
        return Answer(reference if needs_reference else None, results, {c.name: c.history for c in self._candidates})
