"""Finding one tensor's values in another, whose axes may be in another order, merged or split."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from convcheck.tensors import Array

Shape = tuple[int, ...]
_Key = TypeVar("_Key")

_MAX_AXES = 6
_SKETCH_SIZE = 64
_MASKED = 1e8


@dataclass(frozen=True)
class Layout:
    """A way to rearrange a tensor: give it the shape `split`, put its axes in `order`, and give it `shape`."""

    split: Shape
    order: Shape
    shape: Shape
    start: Shape = ()
    """The tensor's own shape, if that is not `split`."""

    def __call__(self, array: Array) -> Array:
        return array.reshape(self.split).transpose(self.order).reshape(self.shape)

    def sketch(self, array: Array) -> Array:
        """Pick the elements that `sketch_of` would from the rearranged tensor, without copying all of it."""
        return sketch_of(array.reshape(self.split).transpose(self.order))

    @property
    def only_moves_axes(self) -> bool:
        return tuple(self.split[axis] for axis in self.order) == squeezed(self.shape)

    @property
    def unlikeliness(self) -> int:
        """Rank it: moving axes is the likeliest, then merging them, then splitting them, and then anything else."""
        moved = (self.split[axis] for axis in self.order)
        before, after = _boundaries(moved), _boundaries(self.shape)
        if self.start:
            before, after = _boundaries(self.start), _boundaries(self.split)
        return [before == after, before > after, before < after, True].index(True)


def _boundaries(sizes: Iterable[int]) -> set[int]:
    return set(itertools.accumulate(sizes, operator.mul)) - {1}


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def layouts_between(start: Shape, end: Shape) -> Iterator[Layout]:
    """List the ways from one shape to another of the same size. The plain reshape comes first."""
    if math.prod(start) != math.prod(end):
        return
    first, last = squeezed(start), squeezed(end)
    for order in _orders(len(first)):
        yield Layout(first, order, end)
    if sorted(first) != sorted(last):
        for order in _orders(len(last)):
            yield Layout(tuple(last[axis] for axis in np.argsort(order)), order, end, first)


def distinct_layouts(arrays: Mapping[_Key, Array], shape: Shape) -> list[tuple[_Key, Layout, Array]]:
    """List each way to bring one of the arrays into `shape` that gives other values, with its sketch.

    The likeliest comes first.
    """
    ways = [(key, layout) for key, array in arrays.items() for layout in layouts_between(array.shape, shape)]
    distinct: dict[bytes, tuple[_Key, Layout, Array]] = {}
    for key, layout in sorted(ways, key=lambda way: way[1].unlikeliness):
        sketch = layout.sketch(arrays[key])
        distinct.setdefault(sketch.tobytes(), (key, layout, sketch))
    return list(distinct.values())


def usual_layouts(shape: Shape) -> list[Layout]:
    """List the layouts that frameworks prefer, for a tensor whose shape in the port is not known."""
    axes = tuple(range(len(shape)))
    orders = [axes]
    if len(shape) > 2:
        orders += [(0, axes[-1], *axes[1:-1]), (0, *axes[2:], 1)]
    return [Layout(shape, order, tuple(shape[axis] for axis in order)) for order in dict.fromkeys(orders)]


def find_layout(array: Array, like: Array, tolerance: float) -> Layout | None:
    """Find a layout in which `array` equals `like`."""
    wanted = sketch_of(like)
    # A sketch may hold only small elements, so it is held to the size of the whole.
    limit = 16 * tolerance * max(norm_of(wanted), norm_of(like) * math.sqrt(wanted.size / max(like.size, 1)))
    for layout in layouts_between(array.shape, like.shape):
        if norm_of(_difference(layout.sketch(array), wanted)) <= limit and distance(layout(array), like) <= tolerance:
            return layout
    return None


def distance(got: Array, expected: Array) -> float:
    """Compute the norm of the difference, relative to that of `expected`. It is infinite if the shapes differ."""
    if got.shape != expected.shape:
        return math.inf
    difference = _difference(got, expected)
    if not np.isfinite(difference).all():
        return math.inf
    error, size = norm_of(difference), norm_of(expected)
    if not size:
        return math.inf if error else 0.0
    return error / size


def norm_of(array: Array) -> float:
    """Compute the Euclidean norm, leaving out the huge and infinite values with which masks are filled."""
    values = np.asarray(array, np.float64)
    return float(np.linalg.norm(np.where(np.abs(values) < _MASKED, values, 0).ravel()))


def _difference(got: Array, expected: Array) -> Array:
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    is_same = (got == expected) | ((got <= -_MASKED) & (expected <= -_MASKED)) | (np.isnan(got) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        difference = np.where(is_same, 0, got - expected)
        return np.where(np.abs(difference) < _MASKED, difference, np.inf)


def sketch_of(array: Array) -> Array:
    return np.asarray(array.flat[_sketched_indices(array.size)], np.float64)


@functools.lru_cache(maxsize=256)
def _sketched_indices(size: int) -> Array:
    return np.arange(size) if size <= _SKETCH_SIZE else np.random.default_rng(0).integers(size, size=_SKETCH_SIZE)


def _orders(rank: int) -> Iterator[Shape]:
    return itertools.permutations(range(rank)) if rank <= _MAX_AXES else iter([tuple(range(rank))])
