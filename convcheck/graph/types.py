"""Type and shape inference, a node at a time, so that it can go hand in hand with folding."""

import contextlib

import onnx
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, attribute, bodies, name_of, reads, schema_of

# Constants that decide shapes are short. Weights need not be serialized to be measured.
_LARGEST_SHAPE_CONSTANT = 1024


def infer_types(graph: Graph) -> None:
    """In place: fill in the types and shapes that the graph does not declare."""
    for scope in graph.graphs():
        for value in scope.initializers.values():
            if value.const_value is not None:
                value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
    _infer_scope(graph.graph, graph)


def _infer_scope(scope: ir.Graph, graph: Graph) -> None:
    for node in scope:
        for body in bodies(node):
            _infer_scope(body, graph)
        for value, (kind, shape) in infer_node(node, graph).items():
            value.type = value.type or kind
            value.shape = shape if value.shape is None else value.shape


def infer_node(node: Node, graph: Graph) -> dict[Value, tuple[ir.TypeProtocol | None, ir.Shape | None]]:
    """The type and shape of each output that ONNX can work out from the node's inputs."""
    schema = schema_of(node, graph)
    inputs = reads(node)
    if (like := _QUANTIZED_LIKE.get(node.op_type)) is not None and node.domain == "com.microsoft":
        model = node.inputs[like] if like < len(node.inputs) else None
        return {node.outputs[0]: (model.type if model is not None else ir.TensorType(ir.DataType.FLOAT), None)}
    if schema is None or any(value.type is None for value in inputs):
        return {}
    data = {
        name_of(value): onnx.numpy_helper.from_array(value.const_value.numpy())
        for value in inputs
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_CONSTANT
    }
    found: dict[str, onnx.TypeProto] = {}
    # Inference refuses some graphs that runtimes take. Whether this one runs is for them to say.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            {name_of(value): type_proto(value) for value in inputs},
            data,
            opset_imports=[onnx.helper.make_opsetid(*item) for item in graph.opset_imports.items()],
        )
    inferred = {
        value: (
            ir.serde.deserialize_type_proto_for_type(found[value.name]),
            ir.serde.deserialize_type_proto_for_shape(found[value.name]),
        )
        for value in node.outputs
        if value.name in found
    }
    if node.op_type in _KEEP_THEIR_SHAPE and not attribute(node, "training_mode"):
        inferred[node.outputs[0]] = (inputs[0].type, inputs[0].shape)
    return inferred


# ONNX defines these by a function body alone, which inference on a single node does not enter.
_KEEP_THEIR_SHAPE = frozenset({"GroupNormalization", "MeanVarianceNormalization"})


# ONNX has no schema for ONNX Runtime's quantized operators. Each result has the type of this input.
_QUANTIZED_LIKE = {"QGemm": 8, "QLinearConcat": 1} | dict.fromkeys(
    (
        f"QLinear{name}"
        for name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    ),
    0,
)


def type_proto(value: Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type
