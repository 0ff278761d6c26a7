"""Allowances: how far each element of an output may be from the reference, under each rule.

An element's z is its error divided by the allowance's unit. It passes if z is at most `LIMIT`.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from convcheck.graph.narrowing import HALVES, TF32_EPS, Precision
from convcheck.judge.envelope import Envelope
from convcheck.tensors import Array, is_float

LIMIT = 4.0
"""The largest z that passes."""

_FLOAT32_EPS = 2.0**-23
_SCALE_RELATIVE_UNIT = 2.5e-5
_MIN_SLICE_SIZE = 8
"""The fewest elements that a slice needs for its mean to count as a typical magnitude."""


@dataclass(frozen=True)
class Tolerance:
    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Choice:
    """The scores from which an ArgMax, ArgMin or TopK picks its indices."""

    scores: Array
    """The candidates' scores, with the candidates along the last axis."""
    units: Array
    """The unit of error of each score."""
    axis: int
    """The axis of the candidates in the operator's own input."""

    def ties(self, got: Array, reference: Array) -> Array:
        """Mark the indices in `got` whose score is within the envelope of the score at the reference's index.

        An index that is out of range or not a whole number is no tie. Nor is any index of a row that repeats one.
        """
        got_indices = self._as_rows(got)
        reference_indices = self._as_rows(reference)
        valid = self._in_range(got_indices) & self._in_range(reference_indices)
        repeats = np.diff(np.sort(got_indices, -1), prepend=-1) == 0
        valid &= ~repeats.any(-1, keepdims=True)

        def gather(table: Array, indices: Array) -> Array:
            return np.take_along_axis(table, np.where(valid, indices, 0), -1)

        gap = distance(gather(self.scores, got_indices), gather(self.scores, reference_indices))
        unit = np.maximum(gather(self.units, got_indices), gather(self.units, reference_indices))
        tied = valid & (gap <= LIMIT * unit)
        return np.asarray(np.moveaxis(tied, -1, self.axis).reshape(got.shape) & (got % 1 == 0))

    def _as_rows(self, indices: Array) -> Array:
        """Lay out an output's indices like `scores`, with the picks along the last axis."""
        outer = self.scores.shape[:-1]
        shape = (*outer[: self.axis], -1, *outer[self.axis :])
        return np.moveaxis(np.nan_to_num(indices).astype(np.int64).reshape(shape), self.axis, -1)

    def _in_range(self, indices: Array) -> Array:
        return np.asarray((indices >= 0) & (indices < self.scores.shape[-1]))


@dataclass(frozen=True)
class Allowance:
    """The error that one output may have on one sample."""

    rule: str
    """The rule that set it: `envelope`, `scale-relative`, `tolerance` or `exact`."""
    unit: Array
    """The error at which z = 1: one value for each element, or a scalar for all."""
    alternatives: tuple[Array, ...] = ()
    """Other results that rounding can give. An element that equals one of them is a tie, and passes."""
    choice: Choice | None = None
    """The scores behind an output that holds the indices of an ArgMax, ArgMin or TopK."""

    def score(self, got: Array, reference: Array) -> Array:
        """Compute z for each element. Where either side is NaN or infinite, z is 0 if they agree, else infinite."""
        error = distance(got, reference)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            z = np.where(np.isfinite(error), error / self.unit, np.inf)
        z = np.where(error == 0, 0.0, z)
        if self.choice is not None and z.any():
            z = np.where(self.choice.ties(got, reference), 0.0, z)
        for alternative in self.alternatives:
            z = np.where(got == alternative, 0.0, z)
        return z

    def worst(self, got: Array, reference: Array) -> float:
        """Return the largest z of any element."""
        return float(self.score(got, reference).max(initial=0.0))


def distance(got: Array, reference: Array) -> Array:
    """Compute |got - reference| in float64.

    Two NaNs, or two equal infinities, are 0 apart. Any other pair with a NaN or an infinity is infinitely far apart.
    """
    got64 = got.astype(np.float64)
    reference64 = reference.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(got64 - reference64)
    if not is_float(reference.dtype):  # Large integers that differ can be equal in float64.
        return np.where(got == reference, 0.0, np.maximum(error, 1.0))
    if np.isfinite(error).all():
        return np.asarray(error)
    agree = (got64 == reference64) | (np.isnan(got64) & np.isnan(reference64))
    return np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))


def finite_size(array: Array) -> Array:
    """Compute |array| in float64, with 0 in place of NaN and infinity."""
    magnitude = np.abs(array.astype(np.float64))
    return np.where(np.isfinite(magnitude), magnitude, 0.0)


def _eps_and_smallest_normal(dtype: np.dtype[Any], precision: Precision) -> tuple[float, float]:
    """Return both limits for the coarser of an output's type and the check's precision."""
    infos = [ml_dtypes.finfo(dtype)]
    if precision in HALVES:
        infos.append(ml_dtypes.finfo(HALVES[precision].numpy()))
    # ONNX attributes are float32, so no graph is more exact than that.
    min_eps = TF32_EPS if precision == "tf32" else _FLOAT32_EPS
    eps = max(min_eps, *(float(info.eps) for info in infos))
    return eps, max(float(info.smallest_normal) for info in infos)


def by_tolerance(reference: Array, tolerance: Tolerance) -> Allowance:
    """Apply the rule of `numpy.allclose`. Integers get no relative part: class 503 is not near class 500."""
    relative = tolerance.rtol * finite_size(reference) if is_float(reference.dtype) else 0.0
    return Allowance("tolerance", np.asarray((tolerance.atol + relative) / LIMIT))


def by_envelope(name: str, reference: Array, envelope: Envelope, precision: Precision) -> Allowance | None:
    """Derive an output's allowance from the envelope. Return None if the envelope has no comparable output."""
    centre = envelope.centre.get(name)
    if centre is None or centre.shape != reference.shape or is_float(centre.dtype) != is_float(reference.dtype):
        return None

    def unit_of(value_name: str, dtype: np.dtype[Any]) -> Array:
        eps, smallest = _eps_and_smallest_normal(dtype, precision)
        return np.asarray(envelope.spread[value_name] + eps * finite_size(envelope.centre[value_name]) + smallest)

    chooser = envelope.choosers.get(name)
    if chooser is not None and reference.size:
        scores = np.moveaxis(envelope.centre[chooser.scores], chooser.axis, -1)
        units = np.moveaxis(unit_of(chooser.scores, np.dtype(np.float32)), chooser.axis, -1)
        return Allowance("exact", np.zeros(()), choice=Choice(scores, units, chooser.axis % scores.ndim))
    if name in envelope.spread:
        unit = unit_of(name, reference.dtype) if is_float(centre.dtype) else envelope.spread[name]
        return Allowance("envelope", unit)
    alternatives = tuple(run[name] for run in envelope.alternatives if name in run)
    return Allowance("exact", np.zeros(()), (centre, *alternatives) if alternatives else ())


def by_scale(reference: Array, precision: Precision = "fp32") -> Allowance:
    """Apply the default for outputs with no envelope: allow a share of each element's magnitude plus a typical one.

    An element's typical magnitude is the smallest of twice the output's lower quartile and the mean of each slice
    through the element. That way neither a mask of -1e9 nor a column of box corners sets the scale for the rest.
    """
    if not is_float(reference.dtype):
        return Allowance("exact", np.zeros(()))
    magnitude = finite_size(reference)
    typical = np.asarray(np.quantile(magnitude[magnitude > 0], 0.25) * 2 if magnitude.any() else 0.0)
    for axis, length in enumerate(magnitude.shape):
        if length > 1 and magnitude.size // length >= _MIN_SLICE_SIZE:
            other_axes = tuple(other for other in range(magnitude.ndim) if other != axis)
            means = magnitude.mean(other_axes, keepdims=True)
            typical = np.minimum(typical, np.where(means > 0, means, np.inf))
    eps, smallest = _eps_and_smallest_normal(reference.dtype, precision)
    return Allowance("scale-relative", max(_SCALE_RELATIVE_UNIT, 4 * eps) * (magnitude + typical) + smallest)
