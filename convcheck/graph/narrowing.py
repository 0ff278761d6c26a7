"""`:precision=`: a float32 graph in another precision, with the inputs and outputs that it had."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.model import Graph, Node, Value, bodies, constant, name_of, schema_of, varying_nodes
from convcheck.graph.origin import count_operators, describe
from convcheck.graph.plan import is_marked
from convcheck.graph.precision import FLOAT_TYPES, cast_input, cast_result, reads_type, widen

Precision = Literal["fp32", "fp16", "bf16", "tf32", "fp64"]

LOW_PRECISIONS = ("fp16", "bf16", "tf32")
TF32_EPS = 2.0**-10
HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

_Formal = onnx.defs.OpSchema.FormalParameter
_FLOAT = ir.DataType.FLOAT
_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"})
_FIRST_OPSET_WITH_BFLOAT16 = 13
_TF32_MARK = "convcheck.tf32"
# Multiplying by this and subtracting twice drops the last 13 of float32's 24 bits (Veltkamp's splitting).
_SPLITTER = np.float32(2**13 + 1)
# The floats that these read are types, counts and scales, not activations. So are the later inputs of the others.
_LEFT_ALONE = frozenset({"Cast", "CastLike", "Range", "OneHot", "QuantizeLinear", "DequantizeLinear"})
_FIRST_INPUT_ONLY = frozenset({"Resize", "Upsample", "Dropout"})


@dataclass(frozen=True)
class Narrowed:
    graph: Graph
    notes: tuple[str, ...] = ()
    beyond_range: tuple[str, ...] = ()
    """Descriptions of the constants that the precision cannot hold."""


def with_precision(graph: Graph, precision: Precision) -> Narrowed:
    """Nodes that do not depend on the inputs' values stay as they are, and their results are cast.

    For tf32, which has no type of its own, the products are only marked. See `emulate_tf32`.
    """
    if precision == "fp32":
        return Narrowed(graph)
    if precision == "fp64":
        return Narrowed(_in_float64(graph), ("computed in float64; its outputs are rounded to the model's types",))
    if precision == "bf16" and graph.opset_imports.get("", 0) < _FIRST_OPSET_WITH_BFLOAT16:
        graph = with_opset(graph, _FIRST_OPSET_WITH_BFLOAT16) or graph
    graph = graph.clone()
    nodes = [node for node in varying_nodes(graph) if reads_type(node, _FLOAT) and not is_marked(node, "float32")]
    if precision != "tf32":
        return _in_half(graph, nodes, HALVES[precision])
    for node in nodes:
        if node.op_type in _PRODUCTS:
            node.metadata_props[_TF32_MARK] = "1"
    return Narrowed(graph)


def is_narrowed(node: Node) -> bool:
    """Whether a half precision would apply to it."""
    return not node.domain and not bodies(node) and node.op_type not in _LEFT_ALONE


def is_tf32(node: Node) -> bool:
    return _TF32_MARK in node.metadata_props


def emulate_tf32(graph: Graph) -> Graph:
    """Round the operands of each marked product to tf32's 10 bits, as a GPU does before it multiplies them."""
    graph = graph.clone()
    splitter = ir.val("tf32/splitter", _FLOAT, [], const_value=ir.tensor(np.asarray(_SPLITTER)))
    graph.graph.register_initializer(splitter)
    for node in [node for node in graph.graph if is_tf32(node)]:
        del node.metadata_props[_TF32_MARK]
        for position, x in enumerate(node.inputs if node.op_type == "Einsum" else node.inputs[:2]):
            assert x is not None
            scaled = _before(node, f"in{position}/scaled", "Mul", x, splitter)
            excess = _before(node, f"in{position}/excess", "Sub", scaled, x)
            node.replace_input_with(position, _before(node, f"in{position}", "Sub", scaled, excess))
    remove_dead_nodes(graph)
    return graph


def _before(node: Node, part: str, operator: str, a: Value, b: Value) -> Value:
    result = ir.Value(name=f"{node.name}/{part}", type=ir.TensorType(_FLOAT), shape=a.shape)
    node.prepend(
        ir.node(operator, [a, b], outputs=[result], name=result.name, metadata_props=dict(node.metadata_props))
    )
    return result


def _in_float64(graph: Graph) -> Graph:
    wide = widen(graph)
    for value, own in zip(list(wide.graph.inputs), graph.graph.inputs, strict=True):
        if own.dtype is not None and own.dtype in FLOAT_TYPES and own.dtype != value.dtype:
            value.type = own.type
            copy = ir.Value(name=f"{value.name}/wide", type=ir.TensorType(ir.DataType.DOUBLE), shape=value.shape)
            value.replace_all_uses_with(copy)
            cast = ir.node("Cast", [value], {"to": ir.DataType.DOUBLE.value}, outputs=[copy], name=copy.name)
            wide.graph.insert_before(wide.graph[0], cast)
    for value, own in zip(list(wide.graph.outputs), graph.graph.outputs, strict=True):
        if own.dtype is not None and own.dtype in FLOAT_TYPES and own.dtype != value.dtype:
            cast_result(value, ir.DataType.DOUBLE, own.dtype, for_output_only=True)
    return wide


def _in_half(graph: Graph, nodes: list[Node], half: ir.DataType) -> Narrowed:
    """Each node gets casts on both sides, and those that undo each other are then taken out."""
    rounded, kept = [], []
    beyond: dict[str, str] = {}
    for node in nodes:
        schema = schema_of(node, graph)
        if schema is None or bodies(node):
            kept.append(node)
        elif node.op_type not in _LEFT_ALONE:
            positions = _activations(node, schema)
            beyond |= dict(filter(None, (_beyond_range(node, position, half) for position in positions)))
            if not _narrow_node(node, schema, positions, half):
                rounded.append(node)
    for node in graph.graph:
        undone = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] is not None else None
        original = undone.inputs[0] if undone is not None and undone.op_type == "Cast" else None
        result = node.outputs[0]
        is_round_trip = original is not None and original.dtype == result.dtype == half
        if original is not None and is_round_trip and node.inputs[0].dtype == _FLOAT and not result.is_graph_output():  # type: ignore[union-attr]
            result.replace_all_uses_with(original)
    remove_dead_nodes(graph)
    name = half.numpy().name
    notes = [f"left in float32: {count_operators(kept)}"] * bool(kept)
    notes += [
        f"this opset has no {name} for {count_operators(rounded)}, which compute in float32 on rounded values"
    ] * bool(rounded)
    return Narrowed(graph, tuple(notes), tuple(beyond.values()))


def _formal(parameters: Sequence[_Formal], position: int) -> _Formal:
    return parameters[min(position, len(parameters) - 1)]


def _activations(node: Node, schema: onnx.defs.OpSchema) -> list[int]:
    return [
        position
        for position, value in enumerate(node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs)
        if value is not None and value.dtype == _FLOAT and "tensor(float16)" in _formal(schema.inputs, position).types
    ]


def _narrow_node(node: Node, schema: onnx.defs.OpSchema, positions: list[int], half: ir.DataType) -> bool:
    """Says whether the operator itself can take the type."""
    formals = [_formal(schema.inputs, position) for position in positions]
    is_native = all(f"tensor({half.numpy().name})" in formal.types for formal in formals)
    for position in positions:
        cast_input(node, position, half)
        if not is_native:
            cast_input(node, position, _FLOAT)
    for position, value in enumerate(node.outputs):
        if value.dtype == _FLOAT and _formal(schema.outputs, position).type_str in {f.type_str for f in formals}:
            cast_result(value, half, _FLOAT)
            if not is_native:
                cast_result(value, _FLOAT, half)
    return is_native


def _beyond_range(node: Node, position: int, half: ir.DataType) -> tuple[str, str] | None:
    value = node.inputs[position]
    array = constant(value)
    if value is None or array is None:
        return None
    finite = array[np.isfinite(array)]
    extreme = finite[np.abs(finite).argmax()] if finite.size else 0
    with np.errstate(over="ignore"):
        if np.isfinite(np.float32(extreme).astype(half.numpy())):
            return None
    largest = float(ml_dtypes.finfo(half.numpy()).max)
    words = f"'{value.name}', read by {describe(node)}, holds {extreme:.3g}, and {largest:.5g} is the most"
    return name_of(value), words
