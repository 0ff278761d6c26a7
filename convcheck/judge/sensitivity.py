"""Sensitivity: whether a check could have failed at all."""

import numpy as np

from convcheck.judge.allowance import LIMIT
from convcheck.judge.case import Allowances, Case
from convcheck.tensors import Array, digest_of_tensors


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
