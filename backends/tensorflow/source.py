"""Writing a graph with fixed shapes as the source of a `tf.Module` that needs only TensorFlow and safetensors."""

from convcheck.codegen.spelling import call, indented
from convcheck.codegen.writer import ModuleSource
from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, input_specs, name_of

from . import convolution, elementwise, layout, matrices, normalization, reduction
from .writer import TensorFlowWriter

SOURCE_FILE = "tf_model.py"
WEIGHTS_FILE = "tf_weights.safetensors"
SAVED_MODEL_FOLDER = "saved_model"

_OPERATORS = {
    **convolution.OPERATORS,
    **elementwise.OPERATORS,
    **layout.OPERATORS,
    **matrices.OPERATORS,
    **normalization.OPERATORS,
    **reduction.OPERATORS,
}
_MODULE_TEMPLATE = '''"""`load()` returns the model with its weights. Written by convcheck."""

{imports}from pathlib import Path

import tensorflow as tf
from safetensors.numpy import load_file


class Model(tf.Module):
{methods}


def load(path: str | Path = Path(__file__).with_name("{weights}")) -> Model:
    return Model(load_file(path))
'''


def lacks(graph: Graph) -> dict[str, str]:
    """Try to write each node. Return the id of each that fails, with the reason."""
    writer = TensorFlowWriter(graph, _OPERATORS)
    # With a placeholder for every value, a node can be written even if its producer could not.
    writer.texts |= {value: "x" for node in graph.graph for value in node.outputs}
    writer.texts |= dict.fromkeys(graph.graph.inputs, "x")
    reasons = {}
    for node in graph.graph:
        try:
            writer.write_node(node)
        except Unsupported as error:
            reasons[name_of(node)] = str(error)
    return reasons


def write_source(graph: Graph) -> ModuleSource:
    """Return the text of a module that defines `Model` and `load`, with the model's weights."""
    writer = TensorFlowWriter(graph, _OPERATORS)
    method = writer.function("__call__", graph.graph, "tf.Tensor")
    specs = (
        call("tf.TensorSpec", str(list(spec.shape or ())), f"tf.{spec.dtype}", name=name)
        for spec, name in zip(input_specs(graph), writer.parameters, strict=True)
    )
    initializer = ["def __init__(self, weights: dict) -> None:", *indented(["super().__init__()", *writer.fields])]
    decorator = f"@tf.function(input_signature=[{', '.join(specs)}], autograph=False)"
    methods = "\n".join(indented([*initializer, "", decorator, *method]))
    uses_math = "math.inf" in methods or "math.nan" in methods
    imports = "import math\n" if uses_math else ""
    text = _MODULE_TEMPLATE.format(imports=imports, methods=methods, weights=WEIGHTS_FILE)
    return ModuleSource(text, writer.weights)
