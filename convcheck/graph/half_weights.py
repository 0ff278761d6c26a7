"""Recognising the half-precision weights that two graphs have in common, whatever their names and layouts."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from convcheck.graph.model import Graph, Value, borrowed, name_of
from convcheck.graph.narrowing import HALVES

_REARRANGING = frozenset({"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze"})
_MIN_DISTINCT_VALUES = 8
"""A simpler constant can turn up in two graphs by chance, in places that do not correspond."""


@dataclass(frozen=True)
class HalfWeight:
    name: str
    digest: str
    """A digest of its rounded values, in any order."""
    readers: int


def half_weights(graph: Graph) -> tuple[HalfWeight, ...]:
    """List the weights that are stored in half precision, or cast to it."""
    casts = [node.outputs[0] for node in graph.graph if node.op_type == "Cast"]
    found = []
    for value in (*graph.graph.initializers.values(), *casts):
        if value.dtype in HALVES.values() and (digest := _digest(value)):
            found.append(HalfWeight(name_of(value), digest, len(value.uses())))
    return tuple(found)


def shared_digests(ours: Iterable[HalfWeight], theirs: Iterable[HalfWeight]) -> tuple[str, ...]:
    """Find the weights that both graphs read equally often. A tied weight may have been folded in one of its uses."""
    our_readers, their_readers = map(_readers_by_digest, (ours, theirs))
    return tuple(sorted(digest for digest, count in our_readers.items() if their_readers[digest] == count))


def _readers_by_digest(weights: Iterable[HalfWeight]) -> Counter[str]:
    return Counter(weight.digest for weight in weights for _ in range(weight.readers))


def _digest(value: Value) -> str | None:
    """Return None if the value is computed, or is too simple to be recognised."""
    cast = value.producer()
    weight = value if cast is None else cast.inputs[0]
    while weight is not None and (node := weight.producer()) is not None and node.op_type in _REARRANGING:
        weight = node.inputs[0]
    if weight is None or weight.const_value is None or value.dtype is None:
        return None
    with borrowed(weight.const_value) as array, np.errstate(over="ignore"):
        rounded = array.astype(value.dtype.numpy()).ravel()
    histogram = np.bincount(rounded.view(np.uint16))
    if np.count_nonzero(histogram) < _MIN_DISTINCT_VALUES or not np.isfinite(rounded).all():
        return None
    return hashlib.sha256(histogram.tobytes() + value.dtype.name.encode()).hexdigest()
