"""Every use that this frontend makes of tf2onnx, all of which bypass the public `tf2onnx.convert`.

A new version of tf2onnx can move any of these names. tests/test_private_frontends.py checks each one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from tf2onnx import optimizer, tf_loader, tfonnx

from convcheck.graph.model import Graph

TENSORFLOW_NAME = "tensorflow_name"
"""The key in `meta` of the operation that a node stands for, if its own name does not tell."""

_OPSET = 18
# The other optimizers fold BatchNorm into convolutions, and merge weights that happen to be equal.
OPTIMIZERS = ("optimize_transpose", "fold_constants", "loop_optimizer", "global_pool_optimizer", "remove_identity")


def freeze(function: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Freeze a concrete function as tf2onnx does, with its workarounds for what TensorFlow cannot freeze."""
    return tf_loader.from_function(function, inputs, outputs)


def fix_frozen_gathers(graph_def: Any) -> Any:
    """Turn each ResourceGather that freezing has left in a subgraph into a Gather."""
    return tf_loader.fix_freezing_errors_part2(graph_def)


def run_grappler(graph_def: Any, inputs: list[str], outputs: list[str]) -> Any:
    return tf_loader.tf_optimize(inputs, outputs, graph_def)


def convert_graph(tf_graph: Any, inputs: list[str], outputs: list[str]) -> Graph:
    """Convert a frozen TensorFlow graph to ONNX. `inputs` and `outputs` name its tensors."""
    return _convert(tf_graph, inputs, outputs, tflite_path=None)


def convert_tflite(path: Path, inputs: list[str], outputs: list[str]) -> Graph:
    """Convert a .tflite file to ONNX. `inputs` and `outputs` name its tensors."""
    return _convert(None, inputs, outputs, tflite_path=str(path))


def _convert(tf_graph: Any, inputs: list[str], outputs: list[str], tflite_path: str | None) -> Graph:
    # With continue_on_error, an unsupported operator stays under TensorFlow's name, so all can be listed together.
    converted = tfonnx.process_tf_graph(
        tf_graph,
        opset=_OPSET,
        continue_on_error=True,
        input_names=inputs,
        output_names=outputs,
        tflite_path=tflite_path,
    )
    # A Resize is built with a name of its own. The Transpose after it has TensorFlow's, and may be optimized away.
    resizes = [node for node in converted.get_nodes() if node.type == "Resize"]
    names = {node.name: user.name for node in resizes for user in converted.find_output_consumers(node.output[0])}
    optimizers = {name: factory for name, factory in optimizer._get_optimizers().items() if name in OPTIMIZERS}
    graph: Graph = ir.from_proto(optimizer.optimize_graph(converted, optimizers=optimizers).make_model("tensorflow"))
    for node in graph.graph:
        if node.name in names:
            node.meta[TENSORFLOW_NAME] = names[node.name]
    _restore_inputs(graph, inputs, converted)
    return graph


def _restore_inputs(graph: Graph, names: Sequence[str], converted: Any) -> None:
    """Put the inputs in the order of `names`, add the unused ones, and drop tf2onnx's names for dynamic sizes."""
    used = {value.name: value for value in graph.graph.inputs}
    graph.graph.inputs.clear()
    for name in names:
        shape = converted.get_shape(name)
        value = used.get(name) or ir.val(name, ir.DataType(converted.get_dtype(name)))
        value.shape = None
        if shape is not None:
            value.shape = ir.Shape([size if size >= 0 else None for size in shape])
        graph.graph.inputs.append(value)
