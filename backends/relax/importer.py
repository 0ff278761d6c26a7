"""Making a Relax module with TVM's own importers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend
from tvm.relax.frontend.torch import from_exported_program

from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, Node, all_nodes, name_of, spec_of
from convcheck.graph.origin import describe
from convcheck.graph.partition import REGION_DOMAIN, REGION_OPERATOR

# The importer goes by name alone, and by these names it means ONNX Runtime's operators.
_CONTRIBUTED = frozenset(
    {"Attention", "BiasGelu", "EmbedLayerNormalization", "FastGelu", "MatMulInteger16", "SkipLayerNormalization"}
)


def lacks(graph: Graph) -> dict[str, str]:
    known = {("com.microsoft" if name in _CONTRIBUTED else "", name) for name in onnx_frontend._get_convert_map()}
    known |= {("", "If"), ("com.microsoft", "Gelu"), (REGION_DOMAIN, REGION_OPERATOR)}
    return {
        name_of(node): "TVM's ONNX importer has no such operator"
        for node in all_nodes(graph)
        if (node.domain, node.op_type) not in known
    }


def import_graph(graph: Graph, functions: Mapping[str, str]) -> tvm.IRModule:
    """`functions` names the packed function that each region's node calls."""
    graph = graph.clone()
    nodes = {name_of(node): node for node in all_nodes(graph)}
    for node in nodes.values():
        for name, attr in list(node.attributes.items()):
            if attr.type == ir.AttributeType.INTS and not attr.value:  # The importer cannot parse an empty list.
                del node.attributes[name]
    importer = _Importer(nodes, functions)
    # The weights are handed over directly, which saves a copy and protobuf's limit on size.
    for value in list(graph.graph.initializers.values()):
        assert value.const_value is not None
        importer._nodes[value.name] = relax.const(tvm.runtime.tensor(value.const_value.numpy()))
        del graph.graph.initializers[name_of(value)]
    try:
        return importer.from_onnx(ir.serde.serialize_graph(graph.graph), graph.opset_imports.get("", 1))
    except Exception as error:
        place = describe(importer.converting) if importer.converting else "the graph"
        raise Unsupported(f"TVM's ONNX importer cannot take {place}: {brief(error)}") from error


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """The importer has no public way to add an operator, hence the private overrides."""

    def __init__(self, nodes: Mapping[str, Node], functions: Mapping[str, str]) -> None:
        super().__init__(shape_dict={}, dtype_dict={})
        self.converting: Node | None = None
        self._graph_nodes = nodes
        self._functions = functions

    def _sanitize_name(self, name: str) -> str:
        return f"input_{self._num_input}"

    def _check_for_unsupported_ops(self, graph: object) -> None:
        """`lacks` has done this."""

    def _convert_operator(self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int) -> Any:
        name = attrs["tvm_custom"]["name"]
        self.converting = self._graph_nodes[name]
        if name not in self._functions:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        specs = map(spec_of, self.converting.outputs)
        types = [relax.TensorType(spec.fixed_shape, spec.dtype) for spec in specs]
        return self.bb.emit(relax.call_dps_packed(self._functions[name], relax.Tuple(list(inputs)), types))


def import_program(path: Path) -> tvm.IRModule:
    """`path` is an exported program that this run's torch frontend wrote."""
    program = torch.export.load(path)
    try:
        return from_exported_program(program)
    except Exception as error:
        raise Unsupported(f"TVM's torch importer cannot take the model: {brief(error)}") from error
