"""Which constants are trained weights, and folding a graph without losing track of them."""

import contextlib
from collections.abc import Collection

from convcheck.graph.model import Graph, Node, Value, name_of, reads
from convcheck.graph.pin import Evaluate, pin

_TRAINED_MARK = "convcheck.trained"
# The result of these operators is still the same weight, only rearranged.
_DATA_MOVEMENT = frozenset({"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat"})


def mark_trained(graph: Graph, names: Collection[str]) -> None:
    """Mark the constants in `names` as trained weights, and all others as not trained, in place."""
    for name, value in graph.graph.initializers.items():
        value.metadata_props[_TRAINED_MARK] = "1" if name in names else "0"


def is_trained(value: Value | None) -> bool:
    """Check whether the value is a trained weight.

    If the frontend has not called `mark_trained`, every floating-point constant with several elements counts as one,
    unless folding produced it.
    """
    if value is None or value.const_value is None:
        return False
    if _TRAINED_MARK in value.metadata_props:
        return value.metadata_props[_TRAINED_MARK] == "1"
    is_folded = name_of(value).endswith("/folded")
    return value.const_value.dtype.is_floating_point() and value.const_value.size > 1 and not is_folded


def fold_around_weights(graph: Graph, evaluate: Evaluate) -> Graph:
    """Fold constants, but keep the graph as trainable as the source was.

    No weight is merged with another number, and none is split into two copies.
    """
    # For each weight, and each rearranged form of one, the name of the original weight.
    originals = {name: name for name, value in graph.graph.initializers.items() if is_trained(value)}

    def is_weight(value: Value) -> bool:
        return value.const_value is not None and _name_before_folding(value) in originals

    def keep(node: Node) -> bool:
        inputs = node.inputs[:1] if node.op_type == "CastLike" else reads(node)
        weights = [value for value in inputs if value is not None and is_weight(value)]
        if not weights or node.op_type in ("Shape", "Size"):
            return False
        if node.op_type not in _DATA_MOVEMENT or any(map(_is_tied, weights)):
            return True
        if node.op_type == "Transpose" and len(weights[0].shape or ()) == 2:
            return True  # The source writers handle a transposed matrix themselves.
        originals[name_of(node.outputs[0])] = originals[_name_before_folding(weights[0])]
        return False

    folded = pin(graph, {}, evaluate, keep)
    for value in list(folded.graph.initializers.values()):
        original_name = originals.get(_name_before_folding(value))
        if original_name is not None:
            value.metadata_props[_TRAINED_MARK] = "1"
            with contextlib.suppress(ValueError):  # Another part of the weight has the name.
                value.name = original_name
    return folded


def _is_tied(weight: Value) -> bool:
    """Check whether several nodes use the whole weight."""
    users = [node for node in weight.consumers() if node.op_type not in ("Shape", "Slice")]
    return len(users) > 1


def _name_before_folding(value: Value) -> str:
    return name_of(value).removesuffix("/folded")
