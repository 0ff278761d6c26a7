"""The TensorFlow dialect of the source writer. It keeps maps channels-last from one layer to the next."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from convcheck.codegen.spelling import literal
from convcheck.codegen.writer import Weight, Writer
from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, Node, Value, constant, is_used, name_of, spec_of
from convcheck.graph.weights import is_trained
from convcheck.tensors import Array

Operator = Callable[..., str | Sequence[str]]
"""Gets the writer, the node's inputs and its attributes. Gives an expression for each result."""

_ATTRIBUTES = ("name", "name_scope", "variables", "trainable_variables", "non_trainable_variables", "submodules")


class Last(str):
    """An expression for a value whose second axis has been moved to the end."""


def shape(value: Value) -> tuple[int, ...]:
    if (sizes := spec_of(value).fixed_shape) is None:
        raise Unsupported("its shapes are not known before it runs")
    return sizes


def known(given: Value | Sequence[int] | None) -> list[int]:
    """Integers that are an input in newer opsets, and an attribute in older ones."""
    if not isinstance(given, Value):
        return list(given or ())
    if (array := constant(given)) is None:
        raise Unsupported("the tensorflow backend needs its parameters to be constants")
    return list(array.ravel().tolist())


def require(condition: object, form: str) -> None:
    if not condition:
        raise Unsupported(f"the tensorflow backend does not have {form}")


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class TensorFlowWriter(Writer):
    def __init__(self, graph: Graph, operators: Mapping[str, Operator]) -> None:
        super().__init__(graph, ["tf", "math", "Path", "Model", "load", "load_file"], (*_ATTRIBUTES, "signatures"))
        self.lasts: dict[Value, str] = {}
        self._operators = operators
        self._arranged: dict[tuple[Value, object], str] = {}

    def write_node(self, node: Node) -> None:
        operator = None if node.domain else self._operators.get(node.op_type)
        if operator is None:
            raise Unsupported("the tensorflow backend has no such operator")
        self.node, attributes = node, {name: attr.value for name, attr in node.attributes.items()}
        try:
            inspect.signature(operator).bind(self, *node.inputs, **attributes)
        except TypeError as error:
            raise Unsupported(f"the tensorflow backend does not have this form of it: {error}") from error
        found = operator(self, *node.inputs, **attributes)
        expressions = [found] if isinstance(found, str) else found
        require(not any(map(is_used, node.outputs[len(expressions) :])), "its further outputs")
        for value, expression in zip(node.outputs, expressions, strict=False):
            table = self.lasts if isinstance(expression, Last) else self.texts
            table[value] = self.variable(node, value, str(expression))

    @property
    def result(self) -> Value:
        return self.node.outputs[0]

    def text(self, value: Value) -> str:
        if value not in self.texts and value in self.lasts:
            rank = len(shape(value))
            self.texts[value] = self._moved(self.lasts[value], value, list(np.argsort(to_last(rank)).tolist()), True)
        return super().text(value)

    def last(self, value: Value, rank: int = 0) -> str:
        """The value with its channels last, as seen in a broadcast to `rank` axes."""
        sizes = (1,) * (rank - len(shape(value))) + shape(value)
        if value.const_value is not None:
            return self.arranged(value, ("last", sizes), lambda a: a.reshape(sizes).transpose(to_last(len(sizes))))
        if len(sizes) > len(shape(value)):
            return f"tf.transpose(tf.reshape({self.text(value)}, {list(sizes)}), {to_last(rank)})"
        if value not in self.lasts:
            self.lasts[value] = self._moved(self.text(value), value, to_last(len(sizes)), False)
        return self.lasts[value]

    def broadcast(self, *values: Value) -> tuple[list[str], type[str]]:
        """The operands of an operator that works element by element, and the kind of its result."""
        rank = len(shape(self.result))
        if not any(value in self.lasts and len(shape(value)) == rank for value in values):
            return self.operands(*values), str
        return self.operands(*values, text=lambda value: self.last(value, rank)), Last

    def field(self, value: Value) -> str:
        return self.arranged(value, None, np.asarray)

    def arranged(self, value: Value, key: object, arrange: Callable[[Array], Array], is_fixed: bool = False) -> str:
        """A field that holds a constant in another order. `key` tells the orders apart."""
        if value.const_value is None:
            raise Unsupported("the tensorflow backend needs its weights to be constants")
        if (value, key) not in self._arranged:
            name = self.field_names.fresh(name_of(value).removesuffix("/folded"))
            self.weights[name] = Weight(value.const_value, arrange)
            kind = "Variable" if is_trained(value) and not is_fixed else "constant"
            self.fields.append(f"self.{name} = tf.{kind}(weights[{literal(name)}])")
            self._arranged[value, key] = f"self.{name}"
        return self._arranged[value, key]

    def _moved(self, text: str, value: Value, order: list[int], is_plain: bool) -> str:
        sizes = shape(value)
        if sum(size > 1 for size in sizes[1:]) > 1:
            return self.body.assign(f"tf.transpose({text}, {order})")
        return self.body.assign(f"tf.reshape({text}, {list(sizes) if is_plain else [sizes[a] for a in order]})")
