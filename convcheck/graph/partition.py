"""Splitting a graph into regions for an accelerator, and a host graph that calls them."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from convcheck.graph.cut import cut
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import Graph, Node, Value, detach, fresh_name, is_used, name_of, reads, spec_of

REGION_DOMAIN = "convcheck"
REGION_OPERATOR = "Region"


@dataclass(frozen=True)
class Partition:
    host: Graph
    """The graph with one node in the place of each region."""
    regions: dict[str, Graph]
    """Each region under the id of its node in `host`, in the order that they run."""
    declined: dict[str, str]
    """Why each other node stays on the host."""


def partition(graph: Graph, declines: Callable[[Node], str | None], needs_shapes: bool = True) -> Partition:
    """Give the accelerator every node that it takes, in as few convex regions as there can be in sequence.

    A node's stage counts the times that the longest path to it leaves the accelerator. A path that leaves a
    region therefore comes back at a later stage, and never into the same region.
    """
    host = graph.clone()
    declined: dict[str, str] = {}
    ready: dict[Node, int] = {}
    stages: dict[int, list[Node]] = {}
    for node in host.graph:
        earlier = [producer for value in reads(node) if (producer := value.producer()) is not None]
        if reason := (_without_fixed_types(node) if needs_shapes else None) or declines(node):
            declined[name_of(node)] = reason
            ready[node] = max((ready[p] + (p.name not in declined) for p in earlier), default=0)
        else:
            ready[node] = max((ready[producer] for producer in earlier), default=0)
            stages.setdefault(ready[node], []).append(node)

    readers = _readers(host)
    boundaries = {
        stage: [value for node in nodes for value in node.outputs if _leaves(value, inside, readers)]
        for stage, nodes in sorted(stages.items())
        for inside in [set(nodes)]
    }
    regions: dict[str, Graph] = {}
    for number, (stage, outputs) in enumerate(boundaries.items()):
        name = fresh_name(f"region_{number}", declined)
        regions[name] = cut(host, stages[stage], outputs)
        _collapse(host, stages[stage], outputs, name)
    host.opset_imports[REGION_DOMAIN] = 1
    host.graph.sort()
    remove_dead_nodes(host)
    return Partition(host, regions, declined)


def _without_fixed_types(node: Node) -> str | None:
    """The host allocates a region's outputs before it calls the region."""
    specs = [spec_of(value) for value in [*reads(node), *filter(is_used, node.outputs)]]
    if any(spec.dtype is None or spec.fixed_shape is None for spec in specs):
        return "its shapes are not known before it runs"
    return None


def _readers(graph: Graph) -> dict[Value, set[Node]]:
    readers: dict[Value, set[Node]] = {}
    for node in graph.graph:
        for value in reads(node):
            readers.setdefault(value, set()).add(node)
    return readers


def _leaves(value: Value, inside: set[Node], readers: dict[Value, set[Node]]) -> bool:
    return value.is_graph_output() or not readers.get(value, set()) <= inside


def _collapse(host: Graph, nodes: list[Node], outputs: list[Value], name: str) -> None:
    inside = set(nodes)
    inputs = dict.fromkeys(
        value for node in nodes for value in reads(node) if value.producer() not in inside and value.const_value is None
    )
    results = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in outputs]
    host.graph.append(ir.node(REGION_OPERATOR, list(inputs), domain=REGION_DOMAIN, outputs=results, name=name))
    for node in nodes:
        detach(node)
    ir.convenience.replace_all_uses_with(outputs, results, replace_graph_outputs=True)
    host.graph.remove(nodes, safe=True)
