"""Replacing an operator by its ONNX function body."""

from typing import Any

import onnx
import onnx_ir as ir

from convcheck.graph.lowering.contributed import contributed_body
from convcheck.graph.model import Graph, Node, schema_of
from convcheck.graph.types import type_proto

DOMAIN = "convcheck.lowered"


def function_body(node: Node, graph: Graph) -> onnx.FunctionProto | None:
    """Get the function that defines the node's operator. Return None if there is none that fits this node."""
    if node.domain:
        return contributed_body(node, graph.opset_imports.get("", 1))
    schema = schema_of(node, graph)
    if schema is None or any(value is not None and value.type is None for value in node.inputs):
        return None
    if not node.attributes.keys() <= schema.attributes.keys():  # The body would silently ignore unknown attributes.
        return None
    serialized = _serialized_body(node, schema, graph.opset_imports[node.domain])
    if not serialized:
        return None
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(serialized)
    defaults = [attr.default_value for attr in schema.attributes.values() if attr.default_value.name]
    has_default = {default.name for default in defaults}
    body.attribute[:] = [name for name in body.attribute if name not in has_default]
    body.attribute_proto.extend(defaults)
    return body


def _serialized_body(node: Node, schema: Any, opset: int) -> bytes:
    """Get the schema's newest function body for `opset`, or b"". ONNX's stubs for `OpSchema` lack these methods."""
    versions = [version for version in schema.function_opset_versions if version <= opset]
    if versions:
        return bytes(schema.get_function_with_opset_version(max(versions)))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if versions:
        call = ir.serde.serialize_node(node).SerializeToString()
        types = [b"" if value is None else type_proto(value).SerializeToString() for value in node.inputs]
        return bytes(schema.get_context_dependent_function_with_opset_version(max(versions), call, types))
    return b""


def replace_with_call(node: Node, body: onnx.FunctionProto, name: str, graph: Graph) -> None:
    """Replace `node` by a call of `body`, in place. Once inlined, its nodes get the node's origin and extend its id."""
    outputs = {inner: value for inner, value in zip(body.output, node.outputs, strict=False) if value.name}
    body.domain = DOMAIN
    body.name = name
    body.output[:] = list(outputs)
    for opset in body.opset_import:
        opset.version = graph.opset_imports.get(opset.domain, opset.version)
    function = ir.serde.deserialize_function(body)
    for position, inner in enumerate(function):
        inner.name = f"{node.name}/{position}"
    graph.functions[function.identifier()] = function
    graph.opset_imports[DOMAIN] = 1
    call = ir.Node(
        DOMAIN, name, node.inputs, node.attributes, num_outputs=len(outputs), metadata_props=node.metadata_props
    )
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], list(outputs.values()), call.outputs)
