"""Putting an operator's ONNX function body in its place."""

import onnx
import onnx_ir as ir

from convcheck.graph.lowering.contributed import contributed_body
from convcheck.graph.model import Graph, Node, schema_of
from convcheck.graph.types import type_proto

DOMAIN = "convcheck.lowered"


def function_body(node: Node, graph: Graph) -> onnx.FunctionProto | None:
    schema = schema_of(node, graph)
    if node.domain:
        return contributed_body(node, graph.opset_imports.get("", 1))
    if schema is None or any(value is not None and value.type is None for value in node.inputs):
        return None
    if not node.attributes.keys() <= schema.attributes.keys():  # The body would silently ignore the others.
        return None
    opset = graph.opset_imports[node.domain]
    types = [b"" if value is None else type_proto(value).SerializeToString() for value in node.inputs]
    plain = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    fitted = [v for v in schema.context_dependent_function_opset_versions if v <= opset]  # type: ignore[attr-defined]
    if plain:
        data = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    elif fitted:
        call = ir.serde.serialize_node(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(max(fitted), call, types)  # type: ignore[attr-defined]
    else:
        return None
    if not data:
        return None
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = [attr.default_value for attr in schema.attributes.values() if attr.default_value.name]
    names = {default.name for default in defaults}
    body.attribute[:] = [name for name in body.attribute if name not in names]
    body.attribute_proto.extend(defaults)
    return body


def call_body(node: Node, body: onnx.FunctionProto, name: str, graph: Graph) -> None:
    """Put a call of `body` in the place of `node`. Inlined, its nodes get the node's origin and extend its id."""
    wanted = {inner: value for inner, value in zip(body.output, node.outputs, strict=False) if value.name}
    body.domain, body.name, body.output[:] = DOMAIN, name, list(wanted)
    for opset in body.opset_import:
        opset.version = graph.opset_imports.get(opset.domain, opset.version)
    function = ir.serde.deserialize_function(body)
    for position, inner in enumerate(function):
        inner.name = f"{node.name}/{position}"
    graph.functions[function.identifier()] = function
    graph.opset_imports[DOMAIN] = 1
    call = ir.Node(
        DOMAIN, name, node.inputs, node.attributes, num_outputs=len(wanted), metadata_props=node.metadata_props
    )
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], list(wanted.values()), call.outputs)
