"""Estimating a node's FLOPs from its shapes."""

import math

from convcheck.graph.model import Node, Value, attribute, spec_of

_DATA_MOVEMENT = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat", "Split"}
    | {"Slice", "Pad", "Cast", "Gather", "GatherElements", "GatherND", "Shape", "Size", "Dropout"}
)


def flops_of(node: Node) -> int:
    """Estimate the node's FLOPs.

    A multiply-add counts as two. Data movement is free. Any other operator counts one for each element of its first
    input or of its result, whichever is larger.
    """
    first = _input_shape(node, 0)
    second = _input_shape(node, 1)
    result_size = math.prod(_shape(node.outputs[0]))
    match node.op_type:
        case "Conv" | "ConvInteger":
            return 2 * result_size * math.prod(second[1:])
        case "QLinearConv":
            return 2 * result_size * math.prod(_input_shape(node, 3)[1:])
        case "ConvTranspose":
            return 2 * math.prod(first) * math.prod(second[1:])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "Gemm":
            reduced_axis = first[:1] if attribute(node, "transA") else first[-1:]
            return 2 * result_size * math.prod(reduced_axis)
        case "LSTM" | "GRU" | "RNN":
            weight_size = math.prod(second) + math.prod(_input_shape(node, 2))
            return 2 * math.prod(first[:2]) * weight_size
        case "Attention":
            return 4 * result_size * math.prod(second[-2:-1])
        case "Einsum":
            return 2 * max(_einsum_iterations(node), result_size)
        case "MaxPool" | "AveragePool":
            return result_size * math.prod(attribute(node, "kernel_shape"))
    if node.op_type in _DATA_MOVEMENT:
        return 0
    return max(result_size, math.prod(first))


def _einsum_iterations(node: Node) -> int:
    """Multiply the sizes of all the indices in the equation."""
    equation = attribute(node, "equation").replace(" ", "").replace("...", "")
    terms = equation.partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for position, term in enumerate(terms):
        shape = _input_shape(node, position)
        sizes.update(zip(reversed(term), reversed(shape), strict=False))
    return math.prod(sizes.values())


def _input_shape(node: Node, position: int) -> tuple[int, ...]:
    return _shape(node.inputs[position]) if position < len(node.inputs) else ()


def _shape(value: Value | None) -> tuple[int, ...]:
    """Get the value's shape, or () if the value is absent or its shape is dynamic."""
    if value is None:
        return ()
    return spec_of(value).fixed_shape or ()
