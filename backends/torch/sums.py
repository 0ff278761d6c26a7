"""Which operators compute sums, and over how many terms. Rounding error grows with that number."""

import math
from typing import Any

from torch import Tensor

from convcheck.graph.model import Node, attribute
from convcheck.graph.precision import SUMS

SUM_OPERATORS = SUMS | {"Sum", "Mean", "Col2Im", "Det"}


def sum_length(node: Node, arguments: list[Any], result: Any) -> int:
    """Return the number of terms in each sum that `node` computes, or 1 if it computes none."""
    if node.op_type not in SUM_OPERATORS:
        return 1
    x: Tensor = arguments[0]
    match node.op_type:
        case "MatMul" | "Det":
            return x.shape[-1]
        case "Gemm":
            return int(arguments[1].shape[attribute(node, "transB", 0)])
        case "Conv":
            return math.prod(arguments[1].shape[1:])
        case "ConvTranspose":
            return int(x.shape[1] // attribute(node, "group", 1) * math.prod(arguments[1].shape[2:]))
        case "Einsum":
            return _einsum_sum_length(attribute(node, "equation"), arguments)
        case "LSTM" | "GRU" | "RNN":
            return int(x.shape[-1] + arguments[2].shape[-1])
        case "AveragePool" | "LpPool":
            return math.prod(attribute(node, "kernel_shape"))
        case "Softmax" | "LogSoftmax" | "LpNormalization" if "axis" not in node.attributes:
            return x.shape[-1]
        case "Softmax" | "LogSoftmax" | "LpNormalization":
            return int(x.shape[attribute(node, "axis")])
        case "CumSum":
            return int(x.shape[arguments[1]])
        case "LayerNormalization" | "RMSNormalization":
            return math.prod(x.shape[attribute(node, "axis", -1) :])
        case "InstanceNormalization":
            return math.prod(x.shape[2:])
        case "GroupNormalization":
            return int(math.prod(x.shape[1:]) // attribute(node, "num_groups"))
        case "MeanVarianceNormalization":
            return math.prod(x.shape[axis] for axis in attribute(node, "axes", (0, 2, 3)))
        case "BatchNormalization" if attribute(node, "training_mode"):
            return x.numel() // x.shape[1]
    return x.numel() // max(int(result.numel()), 1)


def _einsum_sum_length(equation: str, operands: list[Tensor]) -> int:
    left, arrow, right = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(left.split(","), operands, strict=True):
        front, _, back = letters.partition("...")
        sizes |= zip(front, operand.shape, strict=False)
        sizes |= zip(reversed(back), reversed(operand.shape), strict=False)
    if arrow:
        return math.prod(size for letter, size in sizes.items() if letter not in right)
    # Without an explicit output, the repeated letters are summed.
    return math.prod(size for letter, size in sizes.items() if left.count(letter) > 1)
