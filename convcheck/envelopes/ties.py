"""Ties: the integers and booleans for which rounding could give both the reference's value and another."""

from dataclasses import dataclass

import numpy as np

from convcheck.tensors import Array


@dataclass(frozen=True)
class Choice:
    """The scores from which an ArgMax, ArgMin or TopK picks its indices."""

    scores: Array
    """The candidates' scores, with the candidates along the last axis."""
    reach: Array
    """How far rounding can move each score. It is 0 for a score that was never rounded."""
    axis: int
    """The axis of the candidates in the operator's own input."""
    allows_exact_ties: bool
    """Whether candidates with the very same score may come in either order."""

    def mark(self, got: Array, reference: Array) -> Array:
        """Mark the indices in `got` whose score is within rounding of the score at the reference's index.

        An index that is out of range or not a whole number is no tie. Nor is any index of a row that repeats one.
        """
        got_indices = self._as_rows(got)
        reference_indices = self._as_rows(reference)
        valid = self._in_range(got_indices) & self._in_range(reference_indices)
        repeats = np.diff(np.sort(got_indices, -1), prepend=-1) == 0
        valid &= ~repeats.any(-1, keepdims=True)

        def gather(table: Array, indices: Array) -> Array:
            return np.take_along_axis(table, np.where(valid, indices, 0), -1)

        got_scores = gather(self.scores, got_indices)
        reference_scores = gather(self.scores, reference_indices)
        reach = np.maximum(gather(self.reach, got_indices), gather(self.reach, reference_indices))
        with np.errstate(invalid="ignore"):
            tied = np.abs(got_scores - reference_scores) < reach
        if self.allows_exact_ties:
            tied |= (got_scores == reference_scores) | (np.isnan(got_scores) & np.isnan(reference_scores))
        return np.asarray(np.moveaxis(valid & tied, -1, self.axis).reshape(got.shape) & (got % 1 == 0))

    def _as_rows(self, indices: Array) -> Array:
        """Lay out an output's indices like `scores`, with the picks along the last axis."""
        outer = self.scores.shape[:-1]
        shape = (*outer[: self.axis], -1, *outer[self.axis :])
        return np.moveaxis(np.nan_to_num(indices).astype(np.int64).reshape(shape), self.axis, -1)

    def _in_range(self, indices: Array) -> Array:
        return np.asarray((indices >= 0) & (indices < self.scores.shape[-1]))


@dataclass(frozen=True)
class Alternatives:
    """The results that the runs with and without noise have given for one output."""

    results: tuple[Array, ...]

    def mark(self, got: Array, reference: Array) -> Array:
        """Mark the elements for which one run gave the value in `got`, and one the reference's."""
        return np.asarray(self._gave(got) & self._gave(reference))

    def _gave(self, values: Array) -> Array:
        return np.asarray(np.logical_or.reduce([result == values for result in self.results]))
