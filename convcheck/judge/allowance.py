"""How much each element of an output may differ, under each of the rules."""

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
_FEWEST_FOR_A_SCALE = 8


@dataclass(frozen=True)
class Tolerance:
    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Choice:
    """The candidates of an ArgMax, ArgMin or TopK, along the last axis."""

    scores: Array
    units: Array
    axis: int

    def ties(self, got: Array, reference: Array) -> Array:
        """Where `got` names a candidate, not named twice, whose score is within the envelope of the reference's."""
        outer = self.scores.shape[:-1]
        shape = (*outer[: self.axis], -1, *outer[self.axis :])
        ours, theirs = (
            np.moveaxis(np.nan_to_num(a).astype(np.int64).reshape(shape), self.axis, -1) for a in (got, reference)
        )
        valid = (ours >= 0) & (ours < self.scores.shape[-1]) & (theirs >= 0) & (theirs < self.scores.shape[-1])
        order = np.argsort(ours, -1)
        repeats = np.diff(np.take_along_axis(ours, order, -1), prepend=-1) == 0
        valid &= ~repeats.any(-1, keepdims=True)
        (a, b), (unit_a, unit_b) = (
            [np.take_along_axis(table, np.where(valid, index, 0), -1) for index in (ours, theirs)]
            for table in (self.scores, self.units)
        )
        tied = valid & (distance(a, b) <= LIMIT * np.maximum(unit_a, unit_b))
        return np.asarray(np.moveaxis(tied, -1, self.axis).reshape(got.shape) & (got % 1 == 0))


@dataclass(frozen=True)
class Allowance:
    rule: str
    unit: Array
    """The error that makes z = 1, for each element or for all."""
    others: tuple[Array, ...] = ()
    """Further results that rounding can give. An element that equals one of them is a tie."""
    choice: Choice | None = None

    def score(self, got: Array, reference: Array) -> Array:
        """z for each element. Where either is NaN or infinite, it is 0 if they agree and infinite if not."""
        error = distance(got, reference)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            z = np.where(error == 0, 0.0, np.where(np.isfinite(error), error / self.unit, np.inf))
        if self.choice is not None and z.any():
            z = np.where(self.choice.ties(got, reference), 0.0, z)
        for other in self.others:
            z = np.where(got == other, 0.0, z)
        return z

    def worst(self, got: Array, reference: Array) -> float:
        return float(self.score(got, reference).max(initial=0.0))


def distance(got: Array, reference: Array) -> Array:
    """|got - reference| in float64: 0 for two NaNs or equal infinities, infinite for any other with one."""
    a, b = got.astype(np.float64), reference.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(a - b)
    if not is_float(reference.dtype):  # float64 cannot tell large neighbours apart.
        return np.where(got == reference, 0.0, np.maximum(error, 1.0))
    if np.isfinite(error).all():
        return np.asarray(error)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(error), np.inf, error))


def finite_size(array: Array) -> Array:
    """|array| in float64, with 0 for NaN and infinity."""
    size = np.abs(array.astype(np.float64))
    return np.where(np.isfinite(size), size, 0.0)


def _limits(dtype: np.dtype[Any], precision: Precision) -> tuple[float, float]:
    """Epsilon and the smallest normal. ONNX attributes are float32, so no graph is more exact than that."""
    infos = [ml_dtypes.finfo(dtype), *([ml_dtypes.finfo(HALVES[precision].numpy())] if precision in HALVES else [])]
    least = TF32_EPS if precision == "tf32" else _FLOAT32_EPS
    return max(least, *(float(info.eps) for info in infos)), max(float(info.smallest_normal) for info in infos)


def by_tolerance(reference: Array, tolerance: Tolerance) -> Allowance:
    """NumPy's rule, except that integers get no relative part: class 503 is not near class 500."""
    relative = tolerance.rtol * finite_size(reference) if is_float(reference.dtype) else 0.0
    return Allowance("tolerance", np.asarray((tolerance.atol + relative) / LIMIT))


def by_envelope(name: str, reference: Array, envelope: Envelope, precision: Precision) -> Allowance | None:
    centre = envelope.centre.get(name)
    if centre is None or centre.shape != reference.shape or is_float(centre.dtype) != is_float(reference.dtype):
        return None

    def unit(value: str, dtype: np.dtype[Any]) -> Array:
        eps, smallest = _limits(dtype, precision)
        return np.asarray(envelope.spread[value] + eps * finite_size(envelope.centre[value]) + smallest)

    if (chooser := envelope.choosers.get(name)) is not None and reference.size:
        tables = (envelope.centre[chooser.scores], unit(chooser.scores, np.dtype(np.float32)))
        scores, units = (np.moveaxis(table, chooser.axis, -1) for table in tables)
        return Allowance("exact", np.zeros(()), choice=Choice(scores, units, chooser.axis % scores.ndim))
    if name in envelope.spread:
        return Allowance("envelope", unit(name, reference.dtype) if is_float(centre.dtype) else envelope.spread[name])
    others = tuple(run[name] for run in envelope.others if name in run)
    return Allowance("exact", np.zeros(()), (centre, *others) if others else ())


def by_scale(reference: Array, precision: Precision = "fp32") -> Allowance:
    """The default without an envelope: relative to each element's size plus the size of its typical neighbour.

    The typical size is the least of twice the output's lower quartile and of the means of the slices through the
    element, so that neither a mask of -1e9 nor a column of box corners sets the scale for the rest.
    """
    if not is_float(reference.dtype):
        return Allowance("exact", np.zeros(()))
    size = finite_size(reference)
    typical = np.asarray(np.quantile(size[size > 0], 0.25) * 2 if size.any() else 0.0)
    for axis, length in enumerate(size.shape):
        if length > 1 and size.size // length >= _FEWEST_FOR_A_SCALE:
            means = size.mean(tuple(other for other in range(size.ndim) if other != axis), keepdims=True)
            typical = np.minimum(typical, np.where(means > 0, means, np.inf))
    eps, smallest = _limits(reference.dtype, precision)
    return Allowance("scale-relative", max(_SCALE_RELATIVE_UNIT, 4 * eps) * (size + typical) + smallest)
