"""What the writers of all dialects share: fields for the weights, variables for the values, and the layout."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck.codegen.body import Body, Variables
from convcheck.codegen.spelling import Names, indented, literal, remark
from convcheck.graph.model import Graph, Node, Value, borrowed, constant, input_specs, name_of, output_specs, spec_of
from convcheck.graph.origin import origin_of
from convcheck.graph.weights import is_trained
from convcheck.tensors import Array, show_shape

# A layer with such a name says nothing of what its result means.
_MERE_KIND = re.compile(
    r".*\d.*|.*(conv|norm|bn|dense|linear|fc|pool|relu|proj|act|drop|out|head|class|att|self|mlp).*|.{,1}|.{13,}"
)
_NUMBERS = ("float16", "bfloat16", "float32", "int32", "int64")


@dataclass(frozen=True)
class Weight:
    """Its contents are read only when they are needed, one weight at a time."""

    tensor: ir.TensorProtocol
    arrange: Callable[[Array], Array] = lambda array: array

    def copy(self) -> Array:
        with borrowed(self.tensor) as array:
            return np.array(self.arrange(array), order="C")


@dataclass(frozen=True)
class ModuleSource:
    text: str
    """Defines `Model`, which is called with the graph's inputs in order, and `load`."""
    weights: dict[str, Weight]


class Writer(ABC):
    def __init__(self, graph: Graph, reserved: Iterable[str], attributes: Iterable[str]) -> None:
        """`reserved` is the module's global names, and `attributes` is those of the model's base class."""
        self.graph = graph
        self.fields: list[str] = []
        self.weights: dict[str, Weight] = {}
        self.parameters: list[str] = []
        self.texts: dict[Value, str] = {}
        self.field_names, self.names = Names(attributes), Names(reserved)
        self._variables = Variables()
        self.body = Body(self._variables, self.names)
        self._sections = _sections(graph)

    @abstractmethod
    def write_node(self, node: Node) -> None:
        """Add its statements, and its results to `texts`."""

    @abstractmethod
    def field(self, value: Value) -> str:
        """Add a field for a constant, and give its expression."""

    def text(self, value: Value) -> str:
        if value not in self.texts:
            self.texts[value] = self.field(value)
        return self.texts[value]

    def operands(self, *values: Value, text: Callable[[Value], str] | None = None) -> list[str]:
        """For an operator that broadcasts: a single number beside a tensor of its type is written as a number."""
        numbers = [number_of(value) for value in values]
        ranks = [len(v.shape or ()) for v, number in zip(values, numbers, strict=True) if number is None]
        return [
            f"({literal(number)})"
            if number is not None and ranks and len(v.shape or ()) <= max(ranks)
            else (text or self.text)(v)
            for v, number in zip(values, numbers, strict=True)
        ]

    def variable(self, node: Node, value: Value, expression: str) -> str:
        """What stands for one of the node's results from now on."""
        if not expression.isidentifier():
            return self.body.assign(expression, self.hint(node, value))
        self._variables.hints[expression] = self.hint(node, value) or self._variables.hints.get(expression, "")
        return expression

    def hint(self, node: Node, value: Value) -> str:
        """A name for the value's variable, if there is one that says something."""
        if value.is_graph_output() and value.graph is self.graph.graph and len(self.graph.graph.outputs) > 1:
            return name_of(value)
        last = origin_of(node).module.rpartition(".")[2].lower()
        return last if node.op_type in ("Conv", "Gemm", "MatMul") and not _MERE_KIND.fullmatch(last) else ""

    def function(self, name: str, scope: ir.Graph, kind: str) -> list[str]:
        """The definition of the model's method, or of a function for a branch or loop body."""
        is_nested, outer = scope is not self.graph.graph, self.body
        self.body = Body(self._variables, self.names)
        self.texts |= {value: self._variables.new() for value in scope.inputs}
        parameters = {self.texts[value]: self.names.fresh(name_of(value)) for value in scope.inputs}
        for node in scope:
            self.body.section = self._sections.get(node, self.body.section)
            self.body.source = origin_of(node).source
            self.write_node(node)
        is_bare = len(scope.outputs) == 1 and not is_nested
        results = ", ".join(map(self.text, scope.outputs)) + "," * (not is_bare)
        lines = self.body.lines(parameters, results, is_nested)
        self.body, self.parameters = outer, list(parameters.values())
        arguments = ["self"] * (not is_nested) + [f"{parameter}: {kind}" for parameter in parameters.values()]
        header = f"def {name}({', '.join(arguments)}) -> {kind if is_bare else f'tuple[{kind}, ...]'}:"
        return [header, *indented(lines if is_nested else [*self._docstring(parameters.values()), *lines])]

    def _docstring(self, parameters: Iterable[str]) -> Iterator[str]:
        yield '"""Takes'
        for name, spec in zip(parameters, input_specs(self.graph), strict=True):
            yield f"    {name}: {remark(show_shape(spec.shape))} {spec.dtype}"
        yield "Returns"
        for spec in output_specs(self.graph):
            yield remark(f"    {spec.name}: {show_shape(_unnamed(spec.shape))} {spec.dtype or ''}")
        yield '"""'


def _unnamed(shape: tuple[int | str | None, ...] | None) -> list[int | str | None] | None:
    return None if shape is None else [None if str(size).startswith("unk__") else size for size in shape]


def number_of(value: Value) -> float | None:
    """float64 stays a tensor, since `literal` counts on float32's digits."""
    if value.const_value is None or value.const_value.size != 1 or is_trained(value):
        return None
    array, dtype = constant(value), spec_of(value).dtype
    if array is None or dtype not in _NUMBERS:
        return None
    return int(array.item()) if array.dtype.kind == "i" else float(array.item())


def _sections(graph: Graph) -> dict[Node, str]:
    """Each node's block: the shortest start of its module path that holds a screenful or less, or a numbered layer."""
    paths = {node: module.split(".") for node in graph.graph if (module := origin_of(node).module)}
    starts = Counter(tuple(path[: depth + 1]) for path in paths.values() for depth in range(len(path)))
    parents = {start[:-1] for start in starts}

    def block(path: list[str]) -> str:
        for depth in range(1, len(path) + 1):
            if starts[tuple(path[:depth])] <= 24 or (path[depth - 1].isdigit() and starts[tuple(path[:depth])] <= 120):
                break
        return ".".join(path[: depth if tuple(path[:depth]) in parents else depth - 1])

    return {node: block(path) for node, path in paths.items()}
