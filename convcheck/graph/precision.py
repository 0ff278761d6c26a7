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

_CAST_COUNT = "convcheck.casts"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widen(graph: Graph) -> Graph:
    """Copy the graph, with float64 for every floating-point weight, cast, input and output."""
    graph = graph.clone()
    for scope in graph.graphs():
        results = [value for node in scope for value in node.outputs]
        for value in [*scope.inputs, *scope.initializers.values(), *results]:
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
    """Check whether any input of the node has this dtype."""
    return any(value is not None and value.dtype == dtype for value in node.inputs)


def compute_in_float32(graph: Graph, wanted: Callable[[Node], bool]) -> tuple[Graph, list[Node]]:
    """Make each half-precision node that `wanted` selects compute in float32 and round its results.

    Return the new graph and the nodes that were changed.
    """
    graph = graph.clone()
    changed = [node for node in graph.graph if wanted(node) and _computes_in_half(node)]
    for node in changed:
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALF_TYPES:
                cast_input(node, position, ir.DataType.FLOAT)
        for value in node.outputs:
            if value.dtype is not None and value.dtype in HALF_TYPES:
                cast_result(value, ir.DataType.FLOAT, value.dtype)
    return graph, changed


def _computes_in_half(node: Node) -> bool:
    if node.op_type in ("Cast", "CastLike") or bodies(node):
        return False
    return any(reads_type(node, dtype) for dtype in HALF_TYPES)


def cast_input(node: Node, position: int, dtype: ir.DataType) -> None:
    """Insert a Cast to `dtype` before one input of the node, in place."""
    value = node.inputs[position]
    assert value is not None
    cast = _cast_node(value, dtype, f"in{position}", node)
    node.prepend(cast)
    node.replace_input_with(position, cast.outputs[0])


def cast_result(value: Value, computed: ir.DataType, cast_to: ir.DataType, for_output_only: bool = False) -> None:
    """Change the dtype of `value` to `computed`, and insert a Cast to `cast_to` after it, in place.

    The Cast's result takes over the value's name and its readers. With `for_output_only` it replaces only the graph
    output, and other nodes go on reading the value itself.
    """
    node = value.producer()
    assert node is not None and node.graph is not None
    value.type = ir.TensorType(computed)
    if not is_used(value):
        return
    cast = _cast_node(value, cast_to, f"out{value.index()}", node)
    node.append(cast)
    if for_output_only:
        node.graph.outputs[node.graph.outputs.index(value)] = cast.outputs[0]
    else:
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, value)
    original_name = name_of(value)
    value.name = cast.name
    cast.outputs[0].name = original_name


def _cast_node(value: Value, dtype: ir.DataType, suffix: str, served: Node) -> Node:
    """Make a Cast with the origin of the node that it serves. Its id is numbered, as passes may add several."""
    number = int(served.metadata_props.get(_CAST_COUNT, 0)) + 1
    served.metadata_props[_CAST_COUNT] = str(number)
    name = f"{served.name}/{suffix}_{number}"
    metadata = {key: text for key, text in served.metadata_props.items() if key != _CAST_COUNT}
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": dtype.value}, outputs=[result], name=name, metadata_props=metadata)
