"""A cheap estimate of an output's envelope, from the samples that had their own."""

import numpy as np

from convcheck.judge.allowance import Allowance, finite_size
from convcheck.tensors import Array

_LOWEST_EXPONENT = -1075
_EXPONENTS = 2100
_QUANTILE = 0.25


class EnvelopeEstimate:
    """Keeps a low estimate of the unit for elements of each binary magnitude.

    Going by magnitude and not by place serves samples of any shape, masks that move, and softmax outputs whose
    large element is another one each time.
    """

    def __init__(self) -> None:
        self._units = np.full(_EXPONENTS, np.inf)
        self._typical = np.inf
        self._rule = ""

    def learn(self, reference: Array, allowance: Allowance) -> None:
        size = finite_size(reference).ravel()
        units = np.broadcast_to(allowance.unit, reference.shape).ravel()
        bins = _bins(size)
        order = np.lexsort((units, bins))
        found, starts, counts = np.unique(bins[order], return_index=True, return_counts=True)
        low = units[order][starts + (counts * _QUANTILE).astype(int)]
        self._units[found] = np.minimum(self._units[found], low)
        self._typical = min(self._typical, _typical(size))
        self._rule = allowance.rule

    def estimate(self, reference: Array) -> Allowance:
        size = finite_size(reference)
        seen = np.flatnonzero(np.isfinite(self._units))
        if not seen.size:
            return Allowance(self._rule, np.zeros(()))
        # A magnitude not yet seen takes the unit of the next one below, or a share of the lowest one's.
        every = np.arange(_EXPONENTS)
        nonzero = seen[seen > 0] if seen[-1] > 0 else seen
        nearest = nonzero[np.maximum(np.searchsorted(nonzero, every, side="right") - 1, 0)]
        units = np.where(
            np.isfinite(self._units), self._units, np.ldexp(self._units[nearest], np.minimum(every - nearest, 0))
        )
        # An output that is smaller as a whole has less noise at every magnitude. A larger one gets no more.
        typical = _typical(size)
        return Allowance(
            self._rule, units[_bins(size)] * (typical / self._typical if typical < self._typical < np.inf else 1.0)
        )


def _bins(size: Array) -> Array:
    return np.where(size > 0, np.frexp(size)[1] - _LOWEST_EXPONENT, 0)


def _typical(size: Array) -> float:
    return float(np.median(size[size > 0])) if size.any() else np.inf
