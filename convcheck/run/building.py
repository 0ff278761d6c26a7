"""A backend inside its worker."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convcheck.errors import Unsupported, listing
from convcheck.graph import storage
from convcheck.graph.lower import lower
from convcheck.graph.model import Graph
from convcheck.graph.narrowing import Narrowed, Precision, emulate_tf32, with_precision
from convcheck.graph.origin import count_operators, describe_reasons
from convcheck.graph.pin import pin
from convcheck.plugins import Backend, Build
from convcheck.results import Region
from convcheck.run import memory
from convcheck.run.backends import make_backend, precision_of
from convcheck.run.evaluators import evaluate_constants
from convcheck.run.spec import Spec
from convcheck.tensors import Tensors, TensorSpec, to_array

Shapes = Mapping[str, tuple[int, ...]]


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
    fault: str | None = None


@dataclass(frozen=True)
class Survey:
    """What a backend says of a graph before building it."""

    lacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def prepare(backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32") -> tuple[Backend, Narrowed]:
    """The graph as the backend needs it, with what was done to it, and the backend set up for the precision."""

    def pinned(graph: Graph) -> Graph:
        return pin(graph, shapes, evaluate_constants) if backend.needs_fixed_shapes else graph

    graph, lowered = lower(pinned(graph), backend.lacks)
    notes = [f"lowered to simpler operators, which it has: {count_operators(lowered)}"] * bool(lowered)
    narrowed = with_precision(pinned(graph) if lowered else graph, precision)
    graph = narrowed.graph
    if precision == "tf32" and (native := backend.with_tf32()) is not None:
        backend = native
    elif precision == "tf32":
        graph = emulate_tf32(graph)
        notes.append("tf32 is emulated: the operands of products are rounded to its 10 bits")
    graph = graph if precision == "fp32" else pinned(graph)
    return backend, Narrowed(graph, (*narrowed.notes, *notes), narrowed.beyond_range)


def build(backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32") -> Build:
    backend, prepared = prepare(backend, graph, shapes, precision)
    if lacking := backend.lacks(prepared.graph):
        raise Unsupported("; ".join(describe_reasons(prepared.graph, lacking)))
    built = backend.build(prepared.graph)
    beyond = f"constants outside the range of {precision}: {listing(prepared.beyond_range, 3)}"
    fault = beyond if prepared.beyond_range else built.fault
    return dataclasses.replace(built, notes=(*built.notes, *prepared.notes), fault=fault)


class Builder:
    def __init__(self, spec: Spec) -> None:
        self._backend, self._precision = make_backend(spec), precision_of(spec)
        self._backend.require()
        self._builds: dict[Order, Build] = {}

    def build(self, order: Order) -> Facts:
        built = self._built(order)
        return Facts(built.notes, built.regions, built.proves_nothing, built.fault)

    def run(self, order: Order, inputs: Tensors) -> tuple[Tensors, float]:
        """Also gives the seconds that it took."""
        runner = self._built(order).run
        start = time.perf_counter()
        outputs = runner(inputs)
        return {name: to_array(output) for name, output in outputs.items()}, time.perf_counter() - start

    def survey(self, order: Order) -> Survey:
        if self._backend.source_form is not None:  # Such an importer says what it lacks only by failing.
            return Survey(notes=self._built(order).notes)
        backend, prepared = prepare(self._backend, storage.load(order.path), _shapes(order), self._precision)
        lacks = describe_reasons(prepared.graph, backend.lacks(prepared.graph))
        beyond = (f"outside the range: {constant}" for constant in prepared.beyond_range)
        return Survey(tuple(lacks), (*backend.remarks(prepared.graph), *prepared.notes, *beyond))

    def _built(self, order: Order) -> Build:
        """Builds for other shapes are kept while they fit, since lengths of sentences come round again."""
        if order not in self._builds:
            while self._builds and memory.is_over_its_share():
                del self._builds[next(iter(self._builds))]
        self._builds[order] = self._builds.pop(order) if order in self._builds else self._build(order)
        return self._builds[order]

    def _build(self, order: Order) -> Build:
        if self._backend.source_form is not None:
            return self._backend.build_from_source(order.path, [spec.name for spec in order.inputs], order.outputs)
        return build(self._backend, storage.load(order.path), _shapes(order), self._precision)


def _shapes(order: Order) -> dict[str, tuple[int, ...]]:
    return {spec.name: spec.fixed_shape or () for spec in order.inputs}
