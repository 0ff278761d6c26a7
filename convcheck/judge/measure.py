"""Measurements of how one output differs from the reference. They know no verdict, and take constant memory."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from convcheck.judge.allowance import distance
from convcheck.tensors import Array, is_float


@dataclass(frozen=True)
class Differences:
    """Those of several samples are the sum of each one's. Sums are over the elements where both are finite."""

    count: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    sum_abs: float = 0.0
    error_norm: float = 0.0
    got_norm: float = 0.0
    reference_norm: float = 0.0
    misplaced: int = 0
    """Elements where one has a NaN or an infinity that the other has not."""
    beyond_any_rtol: bool = False
    """Whether it differs where the reference is 0, or is an integer."""
    exact: int = 0
    decades: Counter[int] = field(default_factory=Counter)
    """How many errors lie from each power of ten up to the next."""

    @classmethod
    def of(cls, got: Array, reference: Array) -> "Differences":
        error = distance(got, reference).ravel()
        a, b = got.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        finite = np.isfinite(a) & np.isfinite(b)
        misplaced = int(np.count_nonzero(error[~finite]))
        if not finite.all():
            error, a, b = error[finite], a[finite], b[finite]
        with np.errstate(over="ignore"):
            relative = np.divide(error, np.abs(b), out=np.zeros_like(error), where=b != 0)
            powers = np.floor(np.log10(np.minimum(error[error > 0], 1e308))).astype(np.int16)
            return cls(
                count=error.size,
                max_abs=math.inf if misplaced else float(error.max(initial=0.0)),
                max_rel=math.inf if misplaced else float(relative.max(initial=0.0)),
                sum_abs=float(error.sum()),
                error_norm=_norm(error),
                got_norm=_norm(a),
                reference_norm=_norm(b),
                misplaced=misplaced,
                beyond_any_rtol=bool(error[(b == 0) | (not is_float(reference.dtype))].any()),
                exact=error.size - len(powers),
                decades=Counter(
                    dict(zip(*(found.tolist() for found in np.unique(powers, return_counts=True)), strict=True))
                ),
            )

    def __add__(self, other: "Differences") -> "Differences":
        return Differences(
            count=self.count + other.count,
            max_abs=max(self.max_abs, other.max_abs),
            max_rel=max(self.max_rel, other.max_rel),
            sum_abs=self.sum_abs + other.sum_abs,
            error_norm=math.hypot(self.error_norm, other.error_norm),
            got_norm=math.hypot(self.got_norm, other.got_norm),
            reference_norm=math.hypot(self.reference_norm, other.reference_norm),
            misplaced=self.misplaced + other.misplaced,
            beyond_any_rtol=self.beyond_any_rtol or other.beyond_any_rtol,
            exact=self.exact + other.exact,
            decades=self.decades + other.decades,
        )

    @property
    def mean_abs(self) -> float | None:
        return self.sum_abs / self.count if self.count else None

    @property
    def rms(self) -> float | None:
        return self.error_norm / math.sqrt(self.count) if self.count else None

    @property
    def snr_db(self) -> float | None:
        if not self.reference_norm:
            return None
        return 20 * (math.log10(self.reference_norm) - math.log10(self.error_norm)) if self.error_norm else math.inf

    @property
    def histogram(self) -> dict[str, int]:
        """Counts of absolute errors, each under the least of its decade."""
        counts = {"0": self.exact, **{f"1e{power}": self.decades[power] for power in sorted(self.decades)}}
        return {bound: count for bound, count in {**counts, "not finite": self.misplaced}.items() if count}

    @property
    def cosine(self) -> float | None:
        """By the law of cosines, which is exact near 1 where a dot product is not."""
        a, b, error = self.got_norm, self.reference_norm, self.error_norm
        if not a or not b:
            return None
        return max(-1.0, min(1.0, 1 - (error - (a - b)) / a * (error + (a - b)) / b / 2))


def _norm(values: Array) -> float:
    # BLAS would wake a thread pool for this, and the workers need the cores.
    return math.sqrt(np.square(values).sum())
