"""Type and shape inference, one node at a time, so that it can be interleaved with constant folding."""

import onnx
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, attribute, bodies, name_of, reads, schema_of

# Constants that determine shapes are short. Inference needs only the shape of larger ones, so they are not serialized.
_LARGEST_SHAPE_CONSTANT = 1024
# ONNX defines these by a function body alone, which inference on a single node does not enter.
_SHAPE_PRESERVING = frozenset({"GroupNormalization", "MeanVarianceNormalization"})
# ONNX has no schema for ONNX Runtime's quantized operators. Each result has the type of the input at this position.
_QUANTIZED_TYPE_INPUT = {
    "QGemm": 8,
    "QLinearConcat": 1,
    "QLinearAdd": 0,
    "QLinearMul": 0,
    "QLinearSigmoid": 0,
    "QLinearLeakyRelu": 0,
    "QLinearSoftmax": 0,
    "QLinearAveragePool": 0,
    "QLinearGlobalAveragePool": 0,
}


def infer_types(graph: Graph) -> None:
    """Fill in the types and shapes that the graph does not declare, in place."""
    for scope in graph.graphs():
        for value in scope.initializers.values():
            if value.const_value is not None:
                value.dtype = value.const_value.dtype
                value.shape = ir.Shape(value.const_value.shape.numpy())
    _infer_scope(graph.graph, graph)


def _infer_scope(scope: ir.Graph, graph: Graph) -> None:
    for node in scope:
        for body in bodies(node):
            _infer_scope(body, graph)
        for value, (value_type, shape) in infer_node(node, graph).items():
            value.type = value.type or value_type
            if value.shape is None:
                value.shape = shape


def infer_node(node: Node, graph: Graph) -> dict[Value, tuple[ir.TypeProtocol | None, ir.Shape | None]]:
    """Infer the type and shape of the node's outputs from its inputs. Leave out the outputs that ONNX cannot infer."""
    if node.domain == "com.microsoft" and node.op_type in _QUANTIZED_TYPE_INPUT:
        return {node.outputs[0]: (_quantized_result_type(node), None)}
    schema = schema_of(node, graph)
    inputs = reads(node)
    if schema is None or any(value.type is None for value in inputs):
        return {}
    protos = _run_onnx_inference(node, inputs, schema, graph)
    inferred = {}
    for value in node.outputs:
        if value.name in protos:
            value_type = ir.serde.deserialize_type_proto_for_type(protos[value.name])
            shape = ir.serde.deserialize_type_proto_for_shape(protos[value.name])
            inferred[value] = (value_type, shape)
    if node.op_type in _SHAPE_PRESERVING and not attribute(node, "training_mode"):
        inferred[node.outputs[0]] = (inputs[0].type, inputs[0].shape)
    return inferred


def _quantized_result_type(node: Node) -> ir.TypeProtocol | None:
    position = _QUANTIZED_TYPE_INPUT[node.op_type]
    value = node.inputs[position] if position < len(node.inputs) else None
    return ir.TensorType(ir.DataType.FLOAT) if value is None else value.type


def _run_onnx_inference(
    node: Node, inputs: list[Value], schema: onnx.defs.OpSchema, graph: Graph
) -> dict[str, onnx.TypeProto]:
    constants = {
        name_of(value): onnx.numpy_helper.from_array(value.const_value.numpy())
        for value in inputs
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_CONSTANT
    }
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            {name_of(value): type_proto(value) for value in inputs},
            constants,
            opset_imports=[onnx.helper.make_opsetid(*item) for item in graph.opset_imports.items()],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}  # Inference rejects some graphs that runtimes accept, so the runtime gets to decide.


def type_proto(value: Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type
