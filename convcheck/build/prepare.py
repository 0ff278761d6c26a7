"""The passes between the translation and a backend's build."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from convcheck.build.fallback import build_with_fallback, is_moved
from convcheck.errors import Unsupported, listing
from convcheck.evaluators import evaluate_constants
from convcheck.graph.decisions import exposing
from convcheck.graph.lower import FOR_ACCELERATORS, lower, rewrite
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.lowering.whole_numbers import without_unsigned_bytes
from convcheck.graph.model import Graph, all_nodes, is_used, name_of, output_specs
from convcheck.graph.narrowing import HALVES, TF32_EMULATION, Precision, emulate_tf32, with_precision
from convcheck.graph.origin import count_operators, describe_reasons, parent_of, with_parents
from convcheck.graph.pin import pin
from convcheck.graph.plan import is_marked
from convcheck.graph.precision import compute_in_float32
from convcheck.graph.quantized.signs import with_signed_types
from convcheck.graph.symbolic.limits import SizeLimits, limits_of, set_limits
from convcheck.plugins import Backend, Build, Runner

if TYPE_CHECKING:
    from convcheck.graph.symbolic.analysis import Analysis

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Prepared:
    """A graph that has been through the passes which its backend needs."""

    backend: Backend
    """The backend, switched to the precision if it has such a switch."""
    graph: Graph
    outputs: tuple[str, ...]
    """The model's outputs. A plan that breaks a fusion gives `graph` further ones."""
    precision: Precision
    notes: tuple[str, ...]
    lacks: tuple[str, ...]
    """Descriptions of the nodes that the backend cannot build, even after lowering."""
    beyond_range: tuple[str, ...]
    """Descriptions of the constants that the precision cannot hold."""
    was_lowered: bool
    """Whether operators were rewritten, or converted to an older opset."""
    limits: SizeLimits | None = None
    """The sizes that it takes, if its shapes are symbolic."""

    @property
    def parents(self) -> dict[str, str]:
        """For each node that a pass added or took out of a body, the id of the top-level node that it stands for."""
        return {name_of(node): parent_of(node) for node in all_nodes(self.graph) if parent_of(node) != node.name}

    def whole(self) -> Graph:
        """Get the graph. Raise `Unsupported` if the backend lacks any of it."""
        if self.lacks:
            raise Unsupported("; ".join(self.lacks))
        return self.graph

    def build(self, folder: Path | None = None) -> Build:
        """Build the graph. With `folder`, write the model there and run what was written."""
        graph = self.whole()
        if any(map(is_moved, graph.graph)):
            if folder is not None:
                raise Unsupported("the plan runs nodes on another engine, which cannot be written as one model")
            built = build_with_fallback(graph, self.backend.build)
        elif folder is None:
            built = self.backend.build(graph)
        else:
            built = self.backend.write(graph, folder)
        if len(graph.graph.outputs) > len(self.outputs):
            built = dataclasses.replace(built, run=_only_outputs(built.run, self.outputs))
        return self._with_findings(built)

    def keep(self, folder: Path) -> Build:
        """Build the graph, and write the files from which the backend's `restore` makes the build again."""
        return self._with_findings(self.backend.keep(self.whole(), folder))

    def _with_findings(self, built: Build) -> Build:
        """Add the passes' notes to a build, and their fault if they found one."""
        fault = built.fault
        if self.beyond_range:
            fault = f"constants outside the range of {self.precision}: {listing(self.beyond_range, 3)}"
        return dataclasses.replace(built, notes=(*built.notes, *self.notes), fault=fault)


def build(
    backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32", folder: Path | None = None
) -> Build:
    """Prepare a graph and build it, in this process."""
    return prepare(backend, graph, shapes, precision).build(folder)


def prepare(
    backend: Backend, graph: Graph, shapes: Shapes, precision: Precision = "fp32", limits: SizeLimits | None = None
) -> Prepared:
    """Pin the shapes, convert the opset, apply the plan, lower what the backend lacks, and set the precision.

    With `limits`, the shapes become formulas of its axes instead of being pinned.
    """
    native = None if precision == "fp32" else backend.in_precision(precision)
    backend = native or backend
    outputs = tuple(spec.name for spec in output_specs(graph))
    notes = []
    analysis = None if limits is None else _analysis(limits)

    def pinned(graph: Graph) -> Graph:
        if analysis is not None:
            return analysis(graph)
        return pin(graph, shapes, evaluate_constants) if backend.needs_fixed_shapes else graph

    def lacking(graph: Graph) -> dict[str, str]:
        if analysis is not None and analysis.unknown:
            return analysis.unknown
        moved = {node.name for node in graph.graph if is_moved(node)}
        return {name: why for name, why in backend.lacks(graph).items() if name not in moved}

    graph = pinned(with_parents(graph))
    older = _in_older_opset(graph, backend.newest_opset)
    if older is not None:
        opset = graph.opset_imports[""]
        notes.append(f"converted from opset {opset} to {backend.newest_opset}, the newest that the backend reads")
        graph = older if analysis is None else analysis(older)

    graph = _apply_plan(graph, pinned)
    lowered = lower(graph, lacking, evaluate_constants, pinned)
    if lowered.nodes:
        notes.append(f"lowered to simpler operators that the backend has: {count_operators(lowered.nodes)}")
        notes += _lowering_notes(graph, backend.prefers_lowered(graph), set(map(name_of, lowered.nodes)))
    lacks = tuple(describe_reasons(lowered.graph, lowered.lacking))

    # Even a backend with a precision switch of its own must be able to hold the constants.
    narrowed = with_precision(lowered.graph, precision)
    if native is not None:
        graph = pinned(lowered.graph)
    else:
        graph = narrowed.graph
        notes = [*narrowed.notes, *notes]
        if precision == "tf32":
            graph = emulate_tf32(graph)
            notes.append(TF32_EMULATION)
        if precision != "fp32":
            graph = pinned(graph)
        if precision in HALVES and not lacks:
            graph, widening_notes = _widen(graph, lacking(graph), precision)
            notes += widening_notes

    avoided: list[str] = []
    if not lacks:
        graph, avoided = _lower_to_avoid_fallback(graph, backend, pinned)
        notes += avoided

    if analysis is not None and not lacks:
        graph = analysis.completed(graph)
        limits = limits_of(graph)
        assert limits is not None
        if backend.needs_size_bounds:
            limits = limits.bounded()
            set_limits(graph, limits)
        notes.append(f"one build takes {limits.describe()}")

    return Prepared(
        backend=backend,
        graph=graph,
        outputs=outputs,
        precision=precision,
        notes=tuple(notes),
        lacks=lacks,
        beyond_range=narrowed.beyond_range,
        was_lowered=older is not None or bool(lowered.nodes or avoided),
        limits=limits,
    )


def _analysis(limits: SizeLimits) -> "Analysis":
    from convcheck.graph.symbolic.analysis import Analysis  # Most builds do without the import of SymPy.

    return Analysis(limits, evaluate_constants)


def in_planned_precision(graph: Graph) -> Graph:
    """Apply a plan's `float32` marks to the nodes that the model itself has in half precision."""
    if not any(is_marked(node, "float32") for node in graph.graph):
        return graph
    return compute_in_float32(graph, lambda node: is_marked(node, "float32"))[0]


def _apply_plan(graph: Graph, pinned: Callable[[Graph], Graph]) -> Graph:
    """Apply the marks `unfuse`, `float32` and `rewrite`. The others are read when the graph is built."""
    unfused = [value for node in graph.graph if is_marked(node, "unfuse") for value in node.outputs if is_used(value)]
    if unfused:  # No runtime fuses across a value that is an output.
        graph = exposing(graph, set(map(name_of, unfused)))
    graph = in_planned_precision(graph)
    if ids := {name_of(node) for node in graph.graph if is_marked(node, "rewrite")}:
        graph = pinned(rewrite(graph, ids, evaluate_constants)[0])
    return graph


def _lower_to_avoid_fallback(
    graph: Graph, backend: Backend, pinned: Callable[[Graph], Graph]
) -> tuple[Graph, list[str]]:
    """Lower each node that the backend prefers lowered, unless some of its parts would need the fallback too.

    Return the graph and notes.
    """
    reasons = backend.prefers_lowered(graph)
    notes = []
    if any(node.name in reasons and node.op_type == "DequantizeLinear" for node in graph.graph):
        graph, signed = with_signed_types(graph)
        if signed:
            notes.append(f"uint8 with a zero point of 128 became int8, with the same values: {count_operators(signed)}")
            reasons = backend.prefers_lowered(graph)
    parents = _parents_of(graph, reasons)

    def to_lower(graph: Graph) -> dict[str, str]:
        preferred = backend.prefers_lowered(graph)
        return {name_of(node): "" for node in graph.graph if node.name in preferred and parent_of(node) in parents}

    def tidy(graph: Graph) -> Graph:
        return without_unsigned_bytes(pinned(graph))

    while parents:
        lowered = lower(graph, to_lower, evaluate_constants, tidy, FOR_ACCELERATORS)
        if not lowered.nodes:
            break
        if not lowered.lacking:
            return lowered.graph, notes + _lowering_notes(graph, reasons, set(map(name_of, lowered.nodes)))
        parents -= _parents_of(lowered.graph, lowered.lacking)
    return graph, notes


def _lowering_notes(graph: Graph, reasons: Mapping[str, str], lowered: Container[str]) -> list[str]:
    # A builder may repeat the node's id in its reason. Without that, nodes that have one reason share a line.
    own = {name: reason.replace(f"({name}: ", "(") for name, reason in reasons.items() if name in lowered}
    lines = describe_reasons(graph, own)
    return [f"lowered: {line}" for line in lines]


def _parents_of(graph: Graph, ids: Container[str]) -> set[str]:
    return {parent_of(node) for node in graph.graph if node.name in ids}


def _in_older_opset(graph: Graph, newest: int | None) -> Graph | None:
    """Convert a graph down to the opset `newest`. Return None if it is not newer, or cannot be converted."""
    if newest is None or graph.opset_imports.get("", 1) <= newest:
        return None

    def too_new(graph: Graph) -> dict[str, str]:
        standard = (node for node in all_nodes(graph) if not node.domain)
        return {name_of(node): "" for node in standard if not onnx.defs.has(node.op_type, newest, "")}

    return with_opset(lower(graph, too_new, evaluate_constants).graph, newest)


def _widen(graph: Graph, lacking: Mapping[str, str], precision: Precision) -> tuple[Graph, list[str]]:
    """Compute in float32 the nodes that the backend lacks in half precision. Return the graph and its notes."""
    if not lacking:
        return graph, []
    graph, widened = compute_in_float32(graph, lambda node: node.name in lacking)
    if not widened:
        return graph, []
    nodes = count_operators(widened)
    return graph, [f"the backend lacks these in {precision}, so they compute in float32 and round: {nodes}"]


def _only_outputs(run: Runner, names: tuple[str, ...]) -> Runner:
    return lambda inputs: {name: output for name, output in run(inputs).items() if name in names}
