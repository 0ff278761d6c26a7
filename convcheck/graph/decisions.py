"""The discontinuous operators, which turn a rounding error into a jump: choices, thresholds and quantization."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from convcheck.graph.model import (
    Graph,
    Node,
    Value,
    all_nodes,
    attribute,
    bodies,
    input_specs,
    name_of,
    reads,
    spec_of,
    varying_nodes,
)
from convcheck.graph.narrowing import marked_precision
from convcheck.graph.precision import FLOAT_TYPES, HALF_TYPES, SUMS

QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"})

_INTEGER_KERNELS = ("QLinear", "QGemm")
_CHOOSERS = frozenset({"ArgMax", "ArgMin", "TopK"})
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
_STEP_FUNCTIONS = frozenset({"Sign", "Hardmax", "Floor", "Ceil", "Round", "Mod", "ThresholdedRelu", "Shrink"})
_DISCONTINUOUS = _CHOOSERS | QUANTIZERS | _COMPARISONS | _STEP_FUNCTIONS | {"NonMaxSuppression", "NonZero"}
_SELECTIONS = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Unique"})
_ORDER_PRESERVING = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


@dataclass(frozen=True)
class Chooser:
    """The ArgMax, ArgMin or TopK whose indices an output holds."""

    scores: str
    """The name of the value that it chooses from."""
    axis: int
    keeps_order: bool
    """Whether every framework resolves exact ties in one way. They do for ArgMax and ArgMin, but not for TopK."""


def has_jumps(graph: Graph) -> bool:
    """Check whether any node is a discontinuous function of a floating-point value."""
    return any(map(_is_jump, all_nodes(graph)))


def _is_jump(node: Node) -> bool:
    casts_to_integer = node.op_type == "Cast" and attribute(node, "to") not in FLOAT_TYPES
    if node.op_type not in _DISCONTINUOUS and not casts_to_integer:
        return False
    return any(value.dtype in FLOAT_TYPES for value in reads(node))


def choosers(graph: Graph) -> dict[str, Chooser]:
    """Find the outputs that hold the indices from an ArgMax, ArgMin or TopK of floating-point scores."""
    return {name_of(output): chooser for output in graph.graph.outputs if (chooser := _chooser_of(output))}


def _chooser_of(value: Value | None) -> Chooser | None:
    node = None if value is None else value.producer()
    if node is None:
        return None
    if node.op_type in _ORDER_PRESERVING:
        return _chooser_of(node.inputs[0])
    if node.op_type not in _CHOOSERS or value is not node.outputs[-1]:
        return None
    scores = node.inputs[0]
    if scores is None or scores.dtype not in FLOAT_TYPES:
        return None
    default_axis = -1 if node.op_type == "TopK" else 0
    return Chooser(name_of(scores), attribute(node, "axis", default_axis), keeps_order=node.op_type != "TopK")


def exposing(graph: Graph, names: set[str]) -> Graph:
    """Copy the graph, with the values in `names` as extra outputs.

    Runtimes do not fuse across an output, so this changes the kernels. Do not use it to inspect a build that is judged.
    """
    graph = graph.clone()
    values = ir.convenience.create_value_mapping(graph.graph, include_subgraphs=False)
    graph.graph.outputs.extend(values[name] for name in sorted(names) if not values[name].is_graph_output())
    return graph


def downstream(graph: Graph, is_source: Callable[[Node], bool]) -> set[str]:
    """Name the outputs of the nodes that `is_source` selects, and every value that depends on their contents."""
    reached: set[str] = set()
    for node in varying_nodes(graph):
        if is_source(node) or any(value.name in reached for value in reads(node)):
            reached.update(map(name_of, node.outputs))
    return reached


def _outputs_after(graph: Graph, is_source: Callable[[Node], bool]) -> set[str]:
    """Name the outputs that depend on a node that `is_source` selects, which may be in a branch or a loop."""

    def holds_source(node: Node) -> bool:
        return is_source(node) or any(is_source(inner) for body in bodies(node) for inner in body.all_nodes())

    return downstream(graph, holds_source) & {name_of(value) for value in graph.graph.outputs}


def outputs_after_quantizers(graph: Graph) -> set[str]:
    return _outputs_after(graph, lambda node: node.op_type in QUANTIZERS or node.op_type.startswith(_INTEGER_KERNELS))


def outputs_in_low_precision(graph: Graph) -> set[str]:
    """Name the outputs that depend on a node in half precision or tf32."""

    def is_low(node: Node) -> bool:
        values = (*reads(node), *node.outputs)
        return marked_precision(node) is not None or any(value.dtype in HALF_TYPES for value in values)

    return _outputs_after(graph, is_low)


def outputs_after_choices(graph: Graph) -> set[str]:
    """Name the outputs that depend on a choice among computed scores. A tie there can change whole rows of them."""
    scores = downstream(graph, lambda node: node.op_type in SUMS)

    def is_choice(node: Node) -> bool:
        return node.op_type not in QUANTIZERS and _is_jump(node) and any(value.name in scores for value in reads(node))

    return _outputs_after(graph, is_choice)


def rounds_to_whole_numbers(graph: Graph) -> bool:
    """Check whether the graph rounds its activations with plain operators, as a hand-written quantizer does."""
    return any(node.op_type in ("Round", "Floor", "Ceil") for node in varying_nodes(graph))


def quantizes_by_hand(graph: Graph) -> bool:
    """Check whether the graph rounds floats and goes on with floats, and does not only compute indices."""
    rounding = (node for node in varying_nodes(graph) if node.op_type == "Round")
    return any(reader.op_type != "Cast" for node in rounding for reader in node.outputs[0].consumers())


def quantized_outputs(graph: Graph) -> set[str]:
    """Name the outputs that hold quantized numbers. Other integer outputs hold ids or indices."""
    reached = outputs_after_quantizers(graph)
    outputs = [value for value in graph.graph.outputs if value.name in reached]
    return {name_of(value) for value in outputs if spec_of(value).dtype in ("int8", "uint8")}


def detection_outputs(graph: Graph) -> list[str]:
    """Name the outputs that depend on a non-maximum suppression."""
    reached = downstream(graph, lambda node: node.op_type == "NonMaxSuppression")
    return [name_of(value) for value in graph.graph.outputs if value.name in reached]


def selection_axis(graph: Graph, output: str) -> int | None:
    """Find the axis along which an output lists what was selected, as by a TopK or a suppression. None if unknown."""
    value = next((value for value in graph.graph.outputs if value.name == output), None)
    if value is None:
        return None
    shape = spec_of(value).shape or ()
    node = value.producer()
    if node is not None and node.op_type == "TopK" and shape:
        return int(attribute(node, "axis", -1) % len(shape))
    if output not in _outputs_after(graph, lambda node: node.op_type in _SELECTIONS):
        return None
    # The one size that neither is fixed nor comes from an input is the number of selected items.
    input_sizes = {size for spec in input_specs(graph) for size in spec.shape or () if size is not None}
    axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int) and size not in input_sizes]
    return axes[0] if len(axes) == 1 else None
