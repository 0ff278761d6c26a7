"""One form for every quantized graph: float operators, with quantizers on some of their tensors.

Each quantizer of an activation is a QuantizeLinear, or a dynamic one, whose only reader is its own DequantizeLinear.
Each quantized weight is a float constant that lies on its grid.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck.errors import Unsupported
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.lowering.rewriter import apply
from convcheck.graph.model import Graph, Node, Value, add_constant, all_nodes, attribute, name_of, reads
from convcheck.graph.origin import describe, with_parents
from convcheck.graph.pin import Evaluate, pin
from convcheck.graph.quantized.ends import is_quantized_node
from convcheck.graph.quantized.grid import Grid, grid_of, zero_point_of
from convcheck.graph.quantized.kernels import Unpacker
from convcheck.graph.types import infer_types
from convcheck.tensors import Array

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_FIRST = (0,)
# These commute with dequantizing. Each has the positions of the inputs that hold steps, or None for all.
_COMMUTING: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Expand", "Tile", "MaxPool", "GlobalMaxPool"), _FIRST),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "ReduceMax", "ReduceMin", "Resize"), _FIRST),
    **dict.fromkeys(("Concat", "Clip", "Max", "Min")),
    "Pad": (0, 2),
    "Where": (1, 2),
}
_BLIND_TO_SCALE = ("Shape", "Size", "ArgMax", "ArgMin")


@dataclass(frozen=True, eq=False)
class Quantizer:
    """The quantizer of one activation."""

    node: Node
    dequantizer: Node
    grid: Grid | None
    """None if it is chosen anew for each sample."""

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def tensor(self) -> Value:
        return reads(self.node)[0]


@dataclass(frozen=True, eq=False)
class Misreading:
    """Steps that are dequantized on another grid than they were made on. That is a Mul and an Add in the form."""

    quantizer: Quantizer
    grid: Grid
    factor: Value
    offset: Value


@dataclass(frozen=True)
class Form:
    graph: Graph
    quantizers: list[Quantizer]
    weights: dict[str, Grid]
    """The grid of each quantized constant, by its name."""
    misreadings: list[Misreading]


def form_of(graph: Graph, evaluate: Evaluate) -> Form:
    """Raise `Unsupported` if the graph computes on whole numbers in a way that has no float counterpart."""
    graph = with_parents(graph)
    for node in graph.graph:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):  # ONNX Runtime has its own for older opsets.
            node.domain = ""
    graph = pin(graph, {}, evaluate)
    unpacker = Unpacker()
    for node in list(graph.graph):
        if (rewrite := unpacker.rewrite_for(node)) is not None:
            apply(rewrite, node, graph, None)
    remove_dead_nodes(graph)
    _hoist_dequantizers(graph)
    infer_types(graph)
    for node in [node for node in graph.graph if node.op_type == "DequantizeLinear"]:
        apply(unpacker.dequantized_constant, node, graph, None)
    remove_dead_nodes(graph)

    quantizers = []
    misreadings: list[Misreading] = []
    for node in [node for node in graph.graph if node.op_type in _QUANTIZERS]:
        quantizers.append(_paired(node, graph, misreadings))
    remove_dead_nodes(graph)
    _require_floats(graph, quantizers)
    infer_types(graph)
    quantizers = [quantizer for quantizer in quantizers if quantizer.dequantizer.graph is not None]
    weights = {name: grid for name, grid in unpacker.grids.items() if name in graph.graph.initializers}
    return Form(graph, quantizers, weights, misreadings)


def without_quantizers(form: Form, weights: dict[str, Array]) -> Graph:
    """Copy the graph with no quantizers, and with these values in the place of its constants."""
    graph = form.graph.clone()
    nodes = {node.name: node for node in graph.graph}
    for quantizer in form.quantizers:
        _make_copy_of(reads(nodes[quantizer.name])[0], nodes[quantizer.dequantizer.name])
    for name, array in weights.items():
        graph.graph.initializers[name].const_value = ir.tensor(array, name=name)
    remove_dead_nodes(graph)
    return graph


def _hoist_dequantizers(graph: Graph) -> None:
    """Move each DequantizeLinear up to the quantizer or the constant that its steps come from."""
    pending = [node for node in graph.graph if node.op_type == "DequantizeLinear"]
    while pending:
        node = pending.pop()
        steps = reads(node)[0]
        mover = steps.producer()
        scale = node.inputs[1]
        is_per_tensor = scale is not None and (scale.const_value is None or scale.const_value.size == 1)
        if mover is None or mover.op_type not in _COMMUTING or not (is_per_tensor or mover.op_type == "Identity"):
            continue
        inputs = list(mover.inputs)
        if mover.op_type == "Pad" and attribute(mover, "mode", "constant") == "constant":
            inputs += [None] * (3 - len(inputs))
            inputs[2] = inputs[2] or _constant(f"{node.name}/padding", np.zeros(()), steps.dtype, graph)
        for position in _COMMUTING[mover.op_type] or range(len(inputs)):
            if position < len(inputs) and inputs[position] is not None:
                pending.append(_copy(node, f"{node.name}/{position}", [inputs[position], *node.inputs[1:]], node))
                inputs[position] = pending[-1].outputs[0]
        moved = _copy(mover, f"{node.name}/moved", inputs, node).outputs[steps.index() or 0]
        _make_copy_of(moved, node)
    remove_dead_nodes(graph)


def _copy(model: Node, name: str, inputs: list[Value | None], before: Node) -> Node:
    outputs = [ir.Value(name=f"{name}:{position}") for position in range(len(model.outputs))]
    attributes = list(model.attributes.values())
    node = ir.Node("", model.op_type, inputs, attributes, outputs=outputs, name=name)
    node.metadata_props.update(model.metadata_props)
    before.prepend(node)
    return node


def _make_copy_of(value: Value, node: Node) -> None:
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, value)


def _constant(name: str, array: Array, dtype: ir.DataType | None, graph: Graph) -> Value:
    return add_constant(graph.graph, name, np.asarray(array, (dtype or ir.DataType.FLOAT).numpy()))


def _paired(node: Node, graph: Graph, misreadings: list[Misreading]) -> Quantizer:
    """Give a quantizer its own DequantizeLinear, and make all readers of its steps read that."""
    steps, data = node.outputs[0], reads(node)[0]
    readers = list(steps.consumers())
    is_dynamic = node.op_type == "DynamicQuantizeLinear"
    parameters = list(node.outputs[1:] if is_dynamic else node.inputs[1:])
    attributes = [one for one in node.attributes.values() if one.name in ("axis", "block_size")]
    real = ir.Value(name=f"{node.name}/real", type=data.type, shape=data.shape)
    dequantizer = ir.Node("", "DequantizeLinear", [steps, *parameters], attributes, outputs=[real], name=real.name)
    dequantizer.metadata_props.update(node.metadata_props)
    node.append(dequantizer)
    quantizer = Quantizer(node, dequantizer, None if is_dynamic else grid_of(node))
    for reader in readers:
        if reader.op_type in _BLIND_TO_SCALE:
            reader.replace_input_with(0, real)
        elif reader.op_type == "DequantizeLinear" and (read := _as_read(quantizer, reader, graph, misreadings)):
            _make_copy_of(read, reader)
    return quantizer


def _as_read(quantizer: Quantizer, reader: Node, graph: Graph, misreadings: list[Misreading]) -> Value | None:
    """Compute what a DequantizeLinear makes of a quantizer's steps. Return None if that cannot be told."""
    own = quantizer.dequantizer
    real = own.outputs[0]
    if (reader.inputs[1], zero_point_of(reader)) == (own.inputs[1], zero_point_of(own)):
        return real
    made, read = quantizer.grid, grid_of(reader)
    if made is None or read is None:
        return None
    if np.allclose(made.scale, read.scale, 1e-6, 0) and (made.zero == read.zero).all():
        return real
    factor = _constant(f"{reader.name}/factor", np.asarray(read.scale / made.scale), real.dtype, graph)
    offset = _constant(f"{reader.name}/offset", read.real(made.zero), real.dtype, graph)
    misreadings.append(Misreading(quantizer, read, factor, offset))
    for operator, operand in (("Mul", factor), ("Add", offset)):
        result = ir.Value(name=f"{operand.name}/applied")
        metadata = dict(reader.metadata_props)
        reader.prepend(ir.node(operator, [real, operand], outputs=[result], name=result.name, metadata_props=metadata))
        real = result
    return real


def _require_floats(graph: Graph, quantizers: list[Quantizer]) -> None:
    own = {node for quantizer in quantizers for node in (quantizer.node, quantizer.dequantizer)}
    steps = {quantizer.node.outputs[0] for quantizer in quantizers}
    for node in all_nodes(graph):
        if node not in own and (is_quantized_node(node) or not steps.isdisjoint(reads(node))):
            raise Unsupported(f"{describe(node)} computes on whole numbers in a way that is not understood")
    if any(value.is_graph_output() for value in steps):
        raise Unsupported("one of its outputs holds quantized numbers, where the source's holds no floats")
