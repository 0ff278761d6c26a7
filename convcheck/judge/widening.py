"""Widening an allowance for a check that rounds in its own way, as far as there is evidence that it does.

Half-precision accumulators and fast convolutions are right, but much noisier than a usual runtime. An envelope wide
enough for them would hide faults in every other port. So their noise is measured: a fault stays when the inputs are
nudged, and rounding noise does not.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from convcheck.envelopes.allowance import LIMIT, Allowance, difference, distance
from convcheck.envelopes.envelope import Envelope
from convcheck.envelopes.matching import in_order_of
from convcheck.graph.narrowing import HALVES
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.refining import Widening
from convcheck.tensors import Array, Tensors, is_float

Rerun = Callable[[Tensors, Tensors], Tensors | None]
"""Runs the check again. It takes inputs, and outputs whose names and layout to follow. It gives None if that fails."""

_NUDGED_RUNS = 12
_NUDGE = 1e-4
"""The largest relative change of an input. It must change many roundings, and hardly change the model's result."""
_COARSE_NUDGE = 0.02
_SPREAD_PER_DEVIATION = 2.5
"""The largest of 32 normal numbers is about this many deviations."""
_CEILING_PER_SPREAD = 2.0
"""The noisiest runtime gets only a quick envelope, which may be too narrow by this much."""


def widenings_for(error_model: ErrorModel, rerun: Rerun | None) -> list[Widening]:
    """List the widenings for a check, the cheapest first. Without `rerun`, its noise cannot be measured."""
    widenings: list[Widening] = []
    if error_model.precision == "tf32":
        widenings.append(_Truncation(error_model))
    if rerun is not None:
        widenings.append(_MeasuredNoise(error_model, rerun))
    if error_model.precision in HALVES:
        widenings.append(_Stepwise(error_model))
    return widenings


@dataclasses.dataclass(frozen=True)
class _Truncation:
    """Allows the drift of tf32 products that truncate their operands, in the share that the outputs show."""

    error_model: ErrorModel

    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        exact = self.error_model.envelope(case.sample.inputs, "plain")
        truncated = self.error_model.envelope(case.sample.inputs, "plain", "truncating")
        if not isinstance(exact, Envelope) or not isinstance(truncated, Envelope):
            return {}
        shifted = {}
        for name, got in outputs.items():
            if truncated.centre[name].shape == got.shape and is_float(got.dtype):
                drift = difference(truncated.centre[name], exact.centre[name])
                error = difference(got, case.reference[name])
                share = (error * drift).sum() / max(np.square(drift).sum(), np.finfo(np.float64).tiny)
                shifted[name] = dataclasses.replace(allowances[name], drift=drift * np.clip(share, 0, 1))
        return shifted


@dataclasses.dataclass(frozen=True)
class _MeasuredNoise:
    """Widens by the check's own noise, up to that of the noisiest right runtime."""

    error_model: ErrorModel
    rerun: Rerun

    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        ceilings = self._ceilings(case, outputs, allowances)
        if not ceilings:
            return {}
        is_coarse = any(allowances[name].is_coarse for name in ceilings)
        noise = self._measure(case, list(ceilings), _COARSE_NUDGE if is_coarse else _NUDGE)
        return {name: _with_noise(allowances[name], noise[name], ceilings[name]) for name in noise}

    def _ceilings(self, case: Case, outputs: Tensors, allowances: Allowances) -> Tensors:
        """Find the units of the noisiest right runtime. Leave out the outputs that exceed even those."""
        noisiest = self.error_model.envelope(case.sample.inputs, "quick", "noisy")
        if not isinstance(noisiest, Envelope):
            return {}
        ceilings = {}
        for name, got in outputs.items():
            spread = noisiest.spread[name]
            ceiling = np.maximum(allowances[name].unit, _CEILING_PER_SPREAD * np.maximum(spread, np.median(spread)))
            if (distance(got, case.reference[name]) <= LIMIT * ceiling).all():
                ceilings[name] = ceiling
        return ceilings

    def _measure(self, case: Case, names: list[str], nudge: float) -> Tensors:
        """Measure the deviation of each element's error over nudged copies of the sample."""
        random = np.random.default_rng(0)
        moments = {name: _Moments() for name in names}
        for _ in range(_NUDGED_RUNS):
            inputs = nudged(case.sample.inputs, nudge, random)
            exact = self.error_model.envelope(inputs, "plain")
            got = self.rerun(inputs, case.reference) if isinstance(exact, Envelope) else None
            if got is None or not isinstance(exact, Envelope):
                return {}
            got = in_order_of(exact.centre, got, self.error_model.rules.row_axes)
            for name in names:
                if name in got and got[name].shape == exact.centre[name].shape == case.reference[name].shape:
                    moments[name].add(difference(got[name], exact.centre[name]))
        return {name: sums.deviation() for name, sums in moments.items() if sums.count > _NUDGED_RUNS / 2}


@dataclasses.dataclass(frozen=True)
class _Stepwise:
    """Holds a whole output against runs that compute small softmaxes, activations and norms in half-precision steps.

    A few such roundings move many elements together, and often stay when the inputs are nudged. So they cannot be
    measured. Each element's own limit does not change.
    """

    error_model: ErrorModel

    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        wider = {}
        for name, got in outputs.items():
            allowance = allowances[name]
            if allowance.noise is None or allowance.worst(got, case.reference[name]) > LIMIT:
                continue
            stepwise = self.error_model.envelope(case.sample.inputs, "thorough", "stepwise")
            if isinstance(stepwise, Envelope):
                noise = allowance.noise.with_runs(stepwise.deviations.get(name, ()))
                wider[name] = dataclasses.replace(allowance, noise=noise)
        return wider


def _with_noise(allowance: Allowance, noise: Array, ceiling: Array) -> Allowance:
    most = ceiling / _SPREAD_PER_DEVIATION / _CEILING_PER_SPREAD
    noise = np.minimum(noise, most)
    shares = noise[most > 0] / most[most > 0] if most.any() else np.zeros(1)
    # A dozen runs can miss an element's noise, as behind a ReLU. So it gets the share of its ceiling that others have.
    typical = np.maximum(noise, np.median(shares) * most)
    largest = np.maximum(typical, np.sqrt(np.square(shares).mean()) * most)
    unit = np.hypot(allowance.unit, _SPREAD_PER_DEVIATION * largest)
    return dataclasses.replace(allowance, unit=unit, noise=allowance.noise and allowance.noise.with_more_noise(typical))


def nudged(inputs: Tensors, share: float, random: np.random.Generator) -> Tensors:
    """Change the inputs a little. Masks stay as they are, and so do ids unless nothing else can change."""
    changed = {}
    for name, array in inputs.items():
        if _is_mask(array):
            continue
        if is_float(array.dtype):
            changed[name] = (array * random.uniform(1 - share, 1 + share, array.shape)).astype(array.dtype)
        elif array.dtype.itemsize == 1:
            steps = array + random.integers(-1, 2, array.shape)
            changed[name] = steps.clip(array.min(), array.max()).astype(array.dtype)
    if not changed and inputs:
        name = max(inputs, key=lambda name: len(np.unique(inputs[name])))
        changed[name] = _with_one_id_changed(inputs[name], random)
    return inputs | changed


def _is_mask(array: Array) -> bool:
    return array.size > 2 and bool(((array == array.min()) | (array == array.max())).all())


def _with_one_id_changed(ids: Array, random: np.random.Generator) -> Array:
    """Replace one id in each row by another of that row, which is sure to be valid."""
    if not ids.ndim or not ids.size:
        return ids
    rows = ids.reshape(-1, ids.shape[-1]).copy()
    for row in rows:
        first_uses = np.unique(row, return_index=True)[1]  # These leave out most of the padding.
        target, source = random.choice(first_uses, 2, replace=len(first_uses) < 2)
        row[target] = row[source]
    return rows.reshape(ids.shape)


class _Moments:
    def __init__(self) -> None:
        self.count = 0
        self._sum: Array = np.zeros(())
        self._squares: Array = np.zeros(())

    def add(self, values: Array) -> None:
        self.count += 1
        self._sum = self._sum + values
        self._squares = self._squares + np.square(values)

    def deviation(self) -> Array:
        variance = (self._squares - np.square(self._sum) / self.count) / (self.count - 1)
        return np.asarray(np.sqrt(np.maximum(variance, 0)))
