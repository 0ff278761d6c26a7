"""How much arithmetic a node does, from its shapes."""

import math

from convcheck.graph.model import Node, Value, attribute, spec_of

_MOVES = frozenset(
    {
        "Identity",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "Expand",
        "Tile",
        "Concat",
        "Split",
        "Slice",
        "Pad",
        "Cast",
    }
    | {"Gather", "GatherElements", "GatherND", "Shape", "Size", "Dropout"}
)


def _shape(value: Value | None) -> tuple[int, ...]:
    return (None if value is None else spec_of(value).fixed_shape) or ()


def flops_of(node: Node) -> int:
    """A multiply-add counts as two, and any other operator as one for each element that it reads or writes."""
    shapes, made = [*map(_shape, node.inputs), (), (), (), ()], math.prod(_shape(node.outputs[0]))
    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv":
            return 2 * made * math.prod(shapes[3 if node.op_type == "QLinearConv" else 1][1:])
        case "ConvTranspose":
            return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "Gemm":
            return 2 * made * math.prod(shapes[0][:1] if attribute(node, "transA") else shapes[0][-1:])
        case "LSTM" | "GRU" | "RNN":
            return 2 * math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
        case "Attention":
            return 4 * made * math.prod(shapes[1][-2:-1])
        case "Einsum":
            terms = attribute(node, "equation").replace(" ", "").replace("...", "").partition("->")[0].split(",")
            sizes = {
                letter: size
                for term, shape in zip(terms, shapes, strict=False)
                for letter, size in zip(term[::-1], shape[::-1], strict=False)
            }
            return 2 * max(math.prod(sizes.values()), made)
        case "MaxPool" | "AveragePool":
            return made * math.prod(attribute(node, "kernel_shape"))
    return 0 if node.op_type in _MOVES else max(made, math.prod(shapes[0]))
