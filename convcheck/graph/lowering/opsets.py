"""The same graph in another version of ONNX's operator set."""

import onnx
import onnx_ir as ir

from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph, all_nodes, name_of, schema_of
from convcheck.graph.origin import Origin, inherit_parent, origin_of

_LARGEST_COPIED = 1024


def with_opset(graph: Graph, version: int) -> Graph | None:
    """None if ONNX's converter has no way there."""
    bare, own = graph.clone(), graph.opset_imports.get("", version)
    schemas = (schema_of(node, graph) for node in all_nodes(graph) if not node.domain)
    if version <= own and all(schema is not None and schema.since_version <= version for schema in schemas):
        bare.opset_imports[""] = version
        return bare
    # The converter takes a message, so the weights stay behind and stand as inputs meanwhile.
    weights = {
        n: v.const_value
        for n, v in bare.graph.initializers.items()
        if v.const_value is not None and v.const_value.size > _LARGEST_COPIED
    }
    bare.graph.inputs.extend([bare.graph.initializers.pop(name) for name in weights])
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(storage.to_proto(bare), version))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    for value in [value for value in converted.graph.inputs if value.name in weights]:
        converted.graph.inputs.remove(value)
        value.const_value = weights[name_of(value)]
        converted.graph.register_initializer(value)
    converted.metadata_props.update(graph.metadata_props)
    makers = {value.name: node for node in all_nodes(graph) for value in node.outputs}
    by_id = {node.name: node for node in all_nodes(graph)}

    def origin(node: ir.Node) -> Origin:
        """A node that the converter made serves the one whose result it computes, or its reader."""
        readers = (reader.name for reader in node.successors())
        served = by_id.get(node.name) or makers.get(node.outputs[0].name) or by_id.get(next(readers, None))
        if served is None:
            return Origin()
        if not node.name:
            node.name = served.name if node.outputs[0].name in makers else f"{served.name}/converted"
        inherit_parent(node, served)
        return origin_of(served)

    return finish(converted, origin)
