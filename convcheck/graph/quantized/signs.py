"""Making symmetric uint8 signed. With a zero point of 128, it holds the very values of int8 with one of 0."""

import numpy as np
import onnx_ir as ir

from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import Graph, Node, Value, add_constant, constant, reads
from convcheck.graph.quantized.grid import zero_point_of

_MIDDLE = 128


def with_signed_types(graph: Graph) -> tuple[Graph, list[Node]]:
    """Return the new graph, and the DequantizeLinear nodes that now read int8."""
    graph = graph.clone()
    changed: list[Node] = []
    for steps in dict.fromkeys(reads(node)[0] for node in graph.graph if _is_symmetric(node, "DequantizeLinear")):
        readers = steps.consumers()
        quantizer = steps.producer()
        if steps.is_graph_output() or not all(_is_symmetric(reader, "DequantizeLinear") for reader in readers):
            continue
        if steps.const_value is not None and all(reader.inputs[2] is not steps for reader in readers):
            for reader in readers:
                reader.replace_input_with(0, _signed(steps, graph))
        elif quantizer is not None and _is_symmetric(quantizer, "QuantizeLinear"):
            quantizer.replace_input_with(2, _signed(reads(quantizer)[-1], graph))
            quantizer.attributes.pop("output_dtype", None)
            steps.type = ir.TensorType(ir.DataType.INT8)
        else:
            continue
        for reader in readers:
            reader.replace_input_with(2, _signed(reads(reader)[-1], graph))
        changed += readers
    remove_dead_nodes(graph)
    return graph, changed


def _is_symmetric(node: Node, operator: str) -> bool:
    zero = constant(zero_point_of(node)) if node.op_type == operator and not node.domain else None
    return zero is not None and zero.dtype == np.uint8 and bool((zero == _MIDDLE).all())


def _signed(value: Value, graph: Graph) -> Value:
    name = f"{value.name}/signed"
    if name not in graph.graph.initializers:
        array = np.asarray(np.asarray(constant(value), np.int16) - _MIDDLE, np.int8)
        add_constant(graph.graph, name, array)
    return graph.graph.initializers[name]
