"""Making a Relax module with TVM's own importers."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tvm
from tvm import relax, topi
from tvm.relax.frontend.onnx import onnx_frontend

from convcheck.codegen.spelling import Names
from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, Node, Value, all_nodes, borrowed, name_of, spec_of
from convcheck.graph.origin import describe
from convcheck.graph.partition import REGION_DOMAIN, REGION_OPERATOR

from .regions import function_name

# The importer goes by name alone, and by these names it means ONNX Runtime's operators.
_CONTRIBUTED = frozenset(
    {"Attention", "BiasGelu", "EmbedLayerNormalization", "FastGelu", "MatMulInteger16", "SkipLayerNormalization"}
)


_KNOWN = frozenset(
    {("com.microsoft" if name in _CONTRIBUTED else "", name) for name in onnx_frontend._get_convert_map()}
    | {("", "If"), ("com.microsoft", "Gelu"), (REGION_DOMAIN, REGION_OPERATOR)}
)
# The importer takes an Identity of a sequence for its first tensor, over which these would iterate for ever.
_OF_A_SEQUENCE = ("ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
# A trial import needs the values of shapes and tables, but not of weights.
_LARGEST_IN_A_TRIAL = 4096


def lacks(graph: Graph) -> dict[str, str]:
    """The importer tells which forms of an operator it takes only by raising, so this is a trial import."""
    reasons = {
        name_of(node): "TVM's ONNX importer has no such operator"
        for node in all_nodes(graph)
        if (node.domain, node.op_type) not in _KNOWN
    }
    # It prints each failure. What it cannot get past in the trial, the real import reports.
    with contextlib.redirect_stdout(None), contextlib.suppress(Unsupported):
        _Trial(graph, reasons).run()
    return reasons


@dataclass(frozen=True)
class Imported:
    module: tvm.IRModule
    names: dict[Any, str]
    """Of the constants that were the graph's."""
    labels: dict[str, tuple[str, ...]]
    """The id of the node that each variable of `main` serves, under the variable's name."""


def import_graph(graph: Graph) -> Imported:
    importer = _Importer(graph)
    module = importer.run()
    results = {importer._nodes.get(value.name): name_of(node) for node in graph.graph for value in node.outputs}
    labels, served = {}, ""
    for binding in reversed([binding for block in module["main"].body.blocks for binding in block.bindings]):
        served = results.get(binding.var) or results.get(binding.value, served)
        labels[binding.var.name] = (served,) * bool(served)
    return Imported(module, importer.names, labels)


class _Builder(relax.BlockBuilder):  # type: ignore[misc]
    """The importer writes Clip and Pad as finished kernels. As operators that mean the same, a pass can move them."""

    def emit_te(self, function: Any, *arguments: Any, **options: Any) -> Any:
        x, *rest = arguments
        if function in (topi.maximum, topi.minimum) and isinstance(rest[0], tvm.ir.Expr) and not options:
            bound = self.normalize(rest[0])
            if isinstance(bound.ty, relax.TensorType) and bound.ty.dtype == x.ty.dtype:
                return self.emit(getattr(relax.op, function.__name__)(x, bound))
        if function is topi.nn.pad and len(rest) == 3 and isinstance(rest[2], int | float) and rest[2] == 0:
            widths = [width for pair in zip(*rest[:2], strict=True) for width in pair]
            if len(widths) == 2 * x.ty.ndim and all(isinstance(width, int) and width >= 0 for width in widths):
                return self.emit(relax.op.nn.pad(x, widths))
        return super().emit_te(function, *arguments, **options)


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """The importer has no public way to add an operator, hence the private overrides."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(shape_dict={}, dtype_dict={})
        self.bb, self._graph = _Builder(), graph.clone()
        self._parameters = Names(["R", "T", "I", "cls"])
        self.names: dict[Any, str] = {}
        self._graph_nodes = {name_of(node): node for node in all_nodes(self._graph)}
        self._converting: Node | None = None

    def run(self) -> tvm.IRModule:
        top = self._graph.graph
        for node in self._graph_nodes.values():
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.INTS and not attr.value:  # The importer cannot parse an empty list.
                    del node.attributes[name]
        # The weights are handed over directly, which saves a copy and protobuf's limit on size.
        for value in list(top.initializers.values()):
            assert value.const_value is not None
            self._nodes[value.name] = self._weight(value.const_value)
            self.names[self._nodes[value.name]] = name_of(value)
            del top.initializers[name_of(value)]
        try:
            return self.from_onnx(ir.serde.serialize_graph(top), self._graph.opset_imports.get("", 1))
        except Exception as error:
            place = describe(self._converting) if self._converting else "the graph"
            raise Unsupported(f"TVM's ONNX importer cannot take {place}: {brief(error)}") from error

    def _weight(self, tensor: ir.TensorProtocol) -> Any:
        with borrowed(tensor) as array:
            return relax.const(tvm.runtime.tensor(array))

    def _sanitize_name(self, name: str) -> str:
        return self._parameters.fresh(name)

    def _check_for_unsupported_ops(self, graph: object) -> None:
        """`lacks` has done this."""

    def _convert_operator(self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int) -> Any:
        name = attrs["tvm_custom"]["name"]
        self._converting = self._graph_nodes[name]
        if op_name in _OF_A_SEQUENCE and isinstance(inputs[0].ty, relax.TensorType):
            raise Unsupported("the items of its sequence are not known")
        if self._converting.domain != REGION_DOMAIN:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        types = [_type_of(value) for value in self._converting.outputs]
        return self.bb.emit(relax.call_dps_packed(function_name(name), relax.Tuple(list(inputs)), types))


class _Trial(_Importer):
    """Goes on past each node that it cannot take, with unknown tensors for its results."""

    def __init__(self, graph: Graph, reasons: dict[str, str]) -> None:
        super().__init__(graph)
        self._reasons = reasons

    def _weight(self, tensor: ir.TensorProtocol) -> Any:
        if tensor.size <= _LARGEST_IN_A_TRIAL:
            return super()._weight(tensor)
        return relax.Var("weight", relax.TensorType(tensor.shape.numpy(), tensor.dtype.numpy().name))

    def _convert_operator(self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int) -> Any:
        node = self._graph_nodes[name := attrs["tvm_custom"]["name"]]
        if name not in self._reasons and node.domain != REGION_DOMAIN:
            try:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
                if len(node.outputs) == 1 or isinstance(result.ty, relax.TupleType):
                    return result
                self._reasons[name] = "TVM's ONNX importer gives only its first output"
            except Exception as error:
                self._reasons[name] = f"TVM's ONNX importer cannot take it: {brief(error, 200)}"
        unknowns = [relax.Var("unknown", _type_of(value)) for value in node.outputs]
        return unknowns[0] if len(unknowns) == 1 else self.bb.normalize(relax.Tuple(unknowns))


def _type_of(value: Value) -> Any:
    spec = spec_of(value)
    if spec.fixed_shape is None or spec.dtype is None:
        raise Unsupported(f"the shape of '{spec.name}' is not known")
    return relax.TensorType(spec.fixed_shape, spec.dtype)


def import_program(path: Path) -> tvm.IRModule:
    """`path` is an exported program that this run's torch frontend wrote."""
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    program = torch.export.load(path)
    try:
        return from_exported_program(program)
    except Exception as error:
        raise Unsupported(f"TVM's torch importer cannot take the model: {brief(error)}") from error
