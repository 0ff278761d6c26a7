"""Error statistics of one output against the reference. They take constant memory, and decide no verdict."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from convcheck.envelopes.allowance import distance
from convcheck.tensors import Array, is_float


@dataclass(frozen=True)
class Differences:
    """The error statistics of one or more samples. Merge two with `+`.

    Counts, sums and norms cover only the elements that are finite on both sides.
    """

    count: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    sum_abs: float = 0.0
    error_norm: float = 0.0
    got_norm: float = 0.0
    reference_norm: float = 0.0
    nonfinite_mismatches: int = 0
    """The number of elements where one side has a NaN or an infinity that the other lacks."""
    beyond_any_rtol: bool = False
    """Whether an element differs that no relative tolerance covers: an integer, or one whose reference is 0."""
    exact: int = 0
    """The number of elements with no error."""
    decades: Counter[int] = field(default_factory=Counter)
    """For each exponent n, the number of errors from 10**n up to 10**(n + 1)."""

    @classmethod
    def of(cls, got: Array, reference: Array) -> "Differences":
        """Measure one sample. The arrays must have the same shape."""
        error = distance(got, reference).ravel()
        got64 = got.astype(np.float64).ravel()
        reference64 = reference.astype(np.float64).ravel()
        finite = np.isfinite(got64) & np.isfinite(reference64)
        nonfinite_mismatches = int(np.count_nonzero(error[~finite]))
        if not finite.all():
            error = error[finite]
            got64 = got64[finite]
            reference64 = reference64[finite]
        errors_without_rtol = error[reference64 == 0] if is_float(reference.dtype) else error
        with np.errstate(over="ignore"):
            relative = np.divide(error, np.abs(reference64), out=np.zeros_like(error), where=reference64 != 0)
            decades = _count_by_decade(error[error > 0])
            return cls(
                count=error.size,
                max_abs=math.inf if nonfinite_mismatches else float(error.max(initial=0.0)),
                max_rel=math.inf if nonfinite_mismatches else float(relative.max(initial=0.0)),
                sum_abs=float(error.sum()),
                error_norm=_norm(error),
                got_norm=_norm(got64),
                reference_norm=_norm(reference64),
                nonfinite_mismatches=nonfinite_mismatches,
                beyond_any_rtol=bool(errors_without_rtol.any()),
                exact=error.size - decades.total(),
                decades=decades,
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
            nonfinite_mismatches=self.nonfinite_mismatches + other.nonfinite_mismatches,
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
        if not self.error_norm:
            return math.inf
        return 20 * (math.log10(self.reference_norm) - math.log10(self.error_norm))

    @property
    def histogram(self) -> dict[str, int]:
        """The number of absolute errors in each decade, keyed by its lower bound. Empty decades are left out."""
        counts = {"0": self.exact}
        for exponent in sorted(self.decades):
            counts[f"1e{exponent}"] = self.decades[exponent]
        counts["not finite"] = self.nonfinite_mismatches
        return {bound: count for bound, count in counts.items() if count}

    @property
    def cosine(self) -> float | None:
        """The cosine similarity. It comes from the law of cosines, which is exact near 1 where a dot product is not."""
        if not self.got_norm or not self.reference_norm:
            return None
        gap = self.got_norm - self.reference_norm
        cosine = 1 - (self.error_norm - gap) / self.got_norm * (self.error_norm + gap) / self.reference_norm / 2
        return max(-1.0, min(1.0, cosine))


def _count_by_decade(errors: Array) -> Counter[int]:
    exponents = np.floor(np.log10(np.minimum(errors, 1e308))).astype(np.int16)
    distinct, counts = np.unique(exponents, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def _norm(values: Array) -> float:
    # np.linalg.norm would wake the thread pool of BLAS, and the workers need the cores.
    return math.sqrt(np.square(values).sum())
