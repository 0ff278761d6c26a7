"""A backend inside its worker."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convcheck.errors import Unsupported
from convcheck.graph import storage
from convcheck.graph.lower import lower
from convcheck.graph.model import Graph
from convcheck.graph.origin import count_operators, describe_reasons
from convcheck.graph.pin import pin
from convcheck.plugins import Backend, Build
from convcheck.results import Region
from convcheck.run.backends import make_backend
from convcheck.run.evaluators import evaluate_constants
from convcheck.run.spec import Spec
from convcheck.tensors import Tensors, TensorSpec, to_array

_BUILDS_KEPT = 4


@dataclass(frozen=True)
class Order:
    """What to build."""

    path: Path
    """A graph, or the source's export for a backend that asks for one."""
    inputs: tuple[TensorSpec, ...]
    """Empty if the build takes any shape."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Facts:
    """A build, without the part that cannot leave the worker."""

    notes: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    proves_nothing: str | None = None


@dataclass(frozen=True)
class Survey:
    """What a backend says of a graph before building it."""

    lacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def prepare(backend: Backend, graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Graph, tuple[str, ...]]:
    """The graph as the backend needs it, and notes on what was done to it."""
    if backend.needs_fixed_shapes:
        graph = pin(graph, shapes, evaluate_constants)
    graph, lowered = lower(graph, backend.lacks)
    if not lowered:
        return graph, ()
    if backend.needs_fixed_shapes:
        graph = pin(graph, shapes, evaluate_constants)
    return graph, (f"lowered to simpler operators, which it has: {count_operators(lowered)}",)


def build(backend: Backend, graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Build:
    graph, notes = prepare(backend, graph, shapes)
    if lacking := backend.lacks(graph):
        raise Unsupported("; ".join(describe_reasons(graph, lacking)))
    built = backend.build(graph)
    return dataclasses.replace(built, notes=(*built.notes, *notes))


class Builder:
    def __init__(self, spec: Spec) -> None:
        self._backend = make_backend(spec)
        self._backend.require()
        self._built = functools.lru_cache(_BUILDS_KEPT)(self._build)

    def build(self, order: Order) -> Facts:
        built = self._built(order)
        return Facts(built.notes, built.regions, built.proves_nothing)

    def run(self, order: Order, inputs: Tensors) -> tuple[Tensors, float]:
        """Also gives the seconds that it took."""
        runner = self._built(order).run
        start = time.perf_counter()
        outputs = runner(inputs)
        return {name: to_array(output) for name, output in outputs.items()}, time.perf_counter() - start

    def survey(self, order: Order) -> Survey:
        if self._backend.source_form is not None:  # Such an importer says what it lacks only by failing.
            return Survey(notes=self._built(order).notes)
        graph, notes = prepare(self._backend, storage.load(order.path), _shapes(order))
        lacks = describe_reasons(graph, self._backend.lacks(graph))
        return Survey(tuple(lacks), (*self._backend.remarks(graph), *notes))

    def _build(self, order: Order) -> Build:
        if self._backend.source_form is not None:
            return self._backend.build_from_source(order.path, [spec.name for spec in order.inputs], order.outputs)
        return build(self._backend, storage.load(order.path), _shapes(order))


def _shapes(order: Order) -> dict[str, tuple[int, ...]]:
    return {spec.name: spec.fixed_shape or () for spec in order.inputs}
