"""The pass behind `:precision=`. It converts a float32 graph to another precision, and keeps its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.model import Graph, Node, Value, all_nodes, bodies, constant, schema_of, varying_nodes
from convcheck.graph.origin import count_operators, describe, inherit_parent
from convcheck.graph.plan import is_marked
from convcheck.graph.precision import FLOAT_TYPES, cast_input, cast_result, reads_type, widen

Precision = Literal["fp32", "fp16", "bf16", "tf32", "fp64", "int8"]

LOW_PRECISIONS = ("fp16", "bf16", "tf32")
TF32_EPS = 2.0**-10
TF32_EMULATION = "tf32 is emulated: the operands of products are rounded to its 10 bits"
HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
PRODUCT_OPERANDS: dict[str, int | None] = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose"), 2),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "Attention"), 3),
    "Einsum": None,
}
"""The operators that run on tensor cores, each with the number of inputs that it multiplies. None means all."""

_Parameter = onnx.defs.OpSchema.FormalParameter
_FLOAT = ir.DataType.FLOAT
_DOUBLE = ir.DataType.DOUBLE
_FIRST_OPSET_WITH_BFLOAT16 = 13
_PRECISION_MARK = "convcheck.precision"
# Multiplying by this and subtracting twice drops the last 13 of float32's 24 bits (Veltkamp's splitting).
_SPLITTER = np.float32(2**13 + 1)
# The floats that these operators read are types, counts and scales, not activations.
_NEVER_NARROWED = frozenset({"Cast", "CastLike", "Range", "OneHot", "QuantizeLinear", "DequantizeLinear"})
# Only the first input of these operators is an activation.
_FIRST_INPUT_ONLY = frozenset({"Resize", "Upsample", "Dropout"})


@dataclass(frozen=True)
class Narrowed:
    """The result of `with_precision`."""

    graph: Graph
    notes: tuple[str, ...] = ()
    beyond_range: tuple[str, ...] = ()
    """Descriptions of the constants that overflow in the new precision."""


def with_precision(graph: Graph, precision: Precision) -> Narrowed:
    """Convert the graph to compute in `precision`.

    Nodes that do not depend on the inputs' values stay as they are, and their results are cast.
    tf32 has no dtype, so for tf32 the products are only marked. See `emulate_tf32`.
    The nodes in branches and loops are only marked too, which tells the envelope that a port may have converted them.
    int8 needs calibration, so a graph gets its quantizers earlier, from `with_int8`.
    """
    if precision in ("fp32", "int8"):
        return Narrowed(graph)
    if precision == "fp64":
        return Narrowed(_in_float64(graph), ("computed in float64; its outputs are rounded to the model's types",))
    if precision == "bf16" and graph.opset_imports.get("", 0) < _FIRST_OPSET_WITH_BFLOAT16:
        graph = with_opset(graph, _FIRST_OPSET_WITH_BFLOAT16) or graph
    graph = graph.clone()
    nodes = [node for node in varying_nodes(graph) if reads_type(node, _FLOAT) and not is_marked(node, "float32")]
    inner_nodes = [
        inner
        for node in varying_nodes(graph)
        for body in bodies(node)
        for inner in body.all_nodes()
        if is_narrowed(inner) and reads_type(inner, _FLOAT) and not is_marked(node, "float32")
    ]
    if precision != "tf32":
        _mark(inner_nodes, precision)
        return _in_half(graph, nodes, HALVES[precision])
    _mark([node for node in (*nodes, *inner_nodes) if node.op_type in PRODUCT_OPERANDS], precision)
    return Narrowed(graph)


def _mark(nodes: list[Node], precision: Precision) -> None:
    for node in nodes:
        node.metadata_props[_PRECISION_MARK] = precision


def is_narrowed(node: Node) -> bool:
    """Check whether fp16 and bf16 would apply to the node."""
    return not node.domain and not bodies(node) and node.op_type not in _NEVER_NARROWED


def marked_precision(node: Node) -> str | None:
    """Get the precision that `with_precision` has marked the node with, in place of converting it."""
    return node.metadata_props.get(_PRECISION_MARK)


def emulate_tf32(graph: Graph) -> Graph:
    """Round the operands of each marked product to tf32's 10 bits, as a GPU does before it multiplies them."""
    graph = graph.clone()
    splitter = ir.val("tf32/splitter", _FLOAT, [], const_value=ir.tensor(np.asarray(_SPLITTER)))
    graph.graph.register_initializer(splitter)
    for node in [node for node in graph.graph if marked_precision(node) == "tf32"]:
        del node.metadata_props[_PRECISION_MARK]
        for position, x in enumerate(node.inputs[: PRODUCT_OPERANDS[node.op_type]]):
            assert x is not None
            scaled = _insert_before(node, f"in{position}/scaled", "Mul", x, splitter)
            excess = _insert_before(node, f"in{position}/excess", "Sub", scaled, x)
            rounded = _insert_before(node, f"in{position}", "Sub", scaled, excess)
            node.replace_input_with(position, rounded)
    remove_dead_nodes(graph)
    return graph


def _insert_before(node: Node, suffix: str, operator: str, a: Value, b: Value) -> Value:
    name = f"{node.name}/{suffix}"
    result = ir.Value(name=name, type=ir.TensorType(_FLOAT), shape=a.shape)
    node.prepend(ir.node(operator, [a, b], outputs=[result], name=name, metadata_props=dict(node.metadata_props)))
    return result


def _in_float64(graph: Graph) -> Graph:
    """Widen the graph, and add casts so that its inputs and outputs keep their types."""
    wide = widen(graph)
    for value, original in zip(list(wide.graph.inputs), graph.graph.inputs, strict=True):
        if original.dtype in FLOAT_TYPES and original.dtype != value.dtype:
            value.type = original.type
            _cast_input_to_float64(value, wide)
    for value, original in zip(list(wide.graph.outputs), graph.graph.outputs, strict=True):
        if original.dtype is not None and original.dtype in FLOAT_TYPES and original.dtype != value.dtype:
            cast_result(value, _DOUBLE, original.dtype, for_output_only=True)
    return wide


def _cast_input_to_float64(value: Value, graph: Graph) -> None:
    """Add one Cast for all readers of a graph input. It gets the parent of the first reader."""
    readers = set(value.consumers())
    copy = ir.Value(name=f"{value.name}/wide", type=ir.TensorType(_DOUBLE), shape=value.shape)
    value.replace_all_uses_with(copy)
    cast = ir.node("Cast", [value], {"to": _DOUBLE.value}, outputs=[copy], name=copy.name)
    first_reader = next((node for node in all_nodes(graph) if node in readers), None)
    if first_reader is not None:
        inherit_parent(cast, first_reader)
    graph.graph.insert_before(graph.graph[0], cast)


def _in_half(graph: Graph, nodes: list[Node], half: ir.DataType) -> Narrowed:
    """Put casts on both sides of each node, then remove the casts that undo each other. This changes `graph`."""
    left_in_float32 = []
    emulated = []
    overflows: dict[Value, str] = {}
    for node in nodes:
        schema = schema_of(node, graph)
        if schema is None or bodies(node):
            left_in_float32.append(node)
        elif node.op_type not in _NEVER_NARROWED:
            positions = _activation_positions(node, schema)
            overflows |= _overflowing_constants(node, positions, half)
            is_native = _narrow_node(node, schema, positions, half)
            if not is_native:
                emulated.append(node)
    _bypass_round_trips(graph, half)
    remove_dead_nodes(graph)

    notes = []
    if left_in_float32:
        notes.append(f"left in float32: {count_operators(left_in_float32)}")
    if emulated:
        notes.append(
            f"this opset has no {half.numpy().name} for {count_operators(emulated)}, "
            "which compute in float32 on rounded values"
        )
    return Narrowed(graph, tuple(notes), tuple(overflows.values()))


def _bypass_round_trips(graph: Graph, half: ir.DataType) -> None:
    """Where a value is cast from `half` to float32 and straight back, let the readers use the value itself."""
    for node in graph.graph:
        result = node.outputs[0]
        wide = _value_before_cast(result)
        if wide is None or wide.dtype != _FLOAT or result.dtype != half or result.is_graph_output():
            continue
        original = _value_before_cast(wide)
        if original is not None and original.dtype == half:
            result.replace_all_uses_with(original)


def _value_before_cast(value: Value) -> Value | None:
    """Get the input of the Cast that produces `value`. Return None if no Cast does."""
    node = value.producer()
    return node.inputs[0] if node is not None and node.op_type == "Cast" else None


def _parameter_at(parameters: Sequence[_Parameter], position: int) -> _Parameter:
    """Get a schema's parameter by position. A variadic last parameter covers all later positions."""
    return parameters[min(position, len(parameters) - 1)]


def _activation_positions(node: Node, schema: onnx.defs.OpSchema) -> list[int]:
    """List the positions of the float32 inputs that could be float16."""
    inputs = node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs
    floats = [position for position, value in enumerate(inputs) if value is not None and value.dtype == _FLOAT]
    return [position for position in floats if "tensor(float16)" in _parameter_at(schema.inputs, position).types]


def _narrow_node(node: Node, schema: onnx.defs.OpSchema, positions: list[int], half: ir.DataType) -> bool:
    """Cast the node's inputs to `half`, and its results back to float32. Return True if the operator takes `half`.

    If it does not, it computes in float32, and its inputs and results are only rounded to `half`.
    """
    parameters = [_parameter_at(schema.inputs, position) for position in positions]
    is_native = all(f"tensor({half.numpy().name})" in parameter.types for parameter in parameters)
    for position in positions:
        cast_input(node, position, half)
        if not is_native:
            cast_input(node, position, _FLOAT)
    type_variables = {parameter.type_str for parameter in parameters}
    for position, value in enumerate(node.outputs):
        if value.dtype == _FLOAT and _parameter_at(schema.outputs, position).type_str in type_variables:
            cast_result(value, half, _FLOAT)
            if not is_native:
                cast_result(value, _FLOAT, half)
    return is_native


def _overflowing_constants(node: Node, positions: list[int], half: ir.DataType) -> dict[Value, str]:
    """Describe each constant input at `positions` that holds a finite number too large for `half`."""
    limit = float(ml_dtypes.finfo(half.numpy()).max)
    overflows = {}
    for position in positions:
        value = node.inputs[position]
        array = constant(value)
        if value is None or array is None:
            continue
        finite = array[np.isfinite(array)]
        extreme = finite[np.abs(finite).argmax()] if finite.size else 0
        with np.errstate(over="ignore"):
            narrowed = np.float32(extreme).astype(half.numpy())
        if not np.isfinite(narrowed):
            overflows[value] = (
                f"'{value.name}', read by {describe(node)}, holds {extreme:.3g}, but the limit is {limit:.5g}"
            )
    return overflows
