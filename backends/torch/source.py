"""Writing a graph as the source of an `nn.Module` that needs only torch and safetensors."""

import torch

from convcheck.codegen.spelling import indented
from convcheck.codegen.writer import ModuleSource
from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, Value, name_of
from convcheck.graph.weights import fold_around_weights
from convcheck.tensors import Tensors, to_array

from .arrays import to_tensor
from .binding import bind, resolve_argument
from .definitions import definitions_of, import_lines
from .idioms import IDIOMS
from .writer import TorchWriter

_MODULE_DOCSTRING = '"""`load()` returns the model with its weights, in eval mode. Written by convcheck."""'
_LOAD_FUNCTION = """def load(path: str | Path = Path(__file__).with_name("weights.safetensors")) -> Model:
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(load_file(path), assign=True)
    return model.eval()"""


def write_source(graph: Graph) -> ModuleSource:
    """Return the text of a module that defines `Model` and `load`, with the model's weights."""
    graph = fold_around_weights(graph, _evaluate_node)
    writer = TorchWriter(graph, IDIOMS)
    forward = writer.function("forward", graph.graph, "Tensor")
    initializer = ["def __init__(self) -> None:", *indented(["super().__init__()", *writer.fields])]
    model = "\n".join(["class Model(nn.Module):", *indented([*initializer, "", *forward])])
    body = "\n\n\n".join([model, _LOAD_FUNCTION, *definitions_of(writer.called_functions)])
    return ModuleSource(f"{_MODULE_DOCSTRING}\n\n{import_lines(body)}\n\n\n{body}\n", writer.weights)


def _evaluate_node(graph: Graph) -> Tensors:
    """Run a graph of one node whose inputs are constants, for constant folding."""

    def read(value: Value) -> torch.Tensor:
        assert value.const_value is not None
        return to_tensor(value.const_value.numpy())

    node = graph.graph[0]
    bound = bind(node, graph)
    try:
        results = bound.function(
            *(resolve_argument(argument, read) for argument in bound.arguments),
            **{name: resolve_argument(argument, read) for name, argument in bound.keywords.items()},
        )
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise Unsupported(brief(error)) from error
    if not bound.returns_tuple:
        results = [results]
    return {name_of(value): to_array(result) for value, result in zip(node.outputs, results, strict=False)}
