"""Pairing the tensors inside the graph with those inside another model: by name, by origin, or by value."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from convcheck.graph.model import Value, name_of
from convcheck.graph.origin import Origin, origin_of, source_name_of
from convcheck.locate.parts import Values
from convcheck.tensors import Array, is_float

_SKETCHED = 512
_SAME = 1e-4
"""A relative distance below which two tensors are taken to be one."""
_LEAST_LIKENESS = 0.5
_Move = tuple[int, int]
_MOVES: tuple[_Move, ...] = ((0, 0), (-1, 1), (1, -1))


@dataclass(frozen=True)
class Pair:
    other: str
    move: _Move
    """Of the other tensor's channel axis."""
    distance: float
    likeness: float
    """Their correlation."""
    by: Literal["name", "origin", "value"] = "value"

    def arranged(self, theirs: Values, like: Array) -> Array:
        array = theirs[self.other]
        return (np.moveaxis(array, *self.move) if array.ndim > 2 else array).reshape(like.shape).astype(like.dtype)

    @property
    def certainty(self) -> str:
        if self.by == "name":
            return "paired by name, which is sure"
        sureness = "likely" if self.by == "origin" or self.likeness > 0.99 else "a guess"
        return f"paired by {self.by}, with a correlation of {self.likeness:.3f}, which is {sureness}"


def align(values: Sequence[Value], ours: Values, theirs: Values, origins: Mapping[str, Origin]) -> dict[Value, Pair]:
    sketches: dict[object, list[tuple[str, _Move, Array]]] = {}
    for name, array in theirs.items():
        for move in _MOVES if array.ndim > 2 else _MOVES[:1]:
            moved = np.moveaxis(array, *move) if array.ndim > 2 else array
            sketches.setdefault(_kind(moved), []).append((name, move, _sketch(moved)))
    pairs: dict[Value, Pair] = {}
    loose: list[tuple[Value, Pair]] = []
    for value in values:
        array = ours[name_of(value)]
        candidates = sorted(_compared(_sketch(array), sketches.get(_kind(array), [])), key=lambda pair: pair.distance)
        if named := [pair for pair in candidates if pair.other == source_name_of(value)]:
            pairs[value] = replace(named[0], by="name")
        elif (
            is_float(array.dtype)
            and array.size > 1
            and candidates
            and candidates[0].distance < _SAME
            and candidates[0].likeness
        ):
            pairs[value] = candidates[0]
        elif is_float(array.dtype) and (node := value.producer()) is not None:
            module = origin_of(node).module
            for pair in candidates:
                if module and origins[pair.other].module == module:
                    loose.append((value, replace(pair, by="origin")))
                elif pair.likeness > _LEAST_LIKENESS:
                    loose.append((value, pair))
    taken = {pair.other for pair in pairs.values()}
    for value, pair in sorted(
        loose, key=lambda item: (item[1].by != "origin", -round(item[1].likeness, 4), item[1].distance)
    ):
        if value not in pairs and pair.other not in taken:
            pairs[value] = pair
            taken.add(pair.other)
    return {value: pairs[value] for value in values if value in pairs}


def _kind(array: Array) -> object:
    return tuple(size for size in array.shape if size != 1), is_float(array.dtype)


@functools.lru_cache(maxsize=256)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _SKETCHED else np.random.default_rng(0).integers(size, size=_SKETCHED)


def _sketch(array: Array) -> Array:
    return np.nan_to_num(array.flat[_places(array.size)].astype(np.float64), posinf=0, neginf=0)


def _compared(ours: Array, candidates: list[tuple[str, _Move, Array]]) -> Iterator[Pair]:
    if not candidates or not ours.size:
        return
    theirs = np.stack([sketch for *_, sketch in candidates])
    a, b = ours - ours.mean(), theirs - theirs.mean(1, keepdims=True)
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours))
        likenesses = np.nan_to_num((a * b).sum(1) / np.linalg.norm(a) / np.linalg.norm(b, axis=1))
    for (name, move, _), distance, likeness in zip(candidates, distances, likenesses, strict=True):
        yield Pair(name, move, float(distance), float(likeness))
