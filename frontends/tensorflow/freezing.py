"""A concrete function as a graph with its weights as constants, in the form that tf2onnx reads."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf2onnx import tf_loader

_PASSING = ("Identity", "Reshape", "Squeeze")
_ADDING = {"Add", "AddV2", "BiasAdd", "Sub"}


def frozen(function: Any, fed: list[str], fetched: list[str]) -> Any:
    """Grappler drops the addition of a bias that is still zero, and a converted model could then not train it.

    So it is shown a placeholder for each of those.
    """
    try:
        graph = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True).graph
    except ValueError:  # tf2onnx has a way round some of these.
        return tf_loader.from_function(function, fed, fetched)
    weights = {tensor.op.name for tensor in function.inputs[len(fed) :]}
    names = {op.name for op in graph.get_operations() if op.name in weights and _is_zero_bias(op)}
    definition, biases = tf_loader.fix_freezing_errors_part2(graph.as_graph_def(add_shapes=True)), {}
    for node in (node for node in definition.node if node.name in names):
        biases[node.name] = node.SerializeToString()
        node.op = "Placeholder"
        node.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
        del node.attr["value"]
    with tf.Graph().as_default():
        definition = tf_loader.tf_optimize(fed, fetched, definition)
    for node in (node for node in definition.node if node.name in biases):
        node.ParseFromString(biases[node.name])
    return definition


def _is_zero_bias(op: Any) -> bool:
    is_vector = op.type == "Const" and op.outputs[0].shape.rank == 1 and op.outputs[0].dtype.is_floating
    return is_vector and set(_users(op)) <= _ADDING and not tf.make_ndarray(op.get_attr("value")).any()


def _users(op: Any) -> Iterator[str]:
    for user in op.outputs[0].consumers():
        yield from _users(user) if user.type in _PASSING else [user.type]
