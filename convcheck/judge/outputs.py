"""The running result of one output of one check."""

import math
from dataclasses import dataclass, field

import numpy as np

from convcheck.envelopes.allowance import LIMIT, Allowance
from convcheck.judge.case import Case
from convcheck.judge.measure import Differences
from convcheck.results import Element
from convcheck.tensors import Array, show_shape


@dataclass
class OutputResult:
    """How one output has compared with the reference over the samples so far."""

    shape: tuple[int, ...]
    dtype: str
    differences: Differences | None = None
    z: float = 0.0
    """The largest z so far. `worst` is the element that had it, unless `cause` says where it comes from."""
    rules: set[str] = field(default_factory=set)
    """The rules of the allowances that it was judged by."""
    resolution: float | None = None
    """The error that a typical element was allowed, as a share of its magnitude."""
    worst: Element | None = None
    failed_samples: int = 0
    cause: str = ""
    """Why it failed, if no single element is beyond its allowance."""
    doubt: str = ""
    """Why a difference from the reference could be judged neither right nor wrong."""
    ties: int = 0
    """The number of elements that differed from the reference, but were accepted as ties."""
    resized_samples: int = 0
    """The number of samples in which a tie at a threshold changed its shape."""
    shape_mismatch: str = ""
    """A description of the first time that it was missing or had the wrong shape or dtype."""
    only_dtype_differs: bool = False
    """Whether that was for its dtype, and its values have matched on every sample."""
    covering_masks: set[str] | None = None
    """The inputs on whose padding all its wrong elements have lain. None until one is wrong."""

    def record(self, case: Case, got: Array, reference: Array, allowance: Allowance) -> tuple[float, tuple[int, ...]]:
        """Score one sample and add it to the totals. Return its largest z and the index of that element."""
        z = allowance.score(got, reference)
        self.rules.add(allowance.rule)
        if not z.size:
            return 0.0, ()
        if (resolution := allowance.resolution(reference)) is not None:
            self.resolution = max(resolution, self.resolution or 0.0)
        if allowance.rule == "exact":
            self.ties += int(np.count_nonzero((z == 0) & (got != reference)))
        index = tuple(map(int, np.unravel_index(z.argmax(), z.shape)))
        largest = float(z[index])
        if largest > self.z:
            self.z = largest
            self.worst = Element(case.sample.name, index, float(got[index]), float(reference[index]))
            self.cause = ""
        if largest > LIMIT:
            self.failed_samples += 1
        elif (excess := allowance.excess(got, reference)) and excess.ratio > 1:
            largest = LIMIT * excess.ratio
            self.fail_as_a_whole(largest, str(excess), self.failed_samples + 1)
        return largest, index

    def fail_as_a_whole(self, z: float, cause: str, samples: int) -> None:
        """Record a failure on at least so many samples that no single element shows."""
        self.failed_samples = max(self.failed_samples, samples)
        if z > self.z:
            self.z = z
            self.cause = cause

    def fail_for_its_form(self, mismatch: str) -> None:
        self.shape_mismatch = self.shape_mismatch or mismatch
        self.failed_samples += 1
        self.z = math.inf


def shape_mismatch(got: Array | None, reference: Array) -> str:
    """Say that an output is missing, or how its shape or dtype differs from the reference's. Return "" if it fits."""
    if got is None:
        return "is missing"
    if got.shape != reference.shape:
        return f"has shape {show_shape(got.shape)} where the reference has {show_shape(reference.shape)}"
    if got.dtype != reference.dtype:
        return f"is {got.dtype} where the reference is {reference.dtype}"
    return ""
