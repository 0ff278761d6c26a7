"""Which operators compute sums, over how many terms, and with how much rounding error."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from convcheck.graph.model import Node, attribute
from convcheck.graph.precision import SUMS

from .formats import FLOAT32
from .long_sums import measured_error

SUM_OPERATORS = SUMS | {"Sum", "Mean", "Col2Im", "Det"}

_SHORTEST_MEASURED = 512
# The envelope is about 9 deviations wide. So these allow over 4 times the measured error, and 1.5 times the largest
# difference between two plain loops in 65,000 sums of random data.
_DEVIATION_PER_ERROR = 1 / 2
_DEVIATION_PER_ROOT_TERM = FLOAT32.eps / 6
_DEVIATION_PER_UNMEASURED_TERM = FLOAT32.eps / 32


@dataclass(frozen=True)
class Sums:
    """The sums that one node computes on one sample."""

    terms: int = 1
    deviation: float = 0.0
    """Their relative noise, in a float32 accumulator."""


def sums_of(node: Node, arguments: list[Any], result: Any) -> Sums:
    if node.op_type not in SUM_OPERATORS or not arguments[0].is_floating_point():
        return Sums()
    terms = _sum_length(node, arguments, result)
    deviation = _DEVIATION_PER_ROOT_TERM * math.sqrt(terms)
    if terms >= _SHORTEST_MEASURED:
        error = measured_error(node, arguments, terms)
        drift = _DEVIATION_PER_UNMEASURED_TERM * terms if error is None else _DEVIATION_PER_ERROR * error
        deviation = max(deviation, drift)
    return Sums(terms, deviation)


def _sum_length(node: Node, arguments: list[Any], result: Any) -> int:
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
