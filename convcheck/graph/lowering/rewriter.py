"""Applying a rewrite to a node, and the builder that rewrites use to add the replacement nodes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, constant, detach, is_used, name_of, schema_of, spec_of
from convcheck.graph.pin import Evaluate, constant_results, refresh_shapes
from convcheck.tensors import Array

Rewrite = Callable[..., Value | Sequence[Value | None]]
"""A function that adds the replacement for a node, and returns the new results.

It takes a `Rewriter`, the node's inputs, and its attributes by keyword. It is not applied to a node with an attribute
that it does not name.
"""


class Declined(Exception):
    """The rewrite does not apply to this node."""


def apply(rewrite: Rewrite, node: Node, graph: Graph, evaluate: Evaluate | None) -> bool:
    """Replace the node by its rewrite, in place. Return False if it does not apply, which may leave dead nodes."""
    attributes = {name: attr.value for name, attr in node.attributes.items()}
    arguments = (Rewriter(node, graph, evaluate), *node.inputs)
    try:
        inspect.signature(rewrite).bind(*arguments, **attributes)
    except TypeError:
        return False
    try:
        returned = rewrite(*arguments, **attributes)
    except Declined:
        return False
    if isinstance(returned, Value):
        returned = [returned]
    results = dict(zip(node.outputs, returned, strict=False))
    used_outputs = [value for value in node.outputs if is_used(value)]
    if any(results.get(value) is None for value in used_outputs):
        return False
    for value in used_outputs:
        name = f"{node.name}/out{value.index()}"
        copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
        metadata = dict(node.metadata_props)
        node.prepend(ir.node("Identity", [results[value]], outputs=[copy], name=name, metadata_props=metadata))
        value.replace_all_uses_with(copy, replace_graph_outputs=True)
    detach(node)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True


class Rewriter:
    """A builder for the nodes that replace `node`.

    Each new node gets the origin of the old one, and an id that extends the old id. Constants are folded at once.
    """

    def __init__(self, node: Node, graph: Graph, evaluate: Evaluate | None) -> None:
        self.node = node
        self.opset = graph.opset_imports.get("", 0)
        self.count = 0
        """The number of nodes and constants added so far."""
        self._graph = graph
        self._evaluate = evaluate

    def __call__(self, operator: str, *inputs: Value | Array | float | None, **attributes: Any) -> Value:
        """Add a node, and return its first result. A Python number gets the dtype of the last `Value` in `inputs`."""
        number_dtype = next((value.dtype for value in reversed(inputs) if isinstance(value, Value)), None)
        values = [self._as_value(x, number_dtype) for x in inputs]
        node = ir.node(operator, values, attributes, metadata_props=dict(self.node.metadata_props))
        schema = schema_of(node, self._graph)
        if schema is None or not attributes.keys() <= schema.attributes.keys():
            raise Declined  # The graph's opset is too old.
        return self.add_node(node)[0]

    def add_node(self, node: Node) -> list[Value]:
        """Add a node that the caller has made. Return its results, folded into constants where possible."""
        node.name = self._next_name()
        for position, value in enumerate(node.outputs):
            if value.name != "":  # "" is an optional output that is left out
                value.name = f"{node.name}:{position}"
        self.node.prepend(node)
        refresh_shapes(node, self._graph, trust_declared=False)
        if self._evaluate is None or node.domain:
            return list(node.outputs)
        folded = constant_results(node, self._graph, self._evaluate) or {}
        return [self.constant(folded[value]) if value in folded else value for value in node.outputs]

    def constant(self, contents: Any, dtype: ir.DataType | None = None) -> Value:
        numpy_dtype = None if dtype is None else dtype.numpy()
        tensor = ir.tensor(np.asarray(contents, numpy_dtype))
        value = ir.val(f"{self._next_name()}/folded", tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self._graph.graph.register_initializer(value)
        return value

    def take(self, x: Value, index: int | Sequence[int] | Array, axis: int = 0) -> Value:
        """Add a Gather at constant indices, like `np.take`."""
        return self("Gather", x, np.asarray(index, np.int64), axis=axis)

    def reshape(self, x: Value, *sizes: int) -> Value:
        attributes = {"allowzero": 1} if 0 in sizes else {}
        return self("Reshape", x, np.array(sizes, np.int64), **attributes)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        """Join the values along a new axis, like `np.stack`."""
        sizes = list(static_shape(values[0]))
        sizes.insert(axis % (len(sizes) + 1), 1)
        expanded = [self.reshape(value, *sizes) for value in values]
        return self("Concat", *expanded, axis=axis)

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        if dtype is None:
            raise Declined
        return x if x.dtype == dtype else self("Cast", x, to=dtype.value)

    def reduce(self, operator: str, x: Value, axes: Sequence[int]) -> Value:
        """Add a reduction that keeps the reduced axes. `axes` is an attribute or an input, as the opset requires."""
        schema = schema_of(ir.node(operator, []), self._graph)
        if schema is not None and "axes" in schema.attributes:
            return self(operator, x, axes=list(axes))
        return self(operator, x, np.array(axes, np.int64))

    def _as_value(self, x: Value | Array | float | None, number_dtype: ir.DataType | None) -> Value | None:
        if x is None or isinstance(x, Value):
            return x
        if isinstance(x, np.ndarray):
            return self.constant(x)
        return self.constant(x, number_dtype)

    def _next_name(self) -> str:
        self.count += 1
        return f"{name_of(self.node)}/{self.count}"


def static_shape(x: Value) -> tuple[int, ...]:
    """Get the value's shape, or decline the rewrite if it is dynamic."""
    if (sizes := spec_of(x).fixed_shape) is None:
        raise Declined
    return sizes


def static_value(x: Value | None) -> Array:
    """Get the value's contents, or decline the rewrite if it is not a constant."""
    if (array := constant(x)) is None:
        raise Declined
    return array


def along_axis(axis: int, rank: int) -> tuple[int, ...]:
    """Get the shape that makes a vector broadcast along `axis` of a tensor of this rank."""
    return (-1,) + (1,) * (rank - 1 - axis)
