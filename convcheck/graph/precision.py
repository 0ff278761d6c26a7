"""Passes that change the precision in which a graph computes."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, all_nodes, attribute, is_used, name_of

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
FLOAT_TYPES = HALF_TYPES | {ir.DataType.FLOAT, ir.DataType.DOUBLE}

SUMS = frozenset(
    {
        *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "LSTM", "GRU", "RNN"),
        *("AveragePool", "LpPool", "GlobalAveragePool", "GlobalLpPool", "CumSum"),
        *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare", "ReduceL1", "ReduceL2"),
        *("ReduceLogSum", "ReduceLogSumExp", "Softmax", "LogSoftmax", "LRN", "LpNormalization"),
        *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
        *("RMSNormalization", "MeanVarianceNormalization"),
    }
)
"""Operators that accumulate many terms."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widen(graph: Graph) -> Graph:
    """The graph with float64 for every floating-point weight, cast, input and output."""
    graph = graph.clone()
    for scope in graph.graphs():
        values = [*scope.inputs, *scope.initializers.values(), *(v for node in scope for v in node.outputs)]
        for value in values:
            if isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES:
                value.type = ir.TensorType(ir.DataType.DOUBLE)
                if value.const_value is not None:
                    value.const_value = _widened(value.const_value)
    for node in all_nodes(graph):
        for name in _TYPE_ATTRIBUTES:
            if attribute(node, name) in FLOAT_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.DOUBLE.value)
        if node.op_type == "ConstantOfShape":
            fill = attribute(node, "value", ir.tensor(np.zeros(1, np.float32)))
            if fill.dtype in FLOAT_TYPES:
                node.attributes["value"] = ir.AttrTensor("value", _widened(fill))
    return graph


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(np.float64)),
        ir.DataType.DOUBLE,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )


def compute_in_float32(graph: Graph, wanted: Callable[[Node], bool]) -> tuple[Graph, list[Node]]:
    """Let each `wanted` half-precision node compute in float32 and round its result. Also gives those nodes."""
    graph = graph.clone()
    changed = [
        node
        for node in graph.graph
        if wanted(node) and any(value is not None and value.dtype in HALF_TYPES for value in node.inputs)
    ]
    for node in changed:
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALF_TYPES:
                cast = cast_node(value, ir.DataType.FLOAT, f"{node.name}/in{position}", node)
                node.prepend(cast)
                node.replace_input_with(position, cast.outputs[0])
        for position, value in enumerate(node.outputs):
            if value.dtype is not None and value.dtype in HALF_TYPES:
                _round_result(value, value.dtype, f"{node.name}/out{position}", node)
    return graph, changed


def _round_result(value: Value, dtype: ir.DataType, name: str, node: Node) -> None:
    """Make `value` float32, and give its readers, under its name, a copy that is cast to `dtype`."""
    value.type = ir.TensorType(ir.DataType.FLOAT)
    if is_used(value):
        cast = cast_node(value, dtype, name, node)
        node.append(cast)
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, value)
        value.name, cast.outputs[0].name = name, name_of(value)


def cast_node(value: Value, dtype: ir.DataType, name: str, served: Node) -> Node:
    """A Cast, with the origin of the node that it serves."""
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    origin = dict(served.metadata_props)
    return ir.node("Cast", [value], {"to": dtype.value}, outputs=[result], name=name, metadata_props=origin)
