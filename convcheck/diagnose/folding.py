"""Folding a source's batch normalizations into its convolutions, to hold it against a port whose converter has."""

import numpy as np

from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import Graph, Node, add_constant, attribute, constant, reads
from convcheck.tensors import Array


def folded_like(source: Graph, port: Graph) -> Graph:
    if any(node.op_type == "BatchNormalization" for node in port.graph):
        return source
    graph = source.clone()
    for norm in [node for node in graph.graph if node.op_type == "BatchNormalization"]:
        data = reads(norm)[0]
        conv = data.producer()
        if conv is None or conv.op_type != "Conv" or len(data.uses()) > 1 or data.is_graph_output():
            continue
        operands = [constant(value) for value in (*norm.inputs[1:], *filter(None, conv.inputs[1:]))]
        arrays = [array.astype(np.float64) for array in operands if array is not None]
        if len(arrays) < len(operands):
            continue
        scale, shift, mean, variance, weight, *bias = arrays
        factor = scale / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        _set_input(conv, 1, weight * factor.reshape(-1, *[1] * (weight.ndim - 1)), graph)
        _set_input(conv, 2, (sum(bias) - mean) * factor + shift, graph)
        norm.op_type = "Identity"
        norm.attributes.clear()
        norm.resize_inputs(1)
    remove_dead_nodes(graph)
    return graph


def _set_input(conv: Node, position: int, array: Array, graph: Graph) -> None:
    value = add_constant(graph.graph, f"{conv.name}/folded{position}", array.astype(np.float32))
    conv.resize_inputs(3)
    conv.replace_input_with(position, value)
