"""Broadcasting before opset 7, which today's runtimes and ONNX's own converter get wrong."""

import onnx_ir as ir

from convcheck.graph.model import Graph, constant, spec_of

_FIRST_OPSET_WITH_NUMPY_BROADCASTING = 7


def with_channel_slopes(graph: Graph) -> Graph:
    """Reshape each old PRelu's flat slope, which has a value for each channel, so that it broadcasts along axis 1."""
    if graph.opset_imports.get("", _FIRST_OPSET_WITH_NUMPY_BROADCASTING) >= _FIRST_OPSET_WITH_NUMPY_BROADCASTING:
        return graph
    graph = graph.clone()
    for node in graph.graph:
        if node.op_type != "PRelu" or node.inputs[0] is None:
            continue
        slope = constant(node.inputs[1])
        rank = len(spec_of(node.inputs[0]).shape or ())
        if slope is not None and slope.ndim == 1 and slope.size > 1 and rank > 2:
            tensor = ir.tensor(slope.reshape(-1, *[1] * (rank - 2)))
            reshaped = ir.val(f"{node.name}/slope", tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            graph.graph.register_initializer(reshaped)
            node.replace_input_with(1, reshaped)
    return graph
