"""The kinds of operator that make up a layer, whichever framework has written it."""

import numpy as np

from convcheck.graph.model import Node, Value, constant, reads
from convcheck.tensors import Array, is_float

VIEWS = frozenset({"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Dropout"})
"""These keep every value, and only arrange them."""
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
POOLS = frozenset({"MaxPool", "AveragePool"})
PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN", "Loop"})
SOFTMAXES = frozenset({"Softmax", "LogSoftmax"})
NORMALIZATIONS = frozenset(
    {"BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
)
REDUCTIONS = frozenset({"ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "GlobalAveragePool", "GlobalMaxPool"})
SELECTIONS = frozenset({"Slice", "Gather", "Split", "SplitToSequence", "SequenceAt"})
ELEMENTWISE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Min", "Max"),
        *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Clip", "Sigmoid", "Tanh", "Softplus"),
        *("Softsign", "HardSigmoid", "HardSwish", "Mish", "Swish", "ThresholdedRelu", "Where", "Greater", "Less"),
    }
)
MIXING = CONVOLUTIONS | PRODUCTS | RECURRENT
"""These sum over features. Distances along a network are counted in them."""
WHOLE_LAYERS = MIXING | POOLS | SOFTMAXES
"""A framework may give these one origin with what follows, as in Keras's `Dense(activation="relu")`."""


def weights_of(node: Node) -> list[Value]:
    """List the node's floating-point constants, apart from scalars and a resize's scales."""
    if node.op_type == "Resize":
        return []
    return [value for value in reads(node) if (array := _floats(value)) is not None and array.size > 1]


def scalar_of(node: Node) -> tuple[int, float] | None:
    """Find the position and the value of a constant operand that has one element."""
    for position, value in enumerate(node.inputs):
        if (array := _floats(value)) is not None and array.size == 1:
            return position, float(array.item())
    return None


def is_vector(value: Value | None) -> bool:
    array = _floats(value)
    return array is not None and array.size == max(array.shape, default=1)


def is_scaling(node: Node) -> bool:
    """Tell whether the node multiplies or divides a tensor by a number."""
    scalar = scalar_of(node)
    return scalar is not None and (node.op_type == "Mul" or (node.op_type, scalar[0]) == ("Div", 1))


def outlook(value: Value) -> list[tuple[str, int]]:
    """Describe the next products and softmaxes, which tell a query from a key or a value."""
    found: list[tuple[str, int]] = []
    while len(found) < 2 and (use := next(iter(value.uses()), None)):
        if use.node.op_type in WHOLE_LAYERS:
            found.append(("product" if use.node.op_type in PRODUCTS else use.node.op_type, use.idx))
        value = use.node.outputs[0]
    return found


def are_other_operands(first: Value, second: Value) -> bool:
    """Tell whether one goes into a product from the left and the other from the right, as a query and a key do."""
    uses = outlook(first)[:1] + outlook(second)[:1]
    return sorted(uses) == [("product", 0), ("product", 1)]


def as_written(number: float) -> float:
    """Undo a number's rounding to float32, so that it prints as its author wrote it."""
    return float(f"{number:.6g}")


def in_float64(array: Array) -> Array:
    return array.astype(np.float64) if is_float(array.dtype) else array


def _floats(value: Value | None) -> Array | None:
    if value is None or value.const_value is None or not value.const_value.dtype.is_floating_point():
        return None
    return constant(value)
