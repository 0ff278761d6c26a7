"""sklearn-onnx ends a classifier with a ZipMap, which turns each row of probabilities into a dict by class."""

import numpy as np
import onnx
from onnx import helper

NOTE = "a ZipMap's output is compared as a tensor, with a column for each class in sorted order"


def remove_zip_maps(model: onnx.ModelProto) -> bool:
    """Make each such output a tensor, in place, since onnx-ir has no type for a map. Return whether there was one."""
    graph = model.graph
    nodes = [node for node in graph.node if node.op_type == "ZipMap"]
    maps = {node.output[0] for node in nodes}
    for node in nodes:
        classes = [label for attribute in node.attribute for label in (*attribute.ints, *attribute.strings)]
        order = f"{node.output[0]}/order"
        graph.initializer.append(onnx.numpy_helper.from_array(np.argsort(np.array(classes)), order))
        node.CopyFrom(helper.make_node("Gather", [node.input[0], order], node.output, node.name, axis=-1))
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in maps:
            maps.add(node.output[0])
    for value in (*graph.output, *graph.value_info):
        if value.name in maps:
            value.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    if nodes and not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    return bool(nodes)
