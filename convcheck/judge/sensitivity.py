"""Whether a check could have failed."""

import numpy as np

from convcheck.judge.allowance import LIMIT
from convcheck.judge.case import Allowances, Case
from convcheck.tensors import Array, digest_of_tensors


class Sensitivity:
    """Looks for proof that two wrong answers would not pass: all zeros, and another sample's reference."""

    def __init__(self) -> None:
        self._any_finite = False
        self._any_nonzero = False
        self.rejects_zeros: set[str] = set()
        self._responds = False
        self._inputs: set[bytes] = set()
        self._references: set[bytes] = set()
        self._ranges: dict[str, _Range] = {}

    def take(self, case: Case, allowances: Allowances) -> None:
        if self._responds and self.rejects_zeros >= case.reference.keys():
            return
        if len(self._inputs) < 2:
            self._inputs.add(digest_of_tensors(case.sample.inputs))
        self._references = {digest_of_tensors(case.reference)}
        for name, reference in case.reference.items():
            values = reference.astype(np.float64)
            finite = np.isfinite(values)
            self._any_finite |= bool(finite.any())
            self._any_nonzero |= bool(values[finite].any())
            if (allowances[name].score(np.zeros_like(reference), reference)[finite] > LIMIT).any():
                self.rejects_zeros.add(name)
            if not self._responds:
                reach = LIMIT * allowances[name].unit
                self._responds = not self._ranges.setdefault(name, _Range(values)).admits(values, reach)
        if self._responds:
            self._ranges.clear()

    def could_gain(self, case: Case) -> bool:
        """Whether the proof is still lacking, and this sample is not a repeat of the last."""
        return not (self._responds and self.rejects_zeros) and digest_of_tensors(case.reference) not in self._references

    def weakness(self) -> str | None:
        """Why a pass would prove nothing, and what to do about it."""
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
        if len(self._inputs) > 1 and not self._responds:
            return (
                "the outputs do not respond to the inputs: each sample's reference would have passed for all the "
                "others. Load trained weights, or give real inputs with --data"
            )
        return None


class _Range:
    """The references of one output so far, and the interval that all their allowances share."""

    def __init__(self, first: Array) -> None:
        self._special = np.where(np.isfinite(first), 0.0, first)
        self._lowest, self._ceiling = np.full(first.shape, np.inf), np.full(first.shape, np.inf)
        self._highest, self._floor = np.full(first.shape, -np.inf), np.full(first.shape, -np.inf)

    def admits(self, values: Array, reach: Array) -> bool:
        """Add a reference, and say whether every one so far would still pass for every other."""
        finite = np.isfinite(values)
        if not np.array_equal(np.where(finite, 0.0, values), self._special, equal_nan=True):
            return False
        values = np.where(finite, values, 0.0)
        self._lowest, self._highest = np.minimum(self._lowest, values), np.maximum(self._highest, values)
        self._floor, self._ceiling = (
            np.maximum(self._floor, values - reach),
            np.minimum(self._ceiling, values + reach),
        )
        return bool(((self._lowest >= self._floor) & (self._highest <= self._ceiling)).all())
