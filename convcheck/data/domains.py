"""The range of valid values for each input, inferred from how the graph uses it."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, attribute, constant, name_of, spec_of


@dataclass(frozen=True)
class Domain:
    """A range of valid values, with both ends included. `&` intersects two ranges."""

    low: float = -math.inf
    high: float = math.inf
    is_flag: bool = False
    """Whether the graph casts the value to a boolean, which tests only if it is zero."""

    def __and__(self, other: "Domain") -> "Domain":
        return Domain(max(self.low, other.low), min(self.high, other.high), self.is_flag or other.is_flag)


# These operators pass on the values of their first input.
_DATA_MOVEMENT = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Pad", "Gather", "GatherElements", "GatherND"}
)
_FUNCTION_DOMAINS = {
    "Log": Domain(0.01),
    "Log1p": Domain(-0.99),
    "Sqrt": Domain(0.01),
    "Acosh": Domain(1.01),
    **dict.fromkeys(("Asin", "Acos", "Atanh"), Domain(-0.99, 0.99)),
}
# The fallback for an index into an axis of unknown size.
_SAFE_INDEX = Domain(0, 1)


def input_domains(graph: Graph) -> dict[str, Domain]:
    """Infer the valid range of each input of the graph."""
    return {name_of(value): _infer_domain(value) for value in graph.graph.inputs}


def _infer_domain(graph_input: Value) -> Domain:
    """Follow the input through nodes that only move or offset its values, and intersect what its readers require."""
    domain = Domain()
    is_integer = graph_input.dtype is not None and graph_input.dtype.is_integer()
    pending = [(graph_input, 0.0)]
    seen = {graph_input}
    while pending:
        value, offset = pending.pop()
        for node, position in value.uses():
            required = _required_domain(node, position, is_integer)
            if required is not None:
                domain &= Domain(required.low - min(offset, 0), required.high - offset, required.is_flag)
            added = _added_offset(node, position, is_integer)
            if added is not None:
                pending += [(result, offset + added) for result in node.outputs if result not in seen]
                seen.update(node.outputs)
    return domain if domain.low <= domain.high else _SAFE_INDEX


def _added_offset(node: Node, position: int, is_integer: bool) -> float | None:
    """Get the most that the node adds to its input at `position`. Return None unless it only moves or offsets it."""
    if node.op_type in _DATA_MOVEMENT and position == 0:
        return 0.0
    if node.op_type == "Concat" or (node.op_type == "Where" and position > 0):
        return 0.0
    if is_integer and (node.op_type == "Add" or (node.op_type == "Sub" and position == 0)):
        other = constant(node.inputs[1 - position])
        if other is not None and other.size:
            return float(other.max() if node.op_type == "Add" else -other.min())
    return None


def _required_domain(node: Node, position: int, is_integer: bool) -> Domain | None:
    """Get the range that the node needs for its input at `position`. Return None if any value will do."""
    match node.op_type, position:
        case ("Gather" | "GatherElements" | "ScatterElements" | "Scatter", 1):
            size = _static_size(node.inputs[0], attribute(node, "axis", 0))
            return _SAFE_INDEX if size is None else Domain(0, size - 1)
        case ("GatherND" | "ScatterND", 1):
            first_axis = attribute(node, "batch_dims", 0)
            indexed_axes = _static_size(node.inputs[1], -1) or 1
            sizes = [_static_size(node.inputs[0], first_axis + axis) for axis in range(indexed_axes)]
            return Domain(0, min(size or 2 for size in sizes) - 1)
        case ("OneHot", 0):
            depth = constant(node.inputs[1])
            return _SAFE_INDEX if depth is None else Domain(0, depth.item() - 1)
        case ("LSTM" | "GRU" | "RNN", 4):  # sequence lengths
            return Domain(1, _static_size(node.inputs[0], attribute(node, "layout", 0)) or 1)
        case ("Div" | "Mod" | "Pow" | "BitShift", 1) if is_integer:
            return Domain(1, 7)
        case ("TopK", 1) | ("Range", 1) | ("Loop", 0) | ("Tile", 1) | ("ConstantOfShape", 0):  # counts and sizes
            return Domain(2, 2)
        case ("Pow", 0):
            exponent = constant(node.inputs[1])
            is_fractional = exponent is not None and (exponent % 1).any()
            return Domain(0.01) if is_fractional else None
        case ("Cast", 0) if is_integer and node.outputs[0].dtype == ir.DataType.BOOL:
            return Domain(is_flag=True)
    return _FUNCTION_DOMAINS.get(node.op_type)


def _static_size(value: Value | None, axis: int) -> int | None:
    shape = None if value is None else spec_of(value).shape
    size = shape[axis] if shape else None
    return size if isinstance(size, int) else None
