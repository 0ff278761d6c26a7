"""Pinning dynamic dimensions, and folding what that makes constant."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from convcheck.errors import CheckStopped
from convcheck.graph.cut import cut
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import (
    Graph,
    Node,
    Value,
    attribute,
    bodies,
    constant,
    declares_true_shapes,
    fresh_name,
    name_of,
    reads,
    spec_of,
)
from convcheck.graph.types import infer_node
from convcheck.tensors import Array, Tensors, TensorSpec

Evaluate = Callable[[Graph], Tensors]
"""Runs a graph that has no inputs."""

# Folding these would turn a random draw into a constant, or a quantized model into a float one.
NEVER_FOLDED = frozenset(
    {
        "Bernoulli",
        "DequantizeLinear",
        "Dropout",
        "Multinomial",
        "QuantizeLinear",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
_LARGEST_EXPANSION = 1 << 20


def pin(
    graph: Graph,
    shapes: Mapping[str, tuple[int, ...]],
    evaluate: Evaluate,
    spares: Callable[[Node], bool] | None = None,
) -> Graph:
    """The graph for inputs of `shapes`, with shape arithmetic, constant nodes and constant branches folded.

    An input that is not in `shapes` keeps its dynamic dimensions. A node that `spares` names is not folded.
    """
    graph = graph.clone()
    top = graph.graph
    was_fixed = all(spec_of(value).fixed_shape is not None for value in top.inputs)
    for value in top.inputs:
        value.shape = ir.Shape(shapes[name_of(value)]) if value.name in shapes else value.shape
    for node in top:
        ranks = {value: len(value.shape) for value in node.outputs if value.shape is not None and not shapes}
        refresh_shapes(node, graph, trust_declared=was_fixed or (not shapes and declares_true_shapes(graph)))
        for value, rank in ranks.items():
            value.shape = ir.Shape([None] * rank) if value.shape is None else value.shape
        if (
            node.domain
            or (spares and spares(node))
            or (node.op_type == "Identity" and node.outputs[0].is_graph_output())
        ):
            continue
        if node.op_type == "If" and (condition := constant(node.inputs[0])) is not None:
            _take_branch(node, attribute(node, "then_branch" if condition.item() else "else_branch"), top)
            continue
        if node.op_type == "CastLike" and node.inputs[1] is not None and (like := node.inputs[1].dtype):
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", like.value)
        if (results := constant_results(node, graph, evaluate)) is not None:
            for value, array in results.items():
                _replace_by_constant(value, array, top)
    remove_dead_nodes(graph)
    return graph


def refresh_shapes(node: Node, graph: Graph, trust_declared: bool) -> None:
    """Shapes declared in a graph with dynamic inputs may be those of the exporter's example."""
    inferred = infer_node(node, graph)
    for value in node.outputs:
        kind, shape = inferred.get(value, (None, None))
        value.type = kind or value.type
        if not trust_declared or (shape is not None and shape.is_static()):
            value.shape = shape


def constant_results(node: Node, graph: Graph, evaluate: Evaluate) -> dict[Value, Array] | None:
    inputs = reads(node)
    outputs = [value for value in node.outputs if value.name]
    if node.op_type in ("Shape", "Size") and (shape := spec_of(inputs[0]).shape) is not None:
        sizes = TensorSpec("", shape[attribute(node, "start") : attribute(node, "end")]).fixed_shape
        if sizes is not None:
            return {outputs[0]: np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)}
    if node.op_type == "Identity" and (array := constant(inputs[0])) is not None:
        return {outputs[0]: array}
    if node.op_type == "Transpose" and (array := constant(inputs[0])) is not None:  # A view costs no memory.
        return {outputs[0]: array.transpose(attribute(node, "perm"))}
    if node.op_type in NEVER_FOLDED or bodies(node) or any(value.const_value is None for value in inputs):
        return None
    if not all(isinstance(value.type, ir.TensorType) for value in outputs):
        return None
    if _elements(outputs) > max(_elements(inputs), _LARGEST_EXPANSION):
        return None
    try:
        results = evaluate(cut(graph, [node], outputs))
    except CheckStopped:  # Left in the graph, the node is the backend's to build or to refuse.
        return None
    return {value: results[name_of(value)] for value in outputs}


def _elements(values: list[Value]) -> int:
    return sum(math.prod(spec_of(value).fixed_shape or ()) for value in values)


def _replace_by_constant(value: Value, array: Array, top: ir.Graph) -> None:
    node = value.producer()
    assert node is not None
    tensor = ir.tensor(array)
    weight = ir.val(
        fresh_name(f"{value.name}/folded", top.initializers), tensor.dtype, ir.Shape(array.shape), const_value=tensor
    )
    top.register_initializer(weight)
    _forward(weight, value, node, top)


def _take_branch(node: Node, branch: ir.Graph, top: ir.Graph) -> None:
    """Move the branch's nodes behind `node`, where the walk over the graph meets them next."""
    results, inner = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for weight in list(branch.initializers.values()):
        del branch.initializers[name_of(weight)]
        top.register_initializer(weight)
    branch.remove(inner)
    for result, value in zip(results, node.outputs, strict=True):
        _forward(result, value, node, top)
    top.insert_after(node, inner)


def _forward(result: Value, value: Value, node: Node, top: ir.Graph) -> None:
    """Let `result` stand for `value`, an output of `node`. A graph output keeps its name through an Identity."""
    if value.is_graph_output():
        copy = ir.Value(name=value.name, type=result.type or value.type, shape=result.shape)
        name = f"{node.name}/{value.index()}"
        identity = ir.node("Identity", [result], outputs=[copy], name=name, metadata_props=node.metadata_props)
        top.append(identity)
        top.outputs[top.outputs.index(value)] = copy
    value.replace_all_uses_with(result)
