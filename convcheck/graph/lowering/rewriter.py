"""Writing the nodes that take another's place."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, constant, detach, is_used, name_of, schema_of, spec_of
from convcheck.graph.pin import Evaluate, constant_results, refresh_shapes
from convcheck.tensors import Array

Rewrite = Callable[..., Value | Sequence[Value | None]]
"""Gets a `Rewriter`, the node's inputs, and its attributes by keyword. One that it does not name stops it."""


class Declined(Exception):
    """The rewrite does not apply to this node."""


def apply(rewrite: Rewrite, node: Node, graph: Graph, evaluate: Evaluate | None) -> bool:
    """In place. A rewrite that declines leaves dead nodes behind."""
    attributes = {name: attr.value for name, attr in node.attributes.items()}
    arguments = (Rewriter(node, graph, evaluate), *node.inputs)
    try:
        inspect.signature(rewrite).bind(*arguments, **attributes)
    except TypeError:
        return False
    try:
        found = rewrite(*arguments, **attributes)
    except Declined:
        return False
    results = dict(zip(node.outputs, [found] if isinstance(found, Value) else found, strict=False))
    wanted = [value for value in node.outputs if is_used(value)]
    if any(results.get(value) is None for value in wanted):
        return False
    for value in wanted:
        name = f"{node.name}/out{value.index()}"
        copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
        node.prepend(
            ir.node("Identity", [results[value]], outputs=[copy], name=name, metadata_props=dict(node.metadata_props))
        )
        value.replace_all_uses_with(copy, replace_graph_outputs=True)
    detach(node)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True


class Rewriter:
    """Calling it adds a node, which gets the origin of the old one and extends its id. Constants fold at once."""

    def __init__(self, node: Node, graph: Graph, evaluate: Evaluate | None) -> None:
        self.node, self._graph, self._evaluate = node, graph, evaluate
        self.count, self.opset = 0, graph.opset_imports.get("", 0)

    def __call__(self, operator: str, *inputs: Value | Array | float | None, **attributes: Any) -> Value:
        """A Python number takes the type of the last value among the inputs."""
        like = next((value.dtype for value in reversed(inputs) if isinstance(value, Value)), None)
        values = [
            x if x is None or isinstance(x, Value) else self.constant(x, None if isinstance(x, np.ndarray) else like)
            for x in inputs
        ]
        node = ir.node(operator, values, attributes, metadata_props=dict(self.node.metadata_props))
        schema = schema_of(node, self._graph)
        if schema is None or not attributes.keys() <= schema.attributes.keys():
            raise Declined  # The graph's opset is too old.
        return self.adopt(node)[0]

    def adopt(self, node: Node) -> list[Value]:
        """Add a node that was made elsewhere. Gives its results, which are constants if they can be."""
        node.name = self._name()
        for position, value in enumerate(node.outputs):
            value.name = value.name if value.name == "" else f"{node.name}:{position}"
        self.node.prepend(node)
        refresh_shapes(node, self._graph, trust_declared=False)
        folded = constant_results(node, self._graph, self._evaluate) if self._evaluate and not node.domain else None
        return [self.constant(folded[value]) if folded and value in folded else value for value in node.outputs]

    def constant(self, contents: Any, dtype: ir.DataType | None = None) -> Value:
        tensor = ir.tensor(np.asarray(contents, None if dtype is None else dtype.numpy()))
        value = ir.val(f"{self._name()}/folded", tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self._graph.graph.register_initializer(value)
        return value

    def take(self, x: Value, index: int | Sequence[int] | Array, axis: int = 0) -> Value:
        return self("Gather", x, np.asarray(index, np.int64), axis=axis)

    def reshape(self, x: Value, *sizes: int) -> Value:
        return self("Reshape", x, np.array(sizes, np.int64), **({"allowzero": 1} if 0 in sizes else {}))

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        sizes = list(shape(values[0]))
        sizes.insert(axis % (len(sizes) + 1), 1)
        return self("Concat", *(self.reshape(value, *sizes) for value in values), axis=axis)

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        if dtype is None:
            raise Declined
        return x if x.dtype == dtype else self("Cast", x, to=dtype.value)

    def reduce(self, operator: str, x: Value, axes: Sequence[int]) -> Value:
        """The reduced axes are kept."""
        schema = schema_of(ir.node(operator, []), self._graph)
        if schema is not None and "axes" in schema.attributes:
            return self(operator, x, axes=list(axes))
        return self(operator, x, np.array(axes, np.int64))

    def _name(self) -> str:
        self.count += 1
        return f"{name_of(self.node)}/{self.count}"


def shape(x: Value) -> tuple[int, ...]:
    if (sizes := spec_of(x).fixed_shape) is None:
        raise Declined
    return sizes


def known(x: Value | None) -> Array:
    if (array := constant(x)) is None:
        raise Declined
    return array
