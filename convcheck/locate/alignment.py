"""Pairing the graph's intermediate tensors with those of another model: by name, by origin or by value."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from convcheck.graph.model import Value, name_of, reads
from convcheck.graph.origin import origin_of, source_name_of
from convcheck.locate.parts import Values
from convcheck.sources.loaded import Intermediates
from convcheck.tensors import Array, is_float

_SKETCH_SIZE = 512
"""The number of elements by which two tensors are compared."""
_SAME_DISTANCE = 1e-4
"""The relative distance below which two tensors are taken to be the same."""
_MIN_CORRELATION = 0.5
_LIKELY_CORRELATION = 0.99
_FUSIBLE = ("Add", "Mul", "BatchNormalization", "Relu", "Clip", "LeakyRelu", "Transpose", "Reshape", "Identity")
_FUSED_STEPS = 3

_AxisMove = tuple[int, int]
"""The source and destination of a channel axis, as for `numpy.moveaxis`."""
_NO_MOVE: _AxisMove = (0, 0)
_LAYOUT_MOVES: tuple[_AxisMove, ...] = (_NO_MOVE, (-1, 1), (1, -1))


@dataclass(frozen=True)
class Pair:
    """The other model's tensor that corresponds to one of the graph's."""

    other: str
    """Its name."""
    move: _AxisMove
    """What brings it into the graph's layout."""
    distance: float
    """The norm of their difference, relative to that of the graph's tensor."""
    correlation: float
    by: Literal["name", "origin", "value"] = "value"

    def converted(self, theirs: Values, like: Array) -> Array:
        """Get the other tensor in the layout, shape and type of the graph's tensor `like`."""
        return _moved(theirs[self.other], self.move).reshape(like.shape).astype(like.dtype)

    @property
    def certainty(self) -> str:
        """A phrase that says how the pair was found, and how far to trust it."""
        if self.by == "name":
            return "paired by name, which is sure"
        sureness = "likely" if self.by == "origin" or self.correlation > _LIKELY_CORRELATION else "a guess"
        return f"paired by {self.by}, with a correlation of {self.correlation:.3f}, which is {sureness}"


@dataclass(frozen=True)
class _Sketch:
    """A sample of the elements of one of the other model's tensors, in one layout."""

    name: str
    move: _AxisMove
    elements: Array


def align(values: Sequence[Value], ours: Values, theirs: Intermediates) -> dict[Value, Pair]:
    """Pair as many of `values` as possible. Those with the same name or the same values go first."""
    sketches = _sketches_by_signature(theirs.tensors)
    nearest = {value: _nearest_first(ours[name_of(value)], sketches) for value in values}
    pairs: dict[Value, Pair] = {}
    guesses: list[tuple[Value, Pair]] = []
    for value in values:
        array = ours[name_of(value)]
        if pair := _named_pair(value, nearest) or _equal_pair(array, nearest[value]):
            pairs[value] = pair
        elif is_float(array.dtype):
            plausible = _plausible_pairs(value, nearest[value], theirs)
            guesses += [(value, pair) for pair in plausible if not _suits_a_neighbour(value, pair, nearest)]
    taken = {pair.other for pair in pairs.values()}
    for value, pair in sorted(guesses, key=lambda guess: _rank(guess[1])):
        if value not in pairs and pair.other not in taken:
            pairs[value] = pair
            taken.add(pair.other)
    return {value: pairs[value] for value in values if value in pairs}


def _nearest_first(array: Array, sketches: dict[object, list[_Sketch]]) -> list[Pair]:
    return sorted(_compare(_sample_elements(array), sketches.get(_signature(array), [])), key=lambda p: p.distance)


def _named_pair(value: Value, nearest: Mapping[Value, Sequence[Pair]]) -> Pair | None:
    pair = next((pair for pair in nearest[value] if pair.other == source_name_of(value)), None)
    return None if pair is None or _suits_a_neighbour(value, pair, nearest) else replace(pair, by="name")


def _suits_a_neighbour(value: Value, pair: Pair, nearest: Mapping[Value, Sequence[Pair]]) -> bool:
    """Tell whether the other tensor is much nearer to one just before or after this, as beyond a bias or a ReLU.

    A converter that fuses those steps gives the result the name of any of them.
    """
    neighbours = {value}
    for _ in range(_FUSED_STEPS):
        nodes = [node for one in neighbours for node in (one.producer(), *one.consumers()) if node is not None]
        neighbours |= {one for node in nodes if node.op_type in _FUSIBLE for one in (*reads(node), *node.outputs)}
    rivals = (rival for one in neighbours - {value} for rival in nearest.get(one, ()) if rival.other == pair.other)
    return pair.distance > _SAME_DISTANCE and any(rival.distance < pair.distance / 4 for rival in rivals)


def _equal_pair(array: Array, nearest_first: Sequence[Pair]) -> Pair | None:
    """Find a tensor with the same values, unless those are all alike."""
    if not nearest_first or not is_float(array.dtype) or array.size <= 1:
        return None
    nearest = nearest_first[0]
    return nearest if nearest.distance < _SAME_DISTANCE and nearest.correlation else None


def _plausible_pairs(value: Value, candidates: Sequence[Pair], theirs: Intermediates) -> Iterator[Pair]:
    """Yield the tensors that come from a module of the same name, or that correlate with this one."""
    node = value.producer()
    if node is None:
        return
    module = origin_of(node).module
    for pair in candidates:
        if module and theirs.origins[pair.other].module == module:
            yield replace(pair, by="origin")
        elif pair.correlation > _MIN_CORRELATION:
            yield pair


def _rank(pair: Pair) -> tuple[bool, float, float]:
    """Make a sort key that puts the most trustworthy guess first."""
    return pair.by != "origin", -round(pair.correlation, 4), pair.distance


def _sketches_by_signature(tensors: Values) -> dict[object, list[_Sketch]]:
    sketches: dict[object, list[_Sketch]] = {}
    for name, array in tensors.items():
        for move in _LAYOUT_MOVES if array.ndim > 2 else (_NO_MOVE,):
            moved = _moved(array, move)
            sketches.setdefault(_signature(moved), []).append(_Sketch(name, move, _sample_elements(moved)))
    return sketches


def _moved(array: Array, move: _AxisMove) -> Array:
    return array if move == _NO_MOVE else np.moveaxis(array, *move)


def _signature(array: Array) -> object:
    """Make the key that two tensors must share to be compared. Axes of size 1 do not count."""
    return tuple(size for size in array.shape if size != 1), is_float(array.dtype)


@functools.lru_cache(maxsize=256)
def _sampled_indices(size: int) -> Array:
    return np.arange(size) if size <= _SKETCH_SIZE else np.random.default_rng(0).integers(size, size=_SKETCH_SIZE)


def _sample_elements(array: Array) -> Array:
    return np.nan_to_num(array.flat[_sampled_indices(array.size)].astype(np.float64), posinf=0, neginf=0)


def _compare(ours: Array, sketches: list[_Sketch]) -> Iterator[Pair]:
    """Compute the distance and correlation between our sampled elements and each sketch."""
    if not sketches or not ours.size:
        return
    theirs = np.stack([sketch.elements for sketch in sketches])
    ours_centred = ours - ours.mean()
    theirs_centred = theirs - theirs.mean(1, keepdims=True)
    with np.errstate(all="ignore"):
        distances = np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours)
        products = (ours_centred * theirs_centred).sum(1)
        correlations = products / np.linalg.norm(ours_centred) / np.linalg.norm(theirs_centred, axis=1)
    for sketch, distance, correlation in zip(
        sketches, np.nan_to_num(distances), np.nan_to_num(correlations), strict=True
    ):
        yield Pair(sketch.name, sketch.move, float(distance), float(correlation))
