"""Turning the graph's arithmetic on shape tensors into Python integers, as in `x.reshape(batch, -1)`."""

from collections.abc import Callable
from dataclasses import dataclass

from convcheck.graph.model import Node, Value, attribute, constant

_MAX_ITEMS = 8
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*"}


@dataclass(frozen=True)
class Integers:
    """A small integer tensor, as a Python expression for each element."""

    items: tuple[str, ...]
    is_scalar: bool = False


class Sizes:
    """The values that can be written as Python integers. `measure` returns the expression for the size of an axis."""

    def __init__(self, measure: Callable[[Value, int], str]) -> None:
        self._measure = measure
        self.known: dict[Value, Integers] = {}

    def follow(self, node: Node) -> bool:
        """Add the node's result to `known`, if it can be computed without tensors. Return True if it was added."""
        integers = self._result_of(node)
        if integers is None:
            return False
        self.known[node.outputs[0]] = integers
        return True

    def _result_of(self, node: Node) -> Integers | None:
        x = node.inputs[0] if node.inputs else None
        dtype = node.outputs[0].dtype
        if x is None or node.domain or dtype is None or dtype.name not in ("INT32", "INT64"):
            return None
        if node.op_type == "Shape" and x.shape is not None:
            axes = range(len(x.shape))[attribute(node, "start") : attribute(node, "end")]
            sizes = []
            for axis in axes:
                dim = x.shape[axis]
                sizes.append(str(dim) if isinstance(dim, int) else self._measure(x, axis))
            return Integers(tuple(sizes))
        if not any(value in self.known for value in node.inputs):
            return None
        operands = []
        for value in node.inputs:
            operand = self._integers_of(value)
            if operand is None:
                return None
            operands.append(operand)
        return _evaluate(node, operands)

    def _integers_of(self, value: Value | None) -> Integers | None:
        if value is None:
            return None
        array = constant(value)
        if array is not None and array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MAX_ITEMS:
            return Integers(tuple(map(str, array.ravel().tolist())), is_scalar=array.ndim == 0)
        return self.known.get(value)


def _evaluate(node: Node, operands: list[Integers]) -> Integers | None:
    """Apply the node's operator to the expressions. Return None if that is not supported."""
    first = operands[0]
    shape = node.outputs[0].shape
    rank = None if shape is None else len(shape)
    parameters = [array.ravel().tolist() for array in map(constant, node.inputs[1:]) if array is not None]
    has_constant_parameters = len(parameters) == len(operands) - 1
    match node.op_type:
        case "Cast" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" if rank in (0, 1):
            return Integers(first.items, is_scalar=rank == 0)
        case "Concat":
            return Integers(tuple(item for operand in operands for item in operand.items))
        case "Gather" if has_constant_parameters:
            indices = parameters[0]
            if all(-len(first.items) <= index < len(first.items) for index in indices):
                return Integers(tuple(first.items[index] for index in indices), operands[1].is_scalar)
        case "Slice" if has_constant_parameters and len(parameters) >= 2:
            starts, ends = parameters[:2]
            steps = parameters[3] if len(parameters) > 3 else [1]
            if steps == [1]:
                return Integers(first.items[starts[0] : ends[0]])
        case "Add" | "Sub" | "Mul" if len(first.items) == len(operands[1].items):
            second = operands[1]
            symbol = _SYMBOLS[node.op_type]
            items = tuple(f"({a} {symbol} {b})" for a, b in zip(first.items, second.items, strict=True))
            return Integers(items, first.is_scalar and second.is_scalar)
    return None
