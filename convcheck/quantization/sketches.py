"""A tensor's distribution in a few hundred numbers, and the grid that suits it best."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.graph.quantized.grid import Grid
from convcheck.tensors import Array

_EVEN_POINTS = 192
_TAIL_POINTS = 96
_SHRINKINGS = np.geomspace(1, 1 / 32, 41)
_MASKED = 1e8
"""Larger values fill a mask, and no scale needs to hold them."""


@dataclass(frozen=True)
class Sketch:
    """Each of `values` stands for `counts` elements of the row `rows`. The extremes stand for themselves."""

    values: Array
    counts: Array
    rows: Array

    @classmethod
    def of(cls, tensor: Array, rows: int = 1) -> "Sketch":
        """Sketch each of so many equal parts of the tensor."""
        ordered = np.sort(tensor.astype(np.float32).reshape(rows, tensor.size // rows), axis=1)
        ranks, counts = _ranks(ordered.shape[1])
        values = ordered[:, ranks].astype(np.float64).ravel()
        kept = np.abs(values) < _MASKED
        return cls(values[kept], np.tile(counts, rows)[kept], np.repeat(np.arange(rows), len(ranks))[kept])

    @classmethod
    def joined(cls, sketches: Sequence["Sketch"]) -> "Sketch":
        starts = np.cumsum([0, *(sketch.rows.max(initial=0) + 1 for sketch in sketches)])
        return cls(
            np.concatenate([sketch.values for sketch in sketches]),
            np.concatenate([sketch.counts for sketch in sketches]),
            np.concatenate([sketch.rows + start for sketch, start in zip(sketches, starts, strict=False)]),
        )

    def thinned(self) -> "Sketch":
        """Make one row of it, as small as that of a single tensor."""
        order = np.argsort(self.values)
        totals = np.cumsum(self.counts[order])
        ranks, counts = _ranks(int(totals[-1]) if totals.size else 0)
        values = self.values[order][np.searchsorted(totals, ranks, side="right")]
        return Sketch(values, counts, np.zeros(len(values), int))

    def where(self, kept: Array) -> "Sketch":
        return Sketch(self.values[kept], self.counts[kept], self.rows[kept])

    @property
    def bottom(self) -> float:
        return float(self.values.min(initial=0))

    @property
    def top(self) -> float:
        return float(self.values.max(initial=0))

    def total(self, each: Array) -> float:
        """Sum a quantity that is given for each value, over all the elements."""
        return float((each * self.counts).sum())

    def noise(self, grid: Grid) -> Array:
        """Expect each value's squared error, wherever the steps happen to lie."""
        rounding = np.minimum(np.square(self.values), np.square(grid.scale) / 12)
        return np.asarray(rounding + np.square(self.values - np.clip(self.values, grid.bottom, grid.top)))

    def best_grid(self, like: Grid) -> Grid:
        """Find the grid of this type and symmetry with the least squared error."""

        def least_noisy(ranges: list[tuple[float, float]]) -> tuple[float, float]:
            return min(ranges, key=lambda ends: thin.total(thin.noise(like.covering(*map(np.array, ends)))))

        thin = self.thinned()
        ends = least_noisy([(self.bottom * share, self.top * share) for share in _SHRINKINGS])
        if not like.is_symmetric and self.bottom < 0 < self.top:
            ends = least_noisy([(self.bottom * share, ends[1]) for share in _SHRINKINGS])
            ends = least_noisy([(ends[0], self.top * share) for share in _SHRINKINGS])
        return like.covering(*map(np.array, ends))


@functools.lru_cache(maxsize=256)
def _ranks(size: int) -> tuple[Array, Array]:
    """Cut a sorted row into groups, which are smallest at its ends. Give each one's middle and size."""
    tail = np.geomspace(1, max(size / 2, 1), _TAIL_POINTS)
    cuts = np.concatenate([np.linspace(0, size, _EVEN_POINTS), tail, size - tail])
    edges = np.unique(np.clip(np.rint(cuts), 0, size).astype(np.int64))
    return (edges[:-1] + edges[1:]) // 2, np.diff(edges)


def decibels(signal: float, noise: float) -> float | None:
    """Give the ratio of two powers, or None if there is no signal."""
    if not signal:
        return None
    return 10 * math.log10(signal / noise) if 0 < noise < math.inf else (-math.inf if noise else math.inf)
