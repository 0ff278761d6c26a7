"""Writing a graph as the source of an `nn.Module` that needs only torch."""

import builtins
import keyword
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from convcheck.graph.model import Graph, Node, Value, fresh_name, is_used, name_of
from convcheck.graph.origin import origin_of
from convcheck.tensors import Array

from .arrays import DTYPES
from .binding import Unwrapped, bind
from .definitions import IMPORTED_NAMES, definitions, function_names, imports, inlined
from .operators.table import Function


@dataclass(frozen=True)
class ModuleSource:
    text: str
    """Defines `Model`, whose `forward` takes the graph's inputs in order and returns a tuple of its outputs."""
    weights: dict[str, Array]
    """The `state_dict` of `Model`."""


def write_source(graph: Graph) -> ModuleSource:
    writer = _Writer(graph)
    forward = writer.function("forward", graph.graph, first="self")
    fields = [f"self.{line}" for line in writer.fields]
    initializer = ["def __init__(self) -> None:", *_indented(["super().__init__()", *fields])]
    model = "\n".join(["class Model(nn.Module):", *_indented([*initializer, "", *forward])])
    body = "\n\n\n".join([*definitions(writer.called), model])
    return ModuleSource(f"{imports(body)}\n\n\n{body}\n", writer.weights)


class _Writer:
    """Text from the model reaches the source only as a cleaned identifier or comment, or through `repr`."""

    def __init__(self, graph: Graph) -> None:
        self.fields: list[str] = []
        self.weights: dict[str, Array] = {}
        self.called: list[Function] = []
        self._graph = graph
        self._names: dict[Value, str] = {}
        self._taken = {*keyword.kwlist, *dir(builtins), *dir(torch.nn.Module()), *IMPORTED_NAMES}
        self._taken |= {*function_names(), "self", "Model"}

    def function(self, name: str, scope: ir.Graph, first: str = "") -> list[str]:
        parameters = [f"{self._name(value)}: Tensor" for value in scope.inputs]
        lines = [line for node in scope for line in self._statement(node)]
        results = ", ".join(map(self._name, scope.outputs))
        lines.append(f"return ({results},)" if len(scope.outputs) == 1 else f"return {results}")
        header = f"def {name}({', '.join(filter(None, [first, *parameters]))}) -> tuple[Tensor, ...]:"
        return [header, *_indented(lines)]

    def _statement(self, node: Node) -> list[str]:
        call = bind(node, self._graph)
        lines: list[str] = []
        arguments = [self._expression(argument, node, lines) for argument in call.arguments]
        keywords = {name: self._expression(value, node, lines) for name, value in call.keywords.items()}
        expression = inlined(call.function, arguments, keywords)
        if expression is None:
            self.called.append(call.function)
            given = [*arguments, *(f"{name}={text}" for name, text in keywords.items())]
            expression = f"{call.function.__name__}({', '.join(given)})"
        targets = [self._name(value) if is_used(value) else "_" for value in node.outputs]
        origin = origin_of(node)
        remark = re.sub(r"[^\w .:/-]", "?", " ".join(filter(None, [origin.module, origin.source])))
        statement = f"{', '.join([*targets, '*_'] if call.returns_tuple else targets)} = {expression}"
        return [*lines, f"{statement}  # {remark}" if remark else statement]

    def _expression(self, argument: Any, node: Node, lines: list[str]) -> str:
        """A body's definition is added to `lines`."""
        if isinstance(argument, Value):
            return self._name(argument)
        if isinstance(argument, Unwrapped):
            tensor = self._name(argument.value)
            return f"{tensor}.reshape(-1).tolist()" if argument.is_list else f"{argument.kind.__name__}({tensor})"
        if isinstance(argument, ir.Graph):
            name = self._identifier(f"{node.name}_body")
            lines += self.function(name, argument)
            return name
        if isinstance(argument, np.ndarray):
            return self._field(f"{node.name}_value", ir.tensor(argument))
        return _literal(argument)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            name, tensor = name_of(value), value.const_value
            self._names[value] = self._identifier(name) if tensor is None else self._field(name, tensor)
        return self._names[value]

    def _field(self, wanted: str, tensor: ir.TensorProtocol) -> str:
        name = self._identifier(wanted)
        array = self.weights[name] = tensor.numpy()
        empty = f"torch.empty({array.shape}, dtype={DTYPES[tensor.dtype]})"
        is_parameter = tensor.dtype.is_floating_point() and array.ndim > 0
        self.fields.append(f"{name} = nn.{'Parameter' if is_parameter else 'Buffer'}({empty})")
        return f"self.{name}"

    def _identifier(self, wanted: str) -> str:
        cleaned = re.sub(r"[^a-zA-Z0-9]+", "_", wanted).strip("_")[-60:].lstrip("_")
        name = fresh_name(cleaned if cleaned[:1].isalpha() else f"v{cleaned}", self._taken)
        self._taken.add(name)
        return name


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return repr(value)


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
