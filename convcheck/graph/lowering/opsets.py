"""Converting a graph to another version of ONNX's operator set."""

import onnx
import onnx_ir as ir

from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph, Node, all_nodes, name_of, schema_of
from convcheck.graph.origin import Origin, inherit_parent, origin_of

# Weights with more elements than this are not serialized for the converter.
_LARGEST_SERIALIZED = 1024


def with_opset(graph: Graph, version: int) -> Graph | None:
    """Convert the graph to opset `version`. Return None if ONNX's converter cannot."""
    if _is_unchanged_since(graph, version):
        relabelled = graph.clone()
        relabelled.opset_imports[""] = version
        return relabelled
    converted = _run_converter(graph, version)
    if converted is None:
        return None
    return _finish_converted(converted, graph)


def _is_unchanged_since(graph: Graph, version: int) -> bool:
    """Check whether `version` is an earlier opset in which all of the graph's operators have the same definition."""
    if version > graph.opset_imports.get("", version):
        return False
    schemas = (schema_of(node, graph) for node in all_nodes(graph) if not node.domain)
    return all(schema is not None and schema.since_version <= version for schema in schemas)


def _run_converter(graph: Graph, version: int) -> Graph | None:
    # The converter takes one protobuf message, so large weights are passed as inputs and put back afterwards.
    stripped = graph.clone()
    weights = {
        name: value.const_value
        for name, value in stripped.graph.initializers.items()
        if value.const_value is not None and value.const_value.size > _LARGEST_SERIALIZED
    }
    stripped.graph.inputs.extend([stripped.graph.initializers.pop(name) for name in weights])
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(storage.to_proto(stripped), version))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    for value in [value for value in converted.graph.inputs if value.name in weights]:
        converted.graph.inputs.remove(value)
        value.const_value = weights[name_of(value)]
        converted.graph.register_initializer(value)
    converted.metadata_props.update(graph.metadata_props)
    return converted


def _finish_converted(converted: Graph, original: Graph) -> Graph:
    """Give an id, an origin and a parent to the nodes that the converter has added, which have no name or metadata."""
    by_id = {node.name: node for node in all_nodes(original)}
    by_output = {value.name: node for node in all_nodes(original) for value in node.outputs}

    def counterpart(node: Node) -> Node | None:
        """Find the original node with the same id or the same result."""
        return by_id.get(node.name) or by_output.get(node.outputs[0].name)

    def origin(node: Node) -> Origin:
        """Get the origin of the node that `node` serves, and name `node` after that one if it has no name."""
        served = counterpart(node)
        if served is None and (reader := _first_reader(node)) is not None:
            served = by_id.get(reader.name)
        if served is None:
            return Origin()
        if not node.name:
            node.name = served.name if node.outputs[0].name in by_output else f"{served.name}/converted"
        return origin_of(served)

    # Readers come first, so that a parent reaches every node in a chain of added nodes.
    for node in reversed(list(all_nodes(converted))):
        served = counterpart(node) or _first_reader(node)
        if served is not None:
            inherit_parent(node, served)
    return finish(converted, origin)


def _first_reader(node: Node) -> Node | None:
    return next(iter(node.successors()), None)
