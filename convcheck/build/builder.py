"""A backend inside its worker."""

import dataclasses
import functools
import pickle
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from convcheck.build.backends import make_backend, precision_of
from convcheck.build.prepare import Prepared, build, prepare
from convcheck.build.spec import Spec
from convcheck.cache import Cache, key_of
from convcheck.errors import Unsupported
from convcheck.graph import storage
from convcheck.graph.model import Graph
from convcheck.graph.plan import Plan, marked
from convcheck.plugins import Backend, Build, Tuning
from convcheck.results import Offloading, Region
from convcheck.tensors import Tensors, TensorSpec, to_array
from convcheck.timing import profiling
from convcheck.timing.latency import TimingOptions, timings
from convcheck.workers import memory

_FACTS = "facts.pickle"


@dataclass(frozen=True)
class BuildRequest:
    """What to build."""

    path: Path
    """A graph, or the source's export for a backend that asks for one."""
    inputs: tuple[TensorSpec, ...]
    """Empty if the build takes any shape."""
    outputs: tuple[str, ...]
    folder: Path | None = None
    """Where to write the regenerated model, which is then loaded from there."""
    plan: Plan | None = None
    cached: tuple[Cache, str] | None = None
    """Where the build may be kept, and a digest of the graph."""


@dataclass(frozen=True)
class BuildInfo:
    """A build, without the part that cannot leave the worker."""

    notes: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    proves_nothing: str | None = None
    fault: str | None = None
    partition: Offloading | None = None


@dataclass(frozen=True)
class Survey:
    """What a backend says of a graph before building it."""

    lacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Builder:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._backend = spec, make_backend(spec)
        self._backend.require()
        self._builds: dict[BuildRequest, Build] = {}

    def build(self, order: BuildRequest) -> BuildInfo:
        return _facts(self._built(order))

    def run(self, order: BuildRequest, inputs: Tensors) -> tuple[Tensors, float]:
        """Also gives the seconds that it took."""
        runner = self._built(order).run
        start = time.perf_counter()
        outputs = runner(inputs)
        return {name: to_array(output) for name, output in outputs.items()}, time.perf_counter() - start

    def run_once(self, spec: Spec, order: BuildRequest, inputs: Tensors) -> tuple[Tensors, BuildInfo]:
        """A part, on any backend that this worker can import."""
        self._builds.clear()
        built = _build(spec, order)
        return {name: to_array(output) for name, output in built.run(inputs).items()}, _facts(built)

    def time(self, order: BuildRequest, inputs: Tensors, protocol: TimingOptions) -> list[float]:
        built = self._built(order)
        resident = None if protocol.end_to_end else built.resident
        return timings(functools.partial(built.run, inputs) if resident is None else resident(inputs), protocol)

    def profile(self, order: BuildRequest, inputs: Tensors, runs: int, with_counters: bool) -> profiling.Profile:
        if self._backend.source_form is not None:
            raise Unsupported("it is not built from the graph")
        prepared = _prepared(self._spec, order)
        return profiling.profile(
            prepared.backend.profiler(prepared.whole()), _graph(order), inputs, runs, with_counters
        )

    def tune(self, order: BuildRequest, inputs: Tensors, trials: int, folder: Path) -> Tuning:
        return self._backend.tune(_prepared(self._spec, order).whole(), inputs, trials, folder)

    def write_prepared(self, spec: Spec, order: BuildRequest, path: Path) -> None:
        storage.save(_prepared(spec, order).whole(), path)

    def survey(self, order: BuildRequest) -> Survey:
        if self._backend.source_form is not None:  # Such an importer says what it lacks only by failing.
            return Survey(notes=self._built(order).notes)
        prepared = _prepared(self._spec, order)
        beyond = (f"outside the range: {constant}" for constant in prepared.beyond_range)
        return Survey(prepared.lacks, (*prepared.backend.remarks(prepared.graph), *prepared.notes, *beyond))

    def _built(self, order: BuildRequest) -> Build:
        """Builds for other shapes are kept while they fit, since lengths of sentences come round again."""
        if order not in self._builds:
            while self._builds and memory.is_over_its_share():
                del self._builds[next(iter(self._builds))]
        self._builds[order] = self._builds.pop(order) if order in self._builds else _build(self._spec, order)
        return self._builds[order]


def _build(spec: Spec, order: BuildRequest) -> Build:
    backend = make_backend(spec)
    if backend.source_form is not None:
        return backend.build_from_source(order.path, [spec.name for spec in order.inputs], order.outputs)
    # The code of a backend in the user's own file is no part of a key.
    if (
        order.cached
        and not order.folder
        and not order.plan
        and ".py:" not in spec.name
        and (own := backend.cache_key())
    ):
        cache, digest = order.cached
        key = key_of(digest, backend, precision_of(spec), order.inputs, own, libraries=backend.library_names())
        return _through_cache(cache, key, backend, spec, order)
    return build(backend, _graph(order), _shapes(order), precision_of(spec), order.folder)


def _through_cache(cache: Cache, key: str, backend: Backend, spec: Spec, order: BuildRequest) -> Build:
    with tempfile.TemporaryDirectory() as name:
        if cache.fetch(key, folder := Path(name)):
            return dataclasses.replace(
                (backend.in_precision(precision_of(spec)) or backend).restore(folder),
                **vars(pickle.loads((folder / _FACTS).read_bytes())),
            )
        prepared = _prepared(spec, order)
        built = prepared.annotated(prepared.backend.keep(prepared.whole(), folder))
        (folder / _FACTS).write_bytes(pickle.dumps(_facts(built)))
        cache.store(key, filter(Path.is_file, folder.rglob("*")), folder)
        return built


def _prepared(spec: Spec, order: BuildRequest) -> Prepared:
    return prepare(make_backend(spec), _graph(order), _shapes(order), precision_of(spec))


def _graph(order: BuildRequest) -> Graph:
    return marked(storage.load(order.path), order.plan)


def _facts(built: Build) -> BuildInfo:
    return BuildInfo(**{field.name: getattr(built, field.name) for field in dataclasses.fields(BuildInfo)})


def _shapes(order: BuildRequest) -> dict[str, tuple[int, ...]]:
    return {spec.name: spec.fixed_shape or () for spec in order.inputs}
