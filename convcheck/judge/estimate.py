"""A cheap estimate of an output's envelope, learnt from the samples whose envelopes were computed."""

import numpy as np

from convcheck.judge.allowance import Allowance, finite_size
from convcheck.tensors import Array

# One bin for each binary exponent of float64. Bin 0 holds the zeros.
_LOWEST_EXPONENT = -1075
_BIN_COUNT = 2100
_QUANTILE = 0.25


class EnvelopeEstimate:
    """A low estimate of one output's unit of error, with a bin for each binary magnitude of element.

    Elements are binned by magnitude, not by position. That works for samples of any shape, for masks that move, and
    for softmax outputs whose peak is in a different place each time.
    """

    def __init__(self) -> None:
        self._units = np.full(_BIN_COUNT, np.inf)
        """The unit of each bin, or infinity for a bin that no element has fallen into."""
        self._smallest_median = np.inf
        """The smallest median magnitude of any sample so far."""
        self._rule = ""

    def learn(self, reference: Array, allowance: Allowance) -> None:
        """Lower each bin's unit to the lower quartile of this sample's units in that bin."""
        magnitude = finite_size(reference).ravel()
        units = np.broadcast_to(allowance.unit, reference.shape).ravel()
        bins = _bins_of(magnitude)
        order = np.lexsort((units, bins))
        occupied, starts, counts = np.unique(bins[order], return_index=True, return_counts=True)
        quartiles = units[order][starts + (counts * _QUANTILE).astype(int)]
        self._units[occupied] = np.minimum(self._units[occupied], quartiles)
        self._smallest_median = min(self._smallest_median, _nonzero_median(magnitude))
        self._rule = allowance.rule

    def estimate(self, reference: Array) -> Allowance:
        """Estimate the allowance of a new sample from the magnitudes of its reference."""
        if not np.isfinite(self._units).any():
            return Allowance(self._rule, np.zeros(()))
        magnitude = finite_size(reference)
        # An output that is smaller as a whole has less noise at every magnitude. A larger one is allowed no more.
        median = _nonzero_median(magnitude)
        scale = median / self._smallest_median if median < self._smallest_median < np.inf else 1.0
        return Allowance(self._rule, self._units_of_all_bins()[_bins_of(magnitude)] * scale)

    def _units_of_all_bins(self) -> Array:
        """Fill each empty bin with the unit of the next occupied bin below it.

        A bin below all occupied ones gets the lowest one's unit, halved for each bin that it lies below.
        """
        is_occupied = np.isfinite(self._units)
        occupied = np.flatnonzero(is_occupied)
        if occupied[-1] > 0:  # The bin of zeros serves other bins only if there is no other.
            occupied = occupied[occupied > 0]
        bins = np.arange(_BIN_COUNT)
        nearest = occupied[np.maximum(np.searchsorted(occupied, bins, side="right") - 1, 0)]
        borrowed = np.ldexp(self._units[nearest], np.minimum(bins - nearest, 0))
        return np.where(is_occupied, self._units, borrowed)


def _bins_of(magnitude: Array) -> Array:
    _, exponents = np.frexp(magnitude)
    return np.where(magnitude > 0, exponents - _LOWEST_EXPONENT, 0)


def _nonzero_median(magnitude: Array) -> float:
    return float(np.median(magnitude[magnitude > 0])) if magnitude.any() else np.inf
