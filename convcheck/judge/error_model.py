"""The error model: decides how much error each output may have on each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from convcheck.data.sample import Sample
from convcheck.graph.narrowing import Precision
from convcheck.judge.allowance import LIMIT, Allowance, by_envelope, by_scale, by_tolerance, finite_size
from convcheck.judge.case import Allowances, Case
from convcheck.judge.envelope import Envelope
from convcheck.judge.estimate import EnvelopeEstimate
from convcheck.judge.matching import in_order_of
from convcheck.judge.rules import Rules
from convcheck.judge.sensitivity import Sensitivity
from convcheck.tensors import Tensors

MakeEnvelope = Callable[[Tensors, bool, Sequence[str]], Envelope | str]
"""A function with the arguments of `EnvelopeMaker.make` that returns an envelope, or the reason why there is none."""

_MIN_MEASURED = 8
"""The number of samples that always get their own envelope."""
_MAX_MEASURED_FOR_SENSITIVITY = 64
"""The most samples that get their own envelope in order to show that the check could fail."""


@dataclass
class ErrorStats:
    """What an error model has learnt from the samples so far."""

    measured: int = 0
    """The number of samples that got their own allowances, rather than an estimate."""
    estimates: dict[str, EnvelopeEstimate] = field(default_factory=dict)
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """For each output that was judged without an envelope, the reason."""
    overflows: tuple[str, ...] = ()
    """A description of each node that overflowed on `overflowed_on`."""
    overflowed_on: Sample | None = None
    """The first sample on which a node overflowed."""
    resolutions: dict[str, float] = field(default_factory=dict)
    """For each output, the error that a typical element is allowed, as a share of its magnitude."""
    tolerances_only: bool = False
    """Whether the user's tolerances replace the envelope for every output."""


class ErrorModel:
    """Supplies the allowances for each sample. All the checks in one precision share one error model."""

    def __init__(self, make_envelope: MakeEnvelope, rules: Rules, precision: Precision = "fp32", key: str = "") -> None:
        self.key = f"{precision}{key}"
        """A unique name. The argument `key` tells apart models of one precision, such as those under a plan."""
        self.rules = rules
        self.precision = precision
        self.stats = ErrorStats()
        self._make_envelope = make_envelope

    def estimate(self, case: Case) -> Allowances | None:
        """Estimate a sample's allowances cheaply, erring on the narrow side. Return None if it should be measured."""
        stats = self.stats
        if stats.tolerances_only or (self.key, False) in case.allowances or stats.measured < _MIN_MEASURED:
            return None
        if stats.measured < _MAX_MEASURED_FOR_SENSITIVITY and stats.sensitivity.needs_sample(case):
            return None
        from_tolerances = self._from_tolerances(case)
        if any(name not in stats.estimates and name not in from_tolerances for name in case.reference):
            return None
        return {
            name: from_tolerances.get(name) or stats.estimates[name].estimate(reference)
            for name, reference in case.reference.items()
        }

    def measure(self, case: Case, thorough: bool = False) -> Allowances:
        """Compute a sample's allowances from its own envelope, and cache them in `case`."""
        cache_key = (self.key, thorough)
        if cache_key not in case.allowances:
            allowances = self._compute_allowances(case, thorough)
            case.allowances[cache_key] = allowances
            if not thorough:
                self._update_stats(case, allowances)
        return case.allowances[cache_key]

    def measured(self, case: Case) -> Allowances:
        """Return the allowances that the sample was judged by: the thorough ones, if they were needed."""
        return case.allowances.get((self.key, True)) or case.allowances.get((self.key, False), {})

    def resized_by_a_tie(self, case: Case, outputs: Tensors) -> set[str]:
        """Name the outputs whose shape differs from the reference's only because of rounding.

        That is the case if one noisy run gave the same rows as all the outputs with another shape.
        """
        resized = [
            name
            for name, reference in case.reference.items()
            if name in outputs and outputs[name].shape != reference.shape
        ]
        if not resized or self._from_tolerances(case).keys() & resized:
            return set()
        envelope = self._make_envelope(case.sample.inputs, True, self.rules.any_order)
        if isinstance(envelope, str):
            return set()
        if any(self._matches_run(outputs, run, resized) for run in envelope.resized):
            return set(resized)
        return set()

    def _matches_run(self, outputs: Tensors, run: Tensors, names: list[str]) -> bool:
        """Return True if the outputs in `names` match those of a noisy run, by the scale-relative default."""
        if any(outputs[name].shape != run[name].shape for name in names):
            return False
        expected = {name: run[name].astype(outputs[name].dtype) for name in names}
        got = in_order_of(expected, outputs, [name for name in self.rules.any_order if name in names])
        return all(by_scale(array, self.precision).worst(got[name], array) <= LIMIT for name, array in expected.items())

    def _from_tolerances(self, case: Case) -> Allowances:
        """Return the allowances of the outputs for which the user gave a tolerance."""
        allowances = {}
        for name, reference in case.reference.items():
            tolerance = self.rules.tolerance_for(name)
            if tolerance is not None:
                allowances[name] = by_tolerance(reference, tolerance)
        return allowances

    def _update_stats(self, case: Case, allowances: Allowances) -> None:
        stats = self.stats
        stats.measured += 1
        stats.sensitivity.add(case, allowances)
        for name, allowance in allowances.items():
            if allowance.rule != "tolerance":
                stats.estimates.setdefault(name, EnvelopeEstimate()).learn(case.reference[name], allowance)
            if allowance.rule in ("envelope", "scale-relative"):
                magnitude = finite_size(case.reference[name])
                nonzero = magnitude > 0
                if nonzero.any():
                    resolution = float(np.median(LIMIT * allowance.unit[nonzero] / magnitude[nonzero]))
                    stats.resolutions[name] = max(resolution, stats.resolutions.get(name, 0.0))

    def _compute_allowances(self, case: Case, thorough: bool) -> Allowances:
        """Pick each output's rule: the user's tolerance, else the envelope, else the scale-relative default."""
        allowances = self._from_tolerances(case)
        remaining = [name for name in case.reference if name not in allowances]
        self.stats.tolerances_only = not remaining
        if not remaining:
            return allowances
        envelope = self._make_envelope(case.sample.inputs, thorough, self.rules.any_order)
        if isinstance(envelope, str):
            return allowances | {name: self._fall_back(name, case, reason=envelope) for name in remaining}
        if envelope.overflows and not self.stats.overflows:
            self.stats.overflows = envelope.overflows
            self.stats.overflowed_on = case.sample
        confirmed = {name: self._confirmed_allowance(name, case, envelope) for name in remaining}
        # A quick envelope may merely be too narrow, so try a thorough one before the first fallback.
        if not thorough and None in confirmed.values() and not self.stats.fallbacks:
            return self.measure(case, thorough=True)
        reason = "the graph in float64 does not agree with the reference"
        return allowances | {name: confirmed[name] or self._fall_back(name, case, reason) for name in remaining}

    def _fall_back(self, name: str, case: Case, reason: str) -> Allowance:
        """Return the scale-relative default for an output, and record why it has no envelope."""
        allowance = by_scale(case.reference[name], self.precision)
        if allowance.rule != "exact":
            self.stats.fallbacks.setdefault(name, reason)
        return allowance

    def _confirmed_allowance(self, name: str, case: Case, envelope: Envelope) -> Allowance | None:
        """Return the envelope's allowance for an output, if a second evaluator confirms the float64 result.

        The `graph` check counts as a second evaluator, just as the reference does. If it agrees with float64 and the
        reference does not, the translation is wrong, and a looser rule would only hide that.
        """
        reference = case.reference[name]
        allowance = by_envelope(name, reference, envelope, self.precision)
        if allowance is None:
            return None
        for second_result in (reference, case.graph_output(name)):
            if second_result is not None and second_result.shape == reference.shape:
                z = allowance.score(second_result, envelope.centre[name])
                # Skip elements that overflow or are undefined in the model's types: every rule matches those exactly.
                finite = np.isfinite(second_result.astype(np.float64))
                if (z[finite] <= LIMIT).all():
                    return allowance
        return None
