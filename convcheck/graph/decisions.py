"""Where a graph turns a rounding error into a jump: choices, thresholds and quantization."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, all_nodes, attribute, name_of, reads, spec_of, varying_nodes
from convcheck.graph.precision import FLOAT_TYPES

QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"})

_CHOOSERS = frozenset({"ArgMax", "ArgMin", "TopK"})
_JUMPS = _CHOOSERS | QUANTIZERS | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign", "Hardmax"}
_JUMPS |= {"Floor", "Ceil", "Round", "Mod", "ThresholdedRelu", "Shrink", "NonMaxSuppression", "NonZero"}
_KEEP_THE_ORDER = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


@dataclass(frozen=True)
class Chooser:
    """The ArgMax, ArgMin or TopK whose indices an output holds."""

    scores: str
    """The name of the value that it chooses from."""
    axis: int


def has_jumps(graph: Graph) -> bool:
    def jumps(node: Node) -> bool:
        to_integer = node.op_type == "Cast" and attribute(node, "to") not in FLOAT_TYPES
        return (node.op_type in _JUMPS or to_integer) and any(value.dtype in FLOAT_TYPES for value in reads(node))

    return any(map(jumps, all_nodes(graph)))


def choosers(graph: Graph) -> dict[str, Chooser]:
    found = {}
    for output in graph.graph.outputs:
        value: Value | None = output
        while value is not None and (node := value.producer()) is not None and node.op_type in _KEEP_THE_ORDER:
            value = node.inputs[0]
        node = value.producer() if value is not None else None
        if node is not None and node.op_type in _CHOOSERS and value is node.outputs[-1]:
            scores = node.inputs[0]
            if scores is not None and scores.dtype in FLOAT_TYPES:
                found[name_of(output)] = Chooser(name_of(scores), attribute(node, "axis", -(node.op_type == "TopK")))
    return found


def exposing(graph: Graph, names: set[str]) -> Graph:
    """With these values as further outputs. Never for a build that is judged: it would stop fusion."""
    graph = graph.clone()
    values = ir.convenience.create_value_mapping(graph.graph, include_subgraphs=False)
    graph.graph.outputs.extend(values[name] for name in sorted(names) if not values[name].is_graph_output())
    return graph


def downstream(graph: Graph, is_source: Callable[[Node], bool]) -> set[str]:
    """The names of the values that depend on the values of such a node's results, and of those results."""
    reached: set[str] = set()
    for node in varying_nodes(graph):
        if is_source(node) or any(value.name in reached for value in reads(node)):
            reached.update(map(name_of, node.outputs))
    return reached


def quantized_outputs(graph: Graph) -> set[str]:
    """The outputs that count quantization steps, where other integers name things."""
    reached = downstream(graph, lambda node: node.op_type in QUANTIZERS)
    return {name_of(v) for v in graph.graph.outputs if v.name in reached and spec_of(v).dtype in ("int8", "uint8")}


def detection_outputs(graph: Graph) -> list[str]:
    """The outputs that follow from a non-maximum suppression."""
    reached = downstream(graph, lambda node: node.op_type == "NonMaxSuppression")
    return [name_of(value) for value in graph.graph.outputs if value.name in reached]
