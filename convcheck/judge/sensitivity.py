"""Sensitivity: whether a check could have failed at all, as a whole or in a row of an output."""

import numpy as np

from convcheck.envelopes.allowance import LIMIT, Allowance, difference, finite_size
from convcheck.judge.case import Allowances, Case
from convcheck.tensors import Array, digest_of_tensors

_MIN_ROW_LENGTH = 4
_FAINTEST_ROW = 0.25
# As shares of the signal: the allowed error from which a row is not judged, and the error from which it disagrees.
# The statistics of a coarse output see much further than its envelope does.
_BLIND_FROM = {"fine": 0.5, "coarse": 1.0}
_DISAGREES_FROM = {"fine": 0.01, "coarse": 0.5}


def row_rms(values: Array) -> Array:
    """Compute the RMS of each row along the last axis, or of the whole array if its rows are too short for that."""
    has_rows = values.ndim > 0 and values.shape[-1] >= _MIN_ROW_LENGTH
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.square(values).mean(-1 if has_rows else None, keepdims=True)))


def unjudged_difference(got: Array, reference: Array, allowance: Allowance) -> str | None:
    """Say where an output disagrees with the reference, and passes only as its envelope is as wide as the signal."""
    if allowance.rule != "envelope" or allowance.is_chosen or not reference.size:
        return None
    signal = row_rms(finite_size(reference))
    if not signal.any():
        return None
    kind = "coarse" if allowance.is_coarse else "fine"
    width = LIMIT * row_rms(allowance.unit) / _BLIND_FROM[kind]
    # Noise in a row of zeros is measured against the other rows.
    clear_rows = signal[width < signal]
    signal = np.maximum(signal, _FAINTEST_ROW * np.median(clear_rows if clear_rows.size else signal[signal > 0]))
    is_blind = width >= signal
    error = row_rms(difference(got, reference)) / signal
    unjudged = is_blind & (error > _DISAGREES_FROM[kind])
    if not unjudged.any():
        return None
    place = "it" if unjudged.all() else f"{unjudged.sum():,} of its {unjudged.size:,} rows"
    differs = "differs" if unjudged.all() or unjudged.sum() == 1 else "differ"
    return f"{place} {differs} by up to {error[unjudged].max():.0%}, but rounding alone could do that"


class Sensitivity:
    """Collects evidence that two wrong answers would fail: all zeros, and another sample's reference."""

    def __init__(self) -> None:
        self.rejects_zeros: set[str] = set()
        """The outputs for which all zeros would have failed on some sample."""
        self._any_finite = False
        self._any_nonzero = False
        self._responds_to_inputs = False
        """Whether one sample's reference would have failed as the output for another sample."""
        self._input_digests: set[bytes] = set()
        """The digests of up to two different inputs, which is enough to know that the samples differ."""
        self._last_reference_digest: bytes | None = None
        self._ranges: dict[str, _Range] = {}

    def add(self, case: Case, allowances: Allowances) -> None:
        """Add the evidence of one sample."""
        if self._responds_to_inputs and self.rejects_zeros.issuperset(case.reference):
            return
        if len(self._input_digests) < 2:
            self._input_digests.add(digest_of_tensors(case.sample.inputs))
        self._last_reference_digest = digest_of_tensors(case.reference)
        for name, reference in case.reference.items():
            values = reference.astype(np.float64)
            finite = np.isfinite(values)
            self._any_finite |= bool(finite.any())
            self._any_nonzero |= bool(values[finite].any())
            z_of_zeros = allowances[name].score(np.zeros_like(reference), reference)
            if (z_of_zeros[finite] > LIMIT).any():
                self.rejects_zeros.add(name)
            if not self._responds_to_inputs:
                output_range = self._ranges.setdefault(name, _Range(values))
                are_interchangeable = output_range.add(values, LIMIT * allowances[name].unit)
                self._responds_to_inputs = not are_interchangeable
        if self._responds_to_inputs:
            self._ranges.clear()

    def needs_sample(self, case: Case) -> bool:
        """Return True if evidence is still lacking, and this sample's reference is not a repeat of the last one."""
        if self._responds_to_inputs and self.rejects_zeros:
            return False
        return digest_of_tensors(case.reference) != self._last_reference_digest

    def weakness(self) -> str | None:
        """Say why a pass would prove nothing, and what to do about it. Return None if the check could have failed."""
        if not self._any_finite:
            return (
                "the reference has no finite value, so any model that gives NaN would pass. "
                "Check the weights, and give valid inputs with --data"
            )
        if not self._any_nonzero:
            return (
                "the reference is all zeros, so a model that computes nothing would pass. "
                "Load trained weights, or give real inputs with --data"
            )
        if not self.rejects_zeros:
            return (
                "the allowed error is as large as the outputs, so all zeros would have passed too. "
                "Give real inputs with --data, or compare an earlier, better conditioned output"
            )
        if len(self._input_digests) > 1 and not self._responds_to_inputs:
            return (
                "the outputs do not respond to the inputs: each sample's reference would have passed for all the "
                "others. Load trained weights, or give real inputs with --data"
            )
        return None


class _Range:
    """For each element of one output: the range of its references so far, and the range that all samples allow."""

    def __init__(self, first: Array) -> None:
        self._nonfinite = np.where(np.isfinite(first), 0.0, first)
        """The first reference's NaNs and infinities, with 0 elsewhere."""
        self._min_seen = np.full(first.shape, np.inf)
        self._max_seen = np.full(first.shape, -np.inf)
        self._min_allowed = np.full(first.shape, -np.inf)
        self._max_allowed = np.full(first.shape, np.inf)

    def add(self, values: Array, allowed_error: Array) -> bool:
        """Add a reference. Return True if every reference so far would still pass in place of every other."""
        finite = np.isfinite(values)
        if not np.array_equal(np.where(finite, 0.0, values), self._nonfinite, equal_nan=True):
            return False
        values = np.where(finite, values, 0.0)
        self._min_seen = np.minimum(self._min_seen, values)
        self._max_seen = np.maximum(self._max_seen, values)
        self._min_allowed = np.maximum(self._min_allowed, values - allowed_error)
        self._max_allowed = np.minimum(self._max_allowed, values + allowed_error)
        return bool(((self._min_seen >= self._min_allowed) & (self._max_seen <= self._max_allowed)).all())
