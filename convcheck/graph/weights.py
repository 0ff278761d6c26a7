"""Which constants are trained weights, and folding a graph without losing track of them."""

import contextlib
from collections.abc import Collection

from convcheck.graph.model import Graph, Node, Value, name_of, reads
from convcheck.graph.pin import Evaluate, pin

_MARK = "convcheck.trained"
# A weight that goes through these is the same weight, arranged in another way.
_MOVES = frozenset({"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat"})


def mark_trained(graph: Graph, names: Collection[str]) -> None:
    """In place, for a frontend that knows which constants are parameters."""
    for name, value in graph.graph.initializers.items():
        value.metadata_props[_MARK] = "1" if name in names else "0"


def is_trained(value: Value | None) -> bool:
    """Unless the frontend has said, every floating-point constant of several elements counts."""
    if value is None or value.const_value is None:
        return False
    if _MARK in value.metadata_props:
        return value.metadata_props[_MARK] == "1"
    is_folded = name_of(value).endswith("/folded")
    return value.const_value.dtype.is_floating_point() and value.const_value.size > 1 and not is_folded


def fold_around_weights(graph: Graph, evaluate: Evaluate) -> Graph:
    """Constants are folded, but the result can still be trained as the source could: no weight is merged with
    another number, and none is split into two copies.
    """
    roots = {name: name for name, value in graph.graph.initializers.items() if is_trained(value)}

    def spares(node: Node) -> bool:
        data = node.inputs[:1] if node.op_type == "CastLike" else reads(node)
        weights = [v for v in data if v is not None and v.const_value is not None and _unfolded(v) in roots]
        if not weights or node.op_type in ("Shape", "Size"):
            return False
        is_tied = any(sum(user.op_type not in ("Shape", "Slice") for user in v.consumers()) > 1 for v in weights)
        is_matrix = node.op_type == "Transpose" and len(weights[0].shape or ()) == 2  # Writers read through it.
        if node.op_type not in _MOVES or is_tied or is_matrix:
            return True
        roots[name_of(node.outputs[0])] = roots[_unfolded(weights[0])]
        return False

    folded = pin(graph, {}, evaluate, spares)
    for value in list(folded.graph.initializers.values()):
        if (root := roots.get(_unfolded(value))) is not None:
            value.metadata_props[_MARK] = "1"
            with contextlib.suppress(ValueError):  # Another part of the weight has the name.
                value.name = root
    return folded


def _unfolded(value: Value) -> str:
    return name_of(value).removesuffix("/folded")
