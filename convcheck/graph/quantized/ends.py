"""A quantized graph's inputs and outputs, which may be whole numbers that stand for the source's floats."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck.graph.decisions import QUANTIZERS
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph, Node, Value, all_nodes, constant, name_of
from convcheck.graph.origin import Origin
from convcheck.graph.quantized.grid import zero_point_of
from convcheck.tensors import Array

_QUANTIZED_OPERATORS = QUANTIZERS | {
    *("DequantizeLinear", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QGemm", "QAttention"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulIntegerToFloat"),
}
_MOVES = frozenset({"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "MaxPool"})
# For an operator that reads or makes whole numbers, the position of their scale. The zero point follows it.
_INPUT_SCALES = {"DequantizeLinear": 1, "QLinearConv": 1, "QLinearMatMul": 1, "QGemm": 1}
_OUTPUT_SCALES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QGemm": 7, "QLinearAdd": 6}
_OUTPUT_SCALES |= {"QLinearMul": 6, "QLinearSoftmax": 3, "QLinearSigmoid": 3, "QLinearGlobalAveragePool": 3}


@dataclass(frozen=True)
class Scaling:
    """How the whole numbers of an input or an output stand for real ones."""

    scale: float
    zero_point: int
    dtype: str

    def quantize(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.nan_to_num(values.astype(np.float32) / np.float32(self.scale))) + self.zero_point
        return np.asarray(np.clip(steps, limits.min, limits.max).astype(self.dtype))

    def dequantize(self, steps: Array) -> Array:
        return np.asarray((steps.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale))


@dataclass(frozen=True)
class End:
    """One of a port's inputs or outputs, and what it takes to make it the source's."""

    name: str
    dtype: str
    """The source's."""
    scaling: Scaling | None = None
    channel_move: tuple[int, int, int] | None = None
    """Its channel axis, the source's, and their rank."""


@dataclass(frozen=True)
class Ends:
    """They are keyed by the source's names."""

    inputs: Mapping[str, End]
    outputs: Mapping[str, End]


def is_quantized(graph: Graph) -> bool:
    return any(map(is_quantized_node, all_nodes(graph)))


def is_quantized_node(node: Node) -> bool:
    return node.op_type in _QUANTIZED_OPERATORS


def input_scalings(graph: Graph) -> dict[str, Scaling]:
    def scaling_of(value: Value) -> Scaling | None:
        for node in (use.node for use in value.uses() if use.idx == 0):
            found = scaling_of(node.outputs[0]) if node.op_type in _MOVES else _scaling(node, _INPUT_SCALES, value)
            if found:
                return found
        return None

    return {name_of(value): scaling for value in graph.graph.inputs if (scaling := scaling_of(value))}


def output_scalings(graph: Graph) -> dict[str, Scaling]:
    def scaling_of(value: Value | None) -> Scaling | None:
        node = None if value is None else value.producer()
        if value is None or node is None:
            return None
        return scaling_of(node.inputs[0]) if node.op_type in _MOVES else _scaling(node, _OUTPUT_SCALES, value)

    return {name_of(value): scaling for value in graph.graph.outputs if (scaling := scaling_of(value))}


def _scaling(node: Node, positions: Mapping[str, int], steps: Value) -> Scaling | None:
    position = positions.get(node.op_type, len(node.inputs))
    scale, zero, *_ = [*map(constant, node.inputs[position : position + 2]), None, None]
    if scale is None or scale.size != 1 or steps.dtype is None or not steps.dtype.is_integer():
        return None
    if zero is None and zero_point_of(node) is not None:
        return None
    return Scaling(float(scale.item()), 0 if zero is None else int(zero.item()), steps.dtype.numpy().name)


def with_source_ends(graph: Graph, ends: Ends) -> Graph:
    """Copy a port's graph, with the source's names, types and layout at its inputs and outputs."""
    graph = graph.clone()
    top = graph.graph
    values = {value.name: value for value in (*top.inputs, *top.outputs)}
    top.inputs.clear()
    top.outputs.clear()
    for name, end in ends.inputs.items():
        fed = ir.val(f"{name}/given", ir.DataType.from_numpy(np.dtype(end.dtype)), _source_shape(values[end.name], end))
        top.inputs.append(fed)
        value = _moved(fed, end, top, is_input=True)
        if end.scaling is not None:
            value = _scaled("QuantizeLinear", _cast(value, ir.DataType.FLOAT, top), end.scaling, top)
        values[end.name].replace_all_uses_with(_cast(value, values[end.name].dtype, top))
    for end in ends.outputs.values():
        value = values[end.name]
        if end.scaling is not None:
            value = _scaled("DequantizeLinear", value, end.scaling, top)
        value = _cast(value, ir.DataType.from_numpy(np.dtype(end.dtype)), top)
        top.outputs.append(_moved(value, end, top, is_input=False))
    top.sort()
    return finish(graph, lambda _: Origin(), list(ends.inputs), list(ends.outputs))


def _source_shape(value: Value, end: End) -> ir.Shape | None:
    if value.shape is None or end.channel_move is None:
        return value.shape
    return ir.Shape([value.shape[axis] for axis in _order(*end.channel_move)])


def _order(start: int, end: int, rank: int) -> list[int]:
    order = list(range(rank))
    order.insert(end % rank, order.pop(start))
    return order


def _moved(value: Value, end: End, top: ir.Graph, is_input: bool) -> Value:
    if end.channel_move is None:
        return value
    own, source, rank = end.channel_move
    order = _order(source, own, rank) if is_input else _order(own, source, rank)
    return _added(ir.node("Transpose", [value], {"perm": order}), value.dtype, top)


def _cast(value: Value, dtype: ir.DataType | None, top: ir.Graph) -> Value:
    if dtype is None or value.dtype in (None, dtype):
        return value
    return _added(ir.node("Cast", [value], {"to": dtype.value}), dtype, top)


def _scaled(operator: str, value: Value, scaling: Scaling, top: ir.Graph) -> Value:
    arrays = (np.array(scaling.scale, np.float32), np.array(scaling.zero_point, scaling.dtype))
    constants = [_added(ir.node("Constant", [], {"value": ir.tensor(array)}), None, top) for array in arrays]
    dtype = np.dtype(scaling.dtype if operator == "QuantizeLinear" else np.float32)
    return _added(ir.node(operator, [value, *constants]), ir.DataType.from_numpy(dtype), top)


def _added(node: Node, dtype: ir.DataType | None, top: ir.Graph) -> Value:
    top.append(node)
    node.outputs[0].type = None if dtype is None else ir.TensorType(dtype)
    return node.outputs[0]
