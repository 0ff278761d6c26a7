"""The values that an input may take, read from what the graph does with it."""

import math
from dataclasses import dataclass

from convcheck.graph.model import Graph, Node, Value, attribute, constant, name_of, spec_of


@dataclass(frozen=True)
class Domain:
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf
    is_flag: bool = False
    """Only ever asked whether it is zero."""

    def __and__(self, other: "Domain") -> "Domain":
        return Domain(max(self.low, other.low), min(self.high, other.high), self.is_flag or other.is_flag)


# These hand on the values of their first input; those of the second group, of any input.
_MOVERS = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Pad", "Gather", "GatherElements", "GatherND"}
)
_MERGERS = frozenset({"Concat", "Where"})
_FUNCTION_DOMAINS = {
    "Log": Domain(0.01),
    "Log1p": Domain(-0.99),
    "Sqrt": Domain(0.01),
    "Acosh": Domain(1.01),
    **dict.fromkeys(("Asin", "Acos", "Atanh"), Domain(-0.99, 0.99)),
}
_ANY_INDEX = Domain(0, 1)


def input_domains(graph: Graph) -> dict[str, Domain]:
    return {name_of(value): _domain(value) for value in graph.graph.inputs}


def _domain(start: Value) -> Domain:
    domain = Domain()
    is_integer = start.dtype is not None and start.dtype.is_integer()
    pending, seen = [(start, 0.0)], {start}
    while pending:
        value, offset = pending.pop()
        for node, position in value.uses():
            if (own := _demand(node, position, is_integer)) is not None:
                domain &= Domain(own.low - min(offset, 0), own.high - offset, own.is_flag)
            if (shift := _shift(node, position, is_integer)) is not None:
                pending += [(result, offset + shift) for result in node.outputs if result not in seen]
                seen.update(node.outputs)
    return domain if domain.low <= domain.high else _ANY_INDEX


def _shift(node: Node, position: int, is_integer: bool) -> float | None:
    """What `node` adds to the value as it hands it on, or None if it does anything else."""
    if (node.op_type in _MOVERS and position == 0) or (
        node.op_type in _MERGERS and (node.op_type, position) != ("Where", 0)
    ):
        return 0.0
    if is_integer and (node.op_type == "Add" or (node.op_type, position) == ("Sub", 0)):
        other = constant(node.inputs[1 - position])
        if other is not None and other.size:
            return float(other.max() if node.op_type == "Add" else -other.min())
    return None


def _demand(node: Node, position: int, is_integer: bool) -> Domain | None:
    match node.op_type, position:
        case ("Gather" | "GatherElements" | "ScatterElements" | "Scatter", 1):
            size = _size(node.inputs[0], attribute(node, "axis", 0))
            return _ANY_INDEX if size is None else Domain(0, size - 1)
        case ("GatherND" | "ScatterND", 1):
            depth = _size(node.inputs[1], -1) or 1
            sizes = [_size(node.inputs[0], attribute(node, "batch_dims", 0) + axis) for axis in range(depth)]
            return Domain(0, min(size or 2 for size in sizes) - 1)
        case ("OneHot", 0):
            depth_given = constant(node.inputs[1])
            return _ANY_INDEX if depth_given is None else Domain(0, depth_given.item() - 1)
        case ("LSTM" | "GRU" | "RNN", 4):
            return Domain(1, _size(node.inputs[0], attribute(node, "layout", 0)) or 1)
        case ("Div" | "Mod" | "Pow" | "BitShift", 1) if is_integer:
            return Domain(1, 7)
        case ("TopK", 1) | ("Range", 1) | ("Loop", 0) | ("Tile", 1) | ("ConstantOfShape", 0):
            return Domain(2, 2)
        case ("Pow", 0):
            exponent = constant(node.inputs[1])
            return Domain(0.01) if exponent is not None and (exponent % 1).any() else None
        case ("Cast", 0) if is_integer and node.outputs[0].dtype is not None and node.outputs[0].dtype.name == "BOOL":
            return Domain(is_flag=True)
    return _FUNCTION_DOMAINS.get(node.op_type)


def _size(value: Value | None, axis: int) -> int | None:
    shape = None if value is None else spec_of(value).shape
    size = shape[axis] if shape else None
    return size if isinstance(size, int) else None
