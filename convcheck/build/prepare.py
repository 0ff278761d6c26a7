"""The passes between the translation and a backend's build."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from convcheck.build.fallback import build_relay, is_moved
from convcheck.errors import Unsupported, listing
from convcheck.evaluators import evaluate_constants
from convcheck.graph.decisions import exposing
from convcheck.graph.lower import lower, rewrite
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.model import Graph, all_nodes, is_used, name_of, output_specs
from convcheck.graph.narrowing import HALVES, Precision, emulate_tf32, with_precision
from convcheck.graph.origin import count_operators, describe_reasons
from convcheck.graph.pin import pin
from convcheck.graph.plan import is_marked
from convcheck.graph.precision import compute_in_float32
from convcheck.plugins import Backend, Build

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Prepared:
    backend: Backend
    """Set up for the precision."""
    graph: Graph
    precision: Precision
    notes: tuple[str, ...]
    lacks: tuple[str, ...]
    beyond_range: tuple[str, ...]

    def whole(self) -> Graph:
        if self.lacks:
            raise Unsupported("; ".join(self.lacks))
        return self.graph

    def annotated(self, built: Build) -> Build:
        """With what the passes have to say."""
        beyond = f"constants outside the range of {self.precision}: {listing(self.beyond_range, 3)}"
        fault = beyond if self.beyond_range else built.fault
        return dataclasses.replace(built, notes=(*built.notes, *self.notes), fault=fault)


def build(
    backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32", folder: Path | None = None
) -> Build:
    prepared = prepare(backend, graph, shapes, precision)
    backend, graph, outputs = prepared.backend, prepared.whole(), [spec.name for spec in output_specs(graph)]
    if not any(map(is_moved, graph.graph)):
        built = backend.build(graph) if folder is None else backend.write(graph, folder)
    elif folder is None:
        built = build_relay(graph, backend.build)
    else:
        raise Unsupported("the plan runs nodes on another engine, which cannot be written as one model")
    if len(graph.graph.outputs) > len(outputs):
        run = built.run
        built = dataclasses.replace(built, run=lambda inputs: {n: y for n, y in run(inputs).items() if n in outputs})
    return prepared.annotated(built)


def prepare(backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32") -> Prepared:
    native = None if precision == "fp32" else backend.in_precision(precision)
    backend = native or backend

    def pinned(graph: Graph) -> Graph:
        return pin(graph, shapes, evaluate_constants) if backend.needs_fixed_shapes else graph

    def lacking(graph: Graph) -> dict[str, str]:
        moved = {node.name for node in graph.graph if is_moved(node)}
        return {name: why for name, why in backend.lacks(graph).items() if name not in moved}

    graph, notes = _within_opset(pinned(graph), backend.newest_opset)
    graph = _as_planned(graph, pinned)
    lowered = lower(graph, lacking, evaluate_constants, pinned)
    notes += [f"lowered to simpler operators, which it has: {count_operators(lowered.nodes)}"] * bool(lowered.nodes)
    lacks = tuple(describe_reasons(lowered.graph, lowered.lacking))
    narrowed = with_precision(lowered.graph, precision)
    graph = narrowed.graph
    if native is not None:
        graph = lowered.graph
    elif precision == "tf32":
        graph = emulate_tf32(graph)
        notes.append("tf32 is emulated: the operands of products are rounded to its 10 bits")
    graph = graph if precision == "fp32" else pinned(graph)
    if precision in HALVES and native is None and not lacks and (refused := lacking(graph)):
        graph, widened = compute_in_float32(graph, lambda node: node.name in refused)
        note = f"it lacks these in {precision}, so they compute in float32 and round: {count_operators(widened)}"
        notes += [note] * bool(widened)
    return Prepared(
        backend, graph, precision, (*(() if native else narrowed.notes), *notes), lacks, narrowed.beyond_range
    )


def _as_planned(graph: Graph, pinned: Callable[[Graph], Graph]) -> Graph:
    """No runtime fuses across a value that is an output. The other marks are read where they apply."""
    if unfused := {name_of(v) for n in graph.graph if is_marked(n, "unfuse") for v in n.outputs if is_used(v)}:
        graph = exposing(graph, unfused)
    graph = in_planned_precision(graph)
    if ids := {name_of(node) for node in graph.graph if is_marked(node, "rewrite")}:
        graph = pinned(rewrite(graph, ids, evaluate_constants)[0])
    return graph


def in_planned_precision(graph: Graph) -> Graph:
    """For nodes that the model itself has in half precision."""
    is_planned = any(is_marked(node, "float32") for node in graph.graph)
    return compute_in_float32(graph, lambda node: is_marked(node, "float32"))[0] if is_planned else graph


def _within_opset(graph: Graph, newest: int | None) -> tuple[Graph, list[str]]:
    """A graph that cannot be converted is left for the backend to refuse."""
    own = graph.opset_imports.get("", 1)
    if newest is None or own <= newest:
        return graph, []

    def too_new(graph: Graph) -> dict[str, str]:
        return {name_of(n): "" for n in all_nodes(graph) if not n.domain and not onnx.defs.has(n.op_type, newest, "")}

    older = with_opset(lower(graph, too_new, evaluate_constants).graph, newest)
    return (
        (graph, []) if older is None else (older, [f"converted from opset {own} to {newest}, the newest that it reads"])
    )
