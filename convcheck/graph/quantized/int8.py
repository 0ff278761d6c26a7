"""The pass behind `precision=int8`. It places Q/DQ pairs as TensorRT wants them, and keeps every id and origin.

Types are signed and zero points are 0. An activation has one scale, and a weight one for each channel.
Biases stay floats.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck.errors import Unsupported
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.model import Graph, Node, Value, add_constant, attribute, constant, name_of, reads, varying_nodes
from convcheck.graph.pin import Evaluate, fold_node
from convcheck.graph.plan import is_marked
from convcheck.graph.quantized.ends import is_quantized
from convcheck.graph.quantized.grid import Grid
from convcheck.tensors import Array

Ranges = Mapping[str, float]
"""The magnitude at which each activation is clipped, by the tensor's name."""

INT8 = Grid(np.ones(()), np.zeros(()), -128, 127)
_FIRST_OPSET_WITH_CHANNELS = 13
_SERVES = "convcheck.quantizes_for"
_AFTER_A_PRODUCT = frozenset({"BatchNormalization", "Identity", "Dropout", "Transpose", "Reshape", "Add", "Mul", "Sub"})


@dataclass(frozen=True)
class Place:
    """An operand that gets a quantizer."""

    node: Node
    position: int
    channel_axis: int | None = None
    """That of a weight. None for an activation."""

    @property
    def value(self) -> Value:
        value = self.node.inputs[self.position]
        assert value is not None
        return value


def ready_for_int8(graph: Graph, evaluate: Evaluate) -> Graph:
    """Copy the graph in an opset that has scales for channels, with each weight as one constant."""
    if is_quantized(graph):
        raise Unsupported("the model is quantized already. Leave precision=int8 out")
    newer = graph.clone()
    if graph.opset_imports.get("", 0) < _FIRST_OPSET_WITH_CHANNELS:
        converted = with_opset(graph, _FIRST_OPSET_WITH_CHANNELS)
        if converted is None:
            raise Unsupported(
                f"int8 needs opset {_FIRST_OPSET_WITH_CHANNELS}. Export the model in that, or a later one"
            )
        newer = converted
    for node in newer.graph:
        if not node.domain and node.inputs and all(value.const_value is not None for value in reads(node)):
            fold_node(node, newer, evaluate)
    remove_dead_nodes(newer)
    if not any(places_in(newer)):
        raise Unsupported("it has no float32 convolution or linear layer to quantize")
    return newer


def places_in(graph: Graph) -> Iterator[Place]:
    depths: dict[Value, int] = {}
    for node in varying_nodes(graph):
        weight = _weight_of(node)
        depth = max((depths.get(value, 0) for value in reads(node)), default=0) + (weight is not None)
        depths |= dict.fromkeys(node.outputs, depth)
        if weight is not None:
            yield Place(node, 1 - weight.position)
            yield weight
        elif (position := _shortcut_of(node, depths)) is not None:
            yield Place(node, position)


def with_int8(graph: Graph, ranges: Ranges) -> Graph:
    """Quantize a graph from `ready_for_int8`, apart from the nodes that a plan keeps in float32."""
    graph = graph.clone()
    for place in list(places_in(graph)):
        if is_marked(place.node, "float32"):
            continue
        weight = constant(place.value)
        if weight is None:
            if place.value.name not in ranges:
                raise Unsupported(f"no calibration sample reached '{place.value.name}'. Give more with --calibration")
            largest = np.array(ranges[name_of(place.value)])
            scale = INT8.covering(-largest, largest).scale
            steps = _insert(place, "QuantizeLinear", place.value, scale, graph)
        else:
            others = tuple(axis for axis in range(weight.ndim) if axis != place.channel_axis)
            grid = INT8.covering(weight.min(others, keepdims=True), weight.max(others, keepdims=True))
            # A scale below the smallest normal float32 would be 0 on some devices.
            grid = Grid(np.maximum(grid.scale, 1e-30).astype(np.float32), grid.zero, grid.low, grid.high)
            scale = grid.scale.ravel()
            steps = _constant(place, "steps", grid.steps(weight).astype(np.int8), graph)
        place.node.replace_input_with(place.position, _insert(place, "DequantizeLinear", steps, scale, graph))
    remove_dead_nodes(graph)
    return graph


def served_by(quantizer: Node) -> str | None:
    """Get the id of the node that this pass has added a quantizer for."""
    return quantizer.metadata_props.get(_SERVES)


def _weight_of(node: Node) -> Place | None:
    if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    operands = [constant(value) for value in node.inputs[:2]]
    position = int(operands[0] is None)
    weight = operands[position]
    if weight is None or weight.dtype != np.float32 or weight.ndim < 2 or not np.isfinite(weight).all():
        return None
    if node.op_type.startswith("Conv"):
        return Place(node, 1, int(node.op_type == "ConvTranspose")) if position else None
    is_transposed = attribute(node, "transB" if position else "transA", 0)
    return Place(node, position, position ^ is_transposed) if weight.ndim == 2 else None


def _shortcut_of(node: Node, depths: Mapping[Value, int]) -> int | None:
    """Find the operand that a residual Add takes past a layer. The layer's kernel can then do the addition."""
    operands = reads(node)
    if node.op_type != "Add" or len(operands) != 2 or any(value.const_value is not None for value in operands):
        return None
    branch, shortcut = sorted(operands, key=lambda value: (depths.get(value, 0), _ends_a_layer(value) is not None))[
        ::-1
    ]
    product = _ends_a_layer(branch)
    if product is None or shortcut.dtype != ir.DataType.FLOAT or shortcut.shape != branch.shape:
        return None
    # A transformer normalizes the sum in floats, so no kernel would gain, and its stream has the largest outliers.
    is_normalized = any(_normalizes(reader) for reader in node.outputs[0].consumers())
    return None if is_normalized and product.op_type != "Conv" else operands.index(shortcut)


def _ends_a_layer(value: Value) -> Node | None:
    node = value.producer()
    if node is None or _weight_of(node) is not None:
        return node
    data = [operand for operand in reads(node) if operand.const_value is None]
    is_step = node.op_type in _AFTER_A_PRODUCT and (len(data) == 1 or node.op_type == "Reshape")
    return _ends_a_layer(data[0]) if is_step else None


def _normalizes(node: Node) -> bool:
    return node.op_type in ("LayerNormalization", "RMSNormalization", "ReduceMean", "Pow")


def _insert(place: Place, operator: str, value: Value, scale: Array, graph: Graph) -> Value:
    role = operator.removesuffix("Linear").lower()
    name = f"{place.node.name}/in{place.position}/{role}"
    parameters = [
        _constant(place, f"{role}/scale", scale.astype(np.float32), graph),
        _constant(place, f"{role}/zero", np.zeros(scale.shape, np.int8), graph),
    ]
    dtype = ir.DataType.INT8 if operator == "QuantizeLinear" else ir.DataType.FLOAT
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    attributes = {} if place.channel_axis is None else {"axis": place.channel_axis}
    metadata = {**place.node.metadata_props, _SERVES: name_of(place.node)}
    place.node.prepend(
        ir.node(operator, [value, *parameters], attributes, outputs=[result], name=name, metadata_props=metadata)
    )
    return result


def _constant(place: Place, role: str, array: Array, graph: Graph) -> Value:
    name = f"{place.node.name}/in{place.position}/{role}"
    return add_constant(graph.graph, name, np.asarray(array, order="C"))
