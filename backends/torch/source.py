"""A graph as the source of an `nn.Module` that needs only torch and safetensors."""

import torch

from convcheck.codegen.spelling import indented
from convcheck.codegen.writer import ModuleSource
from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, Value, name_of
from convcheck.graph.weights import fold_around_weights
from convcheck.tensors import Tensors, to_array

from .arrays import to_tensor
from .binding import bind, resolved
from .definitions import definitions, imports
from .idioms import IDIOMS
from .writer import TorchWriter

_HEAD = '"""`load()` gives the model with its weights, in eval mode. Written by convcheck."""'
_LOAD = """def load(path: str | Path = Path(__file__).with_name("weights.safetensors")) -> Model:
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(load_file(path), assign=True)
    return model.eval()"""


def write_source(graph: Graph) -> ModuleSource:
    graph = fold_around_weights(graph, _evaluate)
    writer = TorchWriter(graph, IDIOMS)
    forward = writer.function("forward", graph.graph, "Tensor")
    initializer = ["def __init__(self) -> None:", *indented(["super().__init__()", *writer.fields])]
    model = "\n".join(["class Model(nn.Module):", *indented([*initializer, "", *forward])])
    body = "\n\n\n".join([model, _LOAD, *definitions(writer.called)])
    return ModuleSource(f"{_HEAD}\n\n{imports(body)}\n\n\n{body}\n", writer.weights)


def _evaluate(graph: Graph) -> Tensors:
    """One node, whose inputs are constants."""

    def read(value: Value) -> torch.Tensor:
        assert value.const_value is not None
        return to_tensor(value.const_value.numpy())

    node = graph.graph[0]
    bound = bind(node, graph)
    try:
        results = bound.function(
            *(resolved(argument, read) for argument in bound.arguments),
            **{name: resolved(argument, read) for name, argument in bound.keywords.items()},
        )
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise Unsupported(brief(error)) from error
    pairs = zip(node.outputs, results if bound.returns_tuple else [results], strict=False)
    return {name_of(value): to_array(result) for value, result in pairs}
