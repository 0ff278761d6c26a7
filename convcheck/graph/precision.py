"""Passes that widen the types in which a graph computes, and the casts that such passes add."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, all_nodes, attribute, bodies, is_used, name_of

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

_CASTS = "convcheck.casts"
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


def reads_type(node: Node, dtype: ir.DataType) -> bool:
    return any(value is not None and value.dtype == dtype for value in node.inputs)


def compute_in_float32(graph: Graph, wanted: Callable[[Node], bool]) -> tuple[Graph, list[Node]]:
    """Let each `wanted` half-precision node compute in float32 and round its result. Also gives those nodes."""
    graph = graph.clone()
    changed = [
        node
        for node in graph.graph
        if wanted(node)
        and node.op_type not in ("Cast", "CastLike")
        and not bodies(node)
        and any(reads_type(node, dtype) for dtype in HALF_TYPES)
    ]
    for node in changed:
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALF_TYPES:
                cast_input(node, position, ir.DataType.FLOAT)
        for value in node.outputs:
            if value.dtype is not None and value.dtype in HALF_TYPES:
                cast_result(value, ir.DataType.FLOAT, value.dtype)
    return graph, changed


def cast_input(node: Node, position: int, dtype: ir.DataType) -> None:
    """In place."""
    value = node.inputs[position]
    assert value is not None
    cast = _cast_node(value, dtype, f"in{position}", node)
    node.prepend(cast)
    node.replace_input_with(position, cast.outputs[0])


def cast_result(value: Value, computed: ir.DataType, given: ir.DataType, for_output_only: bool = False) -> None:
    """In place: make `value` of the type `computed`, and give its readers, under its name, a copy cast to `given`."""
    node = value.producer()
    assert node is not None and node.graph is not None
    value.type = ir.TensorType(computed)
    if not is_used(value):
        return
    cast = _cast_node(value, given, f"out{value.index()}", node)
    node.append(cast)
    if for_output_only:
        node.graph.outputs[node.graph.outputs.index(value)] = cast.outputs[0]
    else:
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, value)
    value.name, cast.outputs[0].name = cast.name, name_of(value)


def _cast_node(value: Value, dtype: ir.DataType, part: str, served: Node) -> Node:
    """A Cast with the origin of the node that it serves. Passes may put several in a row, so ids count them."""
    casts = int(served.metadata_props.get(_CASTS, 0)) + 1
    name, origin = f"{served.name}/{part}_{casts}", {k: v for k, v in served.metadata_props.items() if k != _CASTS}
    served.metadata_props[_CASTS] = str(casts)
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": dtype.value}, outputs=[result], name=name, metadata_props=origin)
