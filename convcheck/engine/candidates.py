"""What is compared with the reference: a backend in its worker, or a port that the user made."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from convcheck.build.backends import precision_of
from convcheck.build.builder import Builder, BuildInfo, BuildRequest, Survey
from convcheck.build.offload import Offload
from convcheck.build.spec import Spec
from convcheck.data.sample import Sample
from convcheck.errors import CheckStopped, Failed
from convcheck.graph.narrowing import HALVES, Precision
from convcheck.graph.origin import Origin
from convcheck.graph.plan import Plan
from convcheck.plugins import Backend
from convcheck.results import Check
from convcheck.sources.client import SourceClient
from convcheck.sources.identify import Model
from convcheck.sources.pairing import Pairing
from convcheck.sources.tensor_store import TensorStore
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors, is_float, specs_of
from convcheck.timing.stopwatch import Stopwatch
from convcheck.workers.pool import WorkerPool

_TIMINGS_KEPT = 1000
_SHAPES_LISTED = 100


@dataclasses.dataclass
class History:
    """What a candidate has told of itself so far."""

    facts: BuildInfo = dataclasses.field(default_factory=BuildInfo)
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)
    timings: list[float] = dataclasses.field(default_factory=list)
    shapes: dict[str, None] = dataclasses.field(default_factory=dict)
    place: int = 0
    """How many samples it has gone past."""

    def time(self, seconds: float) -> None:
        self.stopwatch.add("run", seconds)
        if len(self.timings) < _TIMINGS_KEPT:
            self.timings.append(seconds)

    def absorb(self, other: "History") -> None:
        self.learn(other.facts)
        self.shapes |= other.shapes if len(self.shapes) < _SHAPES_LISTED else {}
        self.stopwatch.add("build", other.stopwatch.seconds.get("build", 0.0))
        for seconds in other.timings:
            self.time(seconds)

    def learn(self, new: BuildInfo) -> None:
        old = self.facts
        notes = tuple(dict.fromkeys([*old.notes, *new.notes]))
        self.facts = BuildInfo(
            notes,
            old.regions or new.regions,
            old.proves_nothing or new.proves_nothing,
            old.fault or new.fault,
            old.partition or new.partition,
        )


class Candidate(ABC):
    """`start` and `task` are for the thread that entered the pool. What `task` returns may run on any."""

    simulated = False
    runs_here = False
    """Whether it must run on the caller's own thread."""

    def __init__(self, name: str, precision: Precision) -> None:
        self.name = name
        # The reference is no more exact than the model's own types, so float64 is judged by those.
        self.precision: Precision = "fp32" if precision == "fp64" else precision
        self.stopped: CheckStopped | None = None
        self.stopped_on: Sample | None = None
        self.plan: Plan | None = None
        self.history = History()
        self.libraries: tuple[str, ...] = ()

    def identity(self) -> str:
        """What must be the same for a run to be resumed."""
        return f"{self.name} in {self.precision} {self.plan or ''}"

    @abstractmethod
    def start(self, pool: WorkerPool) -> None:
        """Begin to import and load, without waiting for that."""

    @abstractmethod
    def wait_for_start(self) -> None:
        """Raises `CheckStopped`."""

    @abstractmethod
    def task(self, inputs: Tensors, reference: Tensors, translations: Translations) -> Callable[[], Tensors]:
        """What computes the outputs for one sample. Both may raise `CheckStopped`."""

    @abstractmethod
    def close(self) -> None: ...

    def stop(self, error: CheckStopped, sample: Sample | None = None) -> None:
        self.stopped, self.stopped_on = error, sample
        if isinstance(error, Failed):
            self.history.learn(BuildInfo(regions=error.regions))
        self.close()

    def blank_check(self) -> Check:
        """All that the report says of it apart from the judgement."""
        history = self.history
        timings = sorted(history.timings[1:] or history.timings)  # The first run warms up.
        return Check(
            self.name,
            "inconclusive",
            simulated=self.simulated,
            regions=history.facts.regions,
            partition=history.facts.partition,
            latency_ms={"median": 1000 * timings[len(timings) // 2]} if timings else {},
            notes=(*history.facts.notes, *(f"plan: {step}" for step in (self.plan.summary() if self.plan else ()))),
            shapes=tuple(history.shapes),
            durations_s=history.stopwatch.seconds,
        )


class BackendCandidate(Candidate):
    def __init__(self, spec: Spec, backend: Backend) -> None:
        super().__init__(spec.text, precision_of(spec))
        self.spec, self.backend = spec, backend
        self.simulated = isinstance(backend, Offload) and backend.simulate
        self.libraries = backend.library_names()
        self.folder: Path | None = None
        """Where it writes the model, for `convert`."""
        self._order: BuildRequest | None = None
        self._started: Future[None] | None = None

    def start(self, pool: WorkerPool) -> None:
        if self._started is None:
            self._timeout = pool.timeout
            self._worker = pool.spawn(self.name)
            self._started = pool.submit(lambda: self._worker.hold(Builder, self.spec, limit=pool.timeout))

    def wait_for_start(self) -> None:
        assert self._started is not None
        self._started.result()

    def task(self, inputs: Tensors, reference: Tensors, translations: Translations) -> Callable[[], Tensors]:
        order = self._order_for(inputs, tuple(reference), translations)

        def run() -> Tensors:
            self.wait_for_start()
            if order != self._order:
                with self.history.stopwatch.timing("build"):
                    self.history.learn(self._worker.call("build", order, doing="building", limit=self._timeout))
                self._order = order
                if order.inputs and len(self.history.shapes) < _SHAPES_LISTED:
                    self.history.shapes[" ".join(map(str, order.inputs))] = None
            outputs, seconds = self._worker.call("run", order, inputs, doing="running", limit=self._timeout)
            self.history.time(seconds)
            return dict(outputs)

        return run

    def ask(self, pool: WorkerPool, method: str, *arguments: object, limit: float) -> Any:
        """Call its `Builder`, in a new worker if the last has ended."""
        if self._started is not None and not self._worker.alive:
            self._started = None
        self.start(pool)
        self.wait_for_start()
        return self._worker.call(method, *arguments, doing="building or running a part", limit=limit)

    def on_its_build(self, pool: WorkerPool, method: str, *arguments: object) -> Any:
        return self.ask(pool, method, self._order, *arguments, limit=pool.timeout)

    def survey(self, inputs: Tensors, translations: Translations) -> Survey:
        self.wait_for_start()
        order = self._order_for(inputs, (), translations)
        survey: Survey = self._worker.call("survey", order, doing="reading the graph", limit=self._timeout)
        return survey

    def close(self) -> None:
        if self._started is not None:
            self._worker.kill()

    def _order_for(self, inputs: Tensors, outputs: tuple[str, ...], translations: Translations) -> BuildRequest:
        form = self.backend.source_form
        made = translations.graph_for(inputs) if form is None else translations.export_for(form, inputs)
        if isinstance(made, CheckStopped):
            self.wait_for_start()  # That it is unavailable comes first.
            raise made
        cached = (translations.cache, made.digest) if translations.cache.root and not isinstance(made, Path) else None
        shapes = specs_of(inputs) if form or self.backend.needs_fixed_shapes else ()
        return BuildRequest(
            made if isinstance(made, Path) else made.path,
            shapes,
            outputs if form else (),
            self.folder,
            self.plan,
            cached,
        )


class PortCandidate(Candidate):
    def __init__(self, name: str, model: Model, precision: Precision, renamed: dict[str, str]) -> None:
        super().__init__(name, precision)
        self.runs_here = model.is_live
        self._model, self._renamed = model, renamed
        self._source: SourceClient | None = None
        self._pairing: Pairing | None = None

    def identity(self) -> str:
        file = self._model.given
        stamp = (file.stat().st_size, file.stat().st_mtime_ns) if isinstance(file, Path) else ""
        return f"{super().identity()} {stamp}"

    def start(self, pool: WorkerPool) -> None:
        if self._source is None:
            self._source = SourceClient(self._model, pool)
            self._loading = None if self.runs_here else pool.submit(self._source.load)

    def wait_for_start(self) -> None:
        if self._loading is not None:
            self._loading.result()

    def task(self, inputs: Tensors, reference: Tensors, translations: Translations) -> Callable[[], Tensors]:
        def run() -> Tensors:
            self.wait_for_start()
            assert self._source is not None
            if self._pairing is None:
                self._pairing = Pairing(self.name, self._source.description, self._renamed)
                self.libraries = self._source.description.libraries
                self.history.learn(BuildInfo(self._source.description.notes))
            start = time.perf_counter()
            outputs = self._pairing.run(self._source.run, inputs, reference)
            self.history.time(time.perf_counter() - start)
            self.history.learn(BuildInfo(self._pairing.notes))
            # A port that is said to compute in half precision may return its own type.
            half = HALVES[self.precision].numpy() if self.precision in HALVES else None
            own = [name for name, y in outputs.items() if half is not None and y.dtype == half]
            return outputs | {
                name: outputs[name].astype(reference[name].dtype) for name in own if is_float(reference[name].dtype)
            }

        return run

    def trace(self, inputs: Tensors, reference: Tensors, path: Path) -> tuple[Tensors, TensorStore, dict[str, Origin]]:
        """Its outputs under the reference's names, and the tensors inside it with their origins."""
        assert self._source is not None and self._pairing is not None
        self._source.revive()
        return self._pairing.run(self._source.run, inputs, reference), *self._source.trace(
            self._pairing.feed(inputs), path
        )

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
