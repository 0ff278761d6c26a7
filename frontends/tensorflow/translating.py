"""Translating through tf2onnx, with only those of its optimizers that leave weights and layers as they are."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tfonnx

from convcheck.graph.finish import finish
from convcheck.graph.lowering.rewriter import Rewriter, apply
from convcheck.graph.model import Graph, Value, all_nodes, attribute, name_of, reads
from convcheck.graph.origin import Origin, keep_source_name
from convcheck.graph.types import infer_types
from convcheck.plugins import Intermediate
from convcheck.tensors import Tensors

from .freezing import frozen
from .layers import scope_origin

_OPSET = 18
# The others fold BatchNorm into convolutions, and merge weights that happen to be equal.
_OPTIMIZERS = ("optimize_transpose", "fold_constants", "loop_optimizer", "global_pool_optimizer", "remove_identity")


def from_function(function: Any, inputs: list[str], outputs: list[str], origin: Callable[[str, str], Origin]) -> Graph:
    fed = [tensor.name for tensor in function.inputs[: len(inputs)]]
    fetched = [tensor.name for tensor in function.outputs]
    with tf.device("/cpu:0"):
        definition = frozen(function, fed, fetched)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
            return _convert(graph, inputs, outputs, origin, input_names=fed, output_names=fetched)


def inner_tensors(function: Any, inputs: Tensors, origin: Callable[[str, str], Origin]) -> list[Intermediate]:
    """Those of the frozen graph that tf2onnx reads, whose names it gives to the values."""
    fed = [tensor.name for tensor in function.inputs[: len(inputs)]]
    definition = frozen(function, fed, [tensor.name for tensor in function.outputs])
    whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
    made = (op for op in whole.graph.get_operations() if op.type not in ("Const", "Placeholder"))
    tensors = [tensor for op in made for tensor in op.outputs if tensor.dtype.is_floating and tensor.consumers()]
    results = whole.prune(fed, tensors)(*map(tf.constant, inputs.values()))
    return [
        Intermediate(t.name, origin(t.op.name, t.op.type), y.numpy()) for t, y in zip(tensors, results, strict=True)
    ]


def from_tflite(path: Path, inputs: dict[str, str], outputs: dict[str, str]) -> Graph:
    """Both map our names to those of the file's tensors."""
    tensors = {"input_names": list(inputs.values()), "output_names": list(outputs.values())}
    return _convert(None, list(inputs), list(outputs), scope_origin, tflite_path=str(path), **tensors)


def _convert(
    source: Any, inputs: Sequence[str], outputs: Sequence[str], origin: Callable[[str, str], Origin], **options: Any
) -> Graph:
    # An operator that it lacks stays in the graph under TensorFlow's name, and is then listed with all the others.
    converted = tfonnx.process_tf_graph(source, opset=_OPSET, continue_on_error=True, **options)
    chosen = {name: kind for name, kind in optimizer._get_optimizers().items() if name in _OPTIMIZERS}
    graph = ir.from_proto(optimizer.optimize_graph(converted, optimizers=chosen).make_model("tensorflow"))
    _restore_inputs(graph, options["input_names"], converted)
    origins = _origins(graph, origin)
    graph = finish(graph, lambda node: origins.get(node.name, Origin()), inputs, outputs)
    # It has no rule for these two, which are how Keras and TFLite write a GELU.
    for node in [node for node in all_nodes(graph) if node.op_type in ("Erfc", "TFL_GELU")]:
        infer_types(graph)  # What follows the last of them has had no types.
        apply(_erfc if node.op_type == "Erfc" else _gelu, node, graph, None)
    _cancel_transposes(graph)
    return finish(graph, lambda _: Origin())


def _cancel_transposes(graph: Graph) -> None:
    """It changes the layout around each layer, and leaves some changes that undo each other."""
    for node in [node for node in graph.graph if node.op_type == "Transpose"]:
        before = reads(node)[0].producer()
        if before is not None and before.op_type == "Transpose" and not node.outputs[0].is_graph_output():
            first, second = attribute(before, "perm"), attribute(node, "perm")
            if first and second and [first[axis] for axis in second] == sorted(first):
                node.outputs[0].replace_all_uses_with(reads(before)[0])


def _erfc(write: Rewriter, x: Value) -> Value:
    return write("Sub", 1.0, write("Erf", x))


def _gelu(write: Rewriter, x: Value, *, approximate: int = 0) -> Value:
    if approximate:
        cubic = write("Add", x, write("Mul", write("Mul", write("Mul", x, x), x), 0.044715))
        odd = write("Tanh", write("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        odd = write("Erf", write("Mul", x, math.sqrt(0.5)))
    return write("Mul", write("Mul", x, 0.5), write("Add", odd, 1.0))


def _restore_inputs(graph: Graph, names: list[str], converted: Any) -> None:
    """In our order, with those that nothing reads, and without the sizes' made-up names."""
    kept = {value.name: value for value in graph.graph.inputs}
    graph.graph.inputs.clear()
    for name in names:
        shape = converted.get_shape(name)
        value = kept.get(name) or ir.val(name, ir.DataType(converted.get_dtype(name)))
        value.shape = None if shape is None else ir.Shape([size if size >= 0 else None for size in shape])
        graph.graph.inputs.append(value)


def _origins(graph: Graph, origin: Callable[[str, str], Origin]) -> dict[str | None, Origin]:
    """Also renames each node after its origin, because tf2onnx numbers its own by a counter of the process."""
    found: dict[Any, Origin] = {}
    for node in all_nodes(graph):
        found[node] = origin(node.name or "", node.op_type)
        if not found[node].module and node.op_type in ("LSTM", "GRU", "RNN", "Loop", "GlobalAveragePool", "Conv"):
            neighbours = (value.name or "" for value in [*node.outputs, *filter(None, node.inputs)])
            found[node] = next((o for name in neighbours if (o := origin(name, node.op_type)).module), found[node])
    counts: dict[str, int] = {}
    for node, known in found.items():
        stem = "/".join(filter(None, [known.module, node.op_type]))
        counts[stem] = counts.get(stem, 0) + 1
        node.name = stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"
        for position, value in enumerate(node.outputs):
            keep_source_name(value)
            value.name = value.name and f"{node.name}:{position}"
        for position, value in enumerate(node.inputs):
            if value is not None and value.is_initializer() and not re.search(r"/weight\d+$", name_of(value)):
                value.name = f"{node.name}/weight{position}"
    return {node.name: known for node, known in found.items()}
