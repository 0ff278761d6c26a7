"""Judging the errors of a whole output together. In low precision each element may move far, but not all one way.

The errors are held against those of the noisy runs by three statistics: their RMS, their mean, and their gain.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from convcheck.tensors import Array

Statistic = Literal["rms", "offset", "gain"]

_MAX_PICKED = 8192
_MIN_RUNS = 4
_CLIP = 3.0
"""The most that one error counts for, in units of its scale. Larger ones are for the envelope to judge."""
_FREE_OUTLIERS = 1
"""The number of such errors that are overlooked, since one tie or flip proves nothing."""
_RMS_MARGIN = 1.2
"""How much noisier than the runs a right port may be, before its noise has to be measured."""
_BIAS_SHARE = 0.35
"""The share of the noise that may be one way, as from a function's approximation."""


def picked(array: Array) -> Array:
    """Select a fixed, random part of an array's elements. That is enough for statistics, and bounds their cost."""
    return np.ravel(array)[_positions(array.size)]


@functools.lru_cache(16)
def _positions(size: int) -> Array:
    if size <= _MAX_PICKED:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, _MAX_PICKED, replace=False))


def scale_of(noise: Array) -> Array:
    """Turn each element's RMS noise into the scale of its error.

    The typical noise is added, since an element's own is only estimated. So neither the largest elements nor those
    that happen to be quiet decide a statistic.
    """
    return np.hypot(noise, np.median(noise[noise > 0]) if noise.any() else 0.0)


@dataclass(frozen=True)
class Errors:
    """The picked errors of one output on one sample, with those of the noisy runs, all in units of their scales."""

    got: Array
    runs: Array
    """A row for each run."""
    signs: Array
    """The signs of the reference."""


@dataclass(frozen=True)
class NoiseSample:
    """The errors of the noisy runs at the picked elements of one output."""

    scale: Array
    runs: Array
    """A row for each run, in units of `scale`."""

    @classmethod
    def of(cls, deviations: Sequence[Array]) -> "NoiseSample | None":
        """Return None if the runs show no noise."""
        runs = np.array(deviations, np.float64)
        if len(runs) < _MIN_RUNS or not runs.any():
            return None
        scale = scale_of(np.sqrt(np.square(runs).mean(0)))
        return cls(scale, (runs / scale).astype(np.float32))

    def errors(self, got: Array, reference: Array) -> Errors:
        expected = picked(reference).astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.nan_to_num((picked(got).astype(np.float64) - expected) / self.scale, posinf=0, neginf=0)
        return Errors(errors, self.runs, np.sign(np.nan_to_num(expected)))

    def with_noise_of(self, reference: Array, centre: Array) -> "NoiseSample":
        """Allow for the noise of a reference that is itself coarse, up to as much as the runs have."""
        share = _rms(self.errors(reference, centre).got) / _rms(self.runs).mean()
        return dataclasses.replace(self, scale=self.scale * np.hypot(1, min(share, 1.0)))

    def with_runs(self, deviations: Sequence[Array]) -> "NoiseSample":
        """Take the runs of a port's own graph, whose errors may go together in other ways. Ours top them up."""
        count = min(len(deviations), len(self.runs))
        if count < _MIN_RUNS:
            return self
        theirs, ours = np.array(deviations[:count]) / self.scale, self.runs[:count]
        ratio = np.linalg.norm(theirs) / np.linalg.norm(ours)
        growth = max(ratio, 1.0)
        runs = (theirs + np.sqrt(max(1 - ratio**2, 0.0)) * ours) / growth
        return NoiseSample(self.scale * growth, runs.astype(np.float32))

    def with_more_noise(self, noise: Array) -> "NoiseSample":
        """Allow for the noise of a check's activations, whose RMS is given for every element of the output.

        The runs have some of it already. So only that part is added which the limit's margin does not cover.
        """
        variance = np.square(scale_of(picked(noise)))
        share = np.mean(variance / np.square(self.scale))
        uncovered = 1 - (_RMS_MARGIN**2 - 1) / share if share > _RMS_MARGIN**2 - 1 else 0.0
        return dataclasses.replace(self, scale=np.sqrt(np.square(self.scale) + uncovered * variance))


@dataclass(frozen=True)
class Excess:
    """The statistic that is furthest beyond what rounding gives."""

    statistic: Statistic
    ratio: float
    """Its size over its limit. Up to 1 passes."""

    def __str__(self) -> str:
        what = {"rms": "its RMS error", "offset": "its mean error", "gain": "its error in gain"}[self.statistic]
        return f"{what} is {self.ratio:.3g} times the most that rounding gives"


def excess_of(samples: Sequence[Errors]) -> Excess:
    """Judge the errors of one output over one or more samples."""
    run_count = min(len(sample.runs) for sample in samples)
    got = np.concatenate([sample.got for sample in samples]).clip(-_CLIP, _CLIP)
    runs = np.concatenate([sample.runs[:run_count] for sample in samples], 1, dtype=np.float64).clip(-_CLIP, _CLIP)
    signs = np.concatenate([sample.signs for sample in samples])
    outlier_share = _FREE_OUTLIERS / got.size
    bias = _BIAS_SHARE * _rms(runs).mean() + _CLIP * outlier_share
    ratios: dict[Statistic, float] = {
        "rms": _rms(got) / np.sqrt(_limit(_rms(runs)) ** 2 + _CLIP**2 * outlier_share),
        "offset": abs(got.mean()) / (_limit(np.abs(runs.mean(1))) + bias),
        "gain": abs((got * signs).mean()) / (_limit(np.abs((runs * signs).mean(1))) + bias),
    }
    worst = max(ratios, key=lambda statistic: ratios[statistic])
    return Excess(worst, float(ratios[worst]))


def _rms(errors: Array) -> Array:
    return np.asarray(np.sqrt(np.square(errors.clip(-_CLIP, _CLIP)).mean(-1)))


def _limit(values: Array) -> float:
    """Bound a positive statistic from its values in the runs.

    The last term is for one with few degrees of freedom, whose tail is long. For one, the bound is 6.4 deviations.
    """
    mean = values.mean()
    deviation = values.std(ddof=1)
    return float(_RMS_MARGIN * mean + 6 * deviation + 4 * deviation**2 / mean) if mean else 0.0
