"""A graph with fixed shapes as the source of a `tf.Module` that needs only TensorFlow and safetensors."""

from convcheck.codegen.spelling import call, indented
from convcheck.codegen.writer import ModuleSource
from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, input_specs, name_of

from . import elements, layout, windows
from .writer import TensorFlowWriter

SOURCE, WEIGHTS, SAVED_MODEL = "tf_model.py", "tf_weights.safetensors", "saved_model"

_OPERATORS = elements.OPERATORS | layout.OPERATORS | windows.OPERATORS
_TEXT = '''"""`load()` gives the model with its weights. Written by convcheck."""

{imports}from pathlib import Path

import tensorflow as tf
from safetensors.numpy import load_file


class Model(tf.Module):
{methods}


def load(path: str | Path = Path(__file__).with_name("{weights}")) -> Model:
    return Model(load_file(path))
'''


def lacks(graph: Graph) -> dict[str, str]:
    writer, reasons = TensorFlowWriter(graph, _OPERATORS), {}
    writer.texts |= {value: "x" for node in graph.graph for value in node.outputs}
    writer.texts |= dict.fromkeys(graph.graph.inputs, "x")
    for node in graph.graph:
        try:
            writer.write_node(node)
        except Unsupported as error:
            reasons[name_of(node)] = str(error)
    return reasons


def write_source(graph: Graph) -> ModuleSource:
    writer = TensorFlowWriter(graph, _OPERATORS)
    method = writer.function("__call__", graph.graph, "tf.Tensor")
    specs = (
        call("tf.TensorSpec", str(list(spec.shape or ())), f"tf.{spec.dtype}", name=name)
        for spec, name in zip(input_specs(graph), writer.parameters, strict=True)
    )
    initializer = ["def __init__(self, weights: dict) -> None:", *indented(["super().__init__()", *writer.fields])]
    decorator = f"@tf.function(input_signature=[{', '.join(specs)}], autograph=False)"
    methods = "\n".join(indented([*initializer, "", decorator, *method]))
    text = _TEXT.format(
        imports="import math\n" * ("math.inf" in methods or "math.nan" in methods), methods=methods, weights=WEIGHTS
    )
    return ModuleSource(text, writer.weights)
