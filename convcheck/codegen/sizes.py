"""Shape arithmetic as Python integers, as in `x.reshape(batch, -1)`, where the graph has it in tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from convcheck.graph.model import Node, Value, attribute, constant

_MOST_ITEMS = 8
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*"}


@dataclass(frozen=True)
class Integers:
    items: tuple[str, ...]
    is_scalar: bool = False


class Sizes:
    """`measure` gives the expression for the size of a value's axis."""

    def __init__(self, measure: Callable[[Value, int], str]) -> None:
        self._measure = measure
        self.known: dict[Value, Integers] = {}

    def follow(self, node: Node) -> bool:
        """Says whether the node's result can be had without a tensor."""
        x, result = next(iter(node.inputs), None), node.outputs[0]
        if x is None or node.domain or result.dtype is None or result.dtype.name not in ("INT32", "INT64"):
            return False
        if node.op_type == "Shape" and x.shape is not None:
            axes = range(len(x.shape))[attribute(node, "start") : attribute(node, "end")]
            sizes = (str(x.shape[a]) if isinstance(x.shape[a], int) else self._measure(x, a) for a in axes)
            found: Integers | None = Integers(tuple(sizes))
        else:
            operands = [self._of(value) for value in node.inputs]
            is_sizes = all(operands) and any(value in self.known for value in node.inputs)
            found = _result(node, list(filter(None, operands))) if is_sizes else None
        if found is not None:
            self.known[result] = found
        return found is not None

    def _of(self, value: Value | None) -> Integers | None:
        array = constant(value)
        if array is not None and array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MOST_ITEMS:
            return Integers(tuple(map(str, array.ravel().tolist())), array.ndim == 0)
        return None if value is None else self.known.get(value)


def _result(node: Node, operands: list[Integers]) -> Integers | None:
    first, rank = operands[0], None if node.outputs[0].shape is None else len(node.outputs[0].shape)
    fixed = [array.ravel().tolist() for array in map(constant, node.inputs[1:]) if array is not None]
    is_fixed = len(fixed) == len(operands) - 1
    match node.op_type:
        case "Cast" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" if rank in (0, 1):
            return Integers(first.items, rank == 0)
        case "Concat":
            return Integers(tuple(item for operand in operands for item in operand.items))
        case "Gather" if is_fixed and all(-len(first.items) <= index < len(first.items) for index in fixed[0]):
            return Integers(tuple(first.items[index] for index in fixed[0]), operands[1].is_scalar)
        case "Slice" if is_fixed and len(fixed) >= 2 and fixed[3:] in ([], [[1]]):
            return Integers(first.items[fixed[0][0] : fixed[1][0]])
        case "Add" | "Sub" | "Mul" if len(first.items) == len(operands[1].items):
            pairs = zip(first.items, operands[1].items, strict=True)
            return Integers(
                tuple(f"({a} {_ARITHMETIC[node.op_type]} {b})" for a, b in pairs),
                first.is_scalar and operands[1].is_scalar,
            )
    return None
