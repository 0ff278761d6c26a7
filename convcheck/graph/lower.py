"""Lowering the operators that a backend lacks into those that it has."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from convcheck.errors import Unsupported
from convcheck.graph.finish import finish
from convcheck.graph.lowering import arithmetic, functions, loops, quantized, recurrent, resize, sequences, spectra
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.lowering.rewriter import Rewrite, apply
from convcheck.graph.model import Graph, Node, all_nodes, bodies
from convcheck.graph.origin import Origin, describe_reasons
from convcheck.graph.pin import Evaluate
from convcheck.graph.precision import SUMS, compute_in_float32

_REWRITES: dict[str, Rewrite] = {
    name: rewrite
    for family in (arithmetic, loops, quantized, recurrent, resize, sequences, spectra)
    for name, rewrite in family.REWRITES.items()
}
_DEEPEST = 6
_PLAINEST_OPSET = 13


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    nodes: list[Node]
    """Those that were replaced."""
    lacking: dict[str, str]
    """What the backend still lacks."""

    def whole(self) -> Graph:
        if self.lacking:
            raise Unsupported("; ".join(describe_reasons(self.graph, self.lacking)))
        return self.graph


def lower(
    graph: Graph,
    lacks: Callable[[Graph], Mapping[str, str]],
    evaluate: Evaluate | None = None,
    tidy: Callable[[Graph], Graph] = lambda graph: graph,
) -> Lowered:
    """Loops are unrolled only with `evaluate`. `tidy` follows each round, and may make more shapes known."""
    replaced: list[Node] = []
    lacking = lacks(graph)
    for _ in range(_DEEPEST):
        if not lacking:
            break
        simpler, nodes = rewrite(graph, lacking, evaluate)
        if not nodes and graph.opset_imports.get("", _PLAINEST_OPSET) < _PLAINEST_OPSET:
            newer = with_opset(graph, _PLAINEST_OPSET)
            if newer is not None and len(lacks(newer)) < len(lacking):
                simpler, nodes = newer, [node for node in graph.graph if node.name in lacking]
        if not nodes:
            break
        graph, replaced = tidy(simpler), replaced + nodes
        lacking = lacks(graph)
    return Lowered(graph, replaced, dict(lacking))


def rewrite(graph: Graph, ids: Collection[str], evaluate: Evaluate | None) -> tuple[Graph, list[Node]]:
    """One step for each of these nodes that has one, and the nodes that had."""
    # A body rounds after each of its steps, where the operator would have rounded once.
    simpler, _ = compute_in_float32(graph, lambda node: node.name in ids and node.op_type in SUMS)
    done = set()
    # What a loop's body lacks is lowered in a later round, once the loop has been unrolled.
    inside = {
        inner for node in all_nodes(simpler) if node.name in ids for body in bodies(node) for inner in body.all_nodes()
    }
    for node in [node for node in all_nodes(simpler) if node.name in ids and node not in inside]:
        own = None if node.domain else _REWRITES.get(node.op_type)
        if own is not None and apply(own, node, simpler, evaluate):
            done.add(node.name)
        elif (body := functions.function_body(node, simpler)) is not None:
            functions.call_body(node, body, f"body_{len(done)}", simpler)
            done.add(node.name)
    if not done:
        return graph, []
    simpler = finish(simpler, lambda _: Origin())
    simpler.opset_imports.pop(functions.DOMAIN, None)
    return simpler, [node for node in all_nodes(graph) if node.name in done]
