"""The allowances for each sample. All the checks in one precision share a error_model."""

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
from convcheck.tensors import Array, Tensors

MakeEnvelope = Callable[[Tensors, bool, Sequence[str]], Envelope | str]
"""The arguments of `EnvelopeMaker.make`, to an envelope or the reason that there is none."""

_FIRST_SAMPLES = 8
_MOST_IN_SEARCH_OF_POWER = 64


@dataclass
class ErrorStats:
    """What a error_model has learnt from the samples so far."""

    measured: int = 0
    estimates: dict[str, EnvelopeEstimate] = field(default_factory=dict)
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Why an output was judged without an envelope."""
    overflows: tuple[str, ...] = ()
    overflowed_on: Sample | None = None
    resolutions: dict[str, float] = field(default_factory=dict)
    """For each output, the error that a typical element is allowed, as a share of its size."""
    all_given: bool = False
    """Whether the user's tolerances have replaced the envelope for every output."""


class ErrorModel:
    def __init__(self, make_envelope: MakeEnvelope, rules: Rules, precision: Precision = "fp32", key: str = "") -> None:
        """`key` tells it from other error_models of the same precision, as under a plan."""
        self.key = f"{precision}{key}"
        self._make_envelope = make_envelope
        self.rules, self.precision = rules, precision
        self.stats = ErrorStats()

    def estimate(self, case: Case) -> Allowances | None:
        """Cheap allowances that err on the narrow side, or None if this sample should have its own."""
        stats = self.stats
        if stats.all_given or (self.key, False) in case.allowances or stats.measured < _FIRST_SAMPLES:
            return None
        if stats.measured < _MOST_IN_SEARCH_OF_POWER and stats.sensitivity.could_gain(case):
            return None
        given = self._given(case)
        if any(name not in stats.estimates and name not in given for name in case.reference):
            return None
        return {name: given.get(name) or stats.estimates[name].estimate(y) for name, y in case.reference.items()}

    def measure(self, case: Case, thorough: bool = False) -> Allowances:
        if (self.key, thorough) not in case.allowances:
            allowances = case.allowances[self.key, thorough] = self._allowances(case, thorough)
            if not thorough:
                self._learn(case, allowances)
        return case.allowances[self.key, thorough]

    def measured(self, case: Case) -> Allowances:
        """Get the allowances that the sample was judged by: the thorough ones, if they were needed."""
        return case.allowances.get((self.key, True)) or case.allowances.get((self.key, False), {})

    def resized_by_a_tie(self, case: Case, outputs: Tensors) -> set[str]:
        """The outputs that have another shape than the reference, if a noisy run gave the same rows as they have."""
        resized = [n for n, y in case.reference.items() if n in outputs and outputs[n].shape != y.shape]
        if not resized or self._given(case).keys() & resized:
            return set()
        envelope = self._make_envelope(case.sample.inputs, True, self.rules.any_order)
        for run in () if isinstance(envelope, str) else envelope.resized:
            if all(outputs[name].shape == run[name].shape for name in resized):
                wanted = {name: run[name].astype(outputs[name].dtype) for name in resized}
                got = in_order_of(wanted, outputs, [name for name in self.rules.any_order if name in resized])
                if all(by_scale(y, self.precision).worst(got[name], y) <= LIMIT for name, y in wanted.items()):
                    return set(resized)
        return set()

    def _given(self, case: Case) -> Allowances:
        tolerances = {name: self.rules.tolerance_for(name) for name in case.reference}
        return {name: by_tolerance(case.reference[name], t) for name, t in tolerances.items() if t is not None}

    def _learn(self, case: Case, allowances: Allowances) -> None:
        stats = self.stats
        stats.measured += 1
        stats.sensitivity.take(case, allowances)
        for name, allowance in allowances.items():
            if allowance.rule != "tolerance":
                stats.estimates.setdefault(name, EnvelopeEstimate()).learn(case.reference[name], allowance)
            if allowance.rule in ("envelope", "scale-relative") and (size := finite_size(case.reference[name])).any():
                share = float(np.median(LIMIT * allowance.unit[size > 0] / size[size > 0]))
                stats.resolutions[name] = max(share, stats.resolutions.get(name, 0.0))

    def _allowances(self, case: Case, thorough: bool) -> Allowances:
        given = self._given(case)
        rest = {name: reference for name, reference in case.reference.items() if name not in given}
        self.stats.all_given = not rest
        if not rest:
            return given
        envelope = self._make_envelope(case.sample.inputs, thorough, self.rules.any_order)
        if isinstance(envelope, str):
            return given | {name: self._fall_back(name, array, envelope) for name, array in rest.items()}
        if envelope.overflows and not self.stats.overflows:
            self.stats.overflows, self.stats.overflowed_on = envelope.overflows, case.sample
        trusted = {name: self._trusted(name, case, envelope) for name in rest}
        if not thorough and None in trusted.values() and not self.stats.fallbacks:
            return self.measure(case, thorough=True)
        why = "the graph in float64 does not agree with the reference"
        return given | {name: trusted[name] or self._fall_back(name, array, why) for name, array in rest.items()}

    def _fall_back(self, name: str, reference: Array, why: str) -> Allowance:
        allowance = by_scale(reference, self.precision)
        if allowance.rule != "exact":
            self.stats.fallbacks.setdefault(name, why)
        return allowance

    def _trusted(self, name: str, case: Case, envelope: Envelope) -> Allowance | None:
        """The envelope's allowance, if a second evaluator confirms its float64 result.

        The `graph` check's outputs serve as well as the reference: where they agree with float64 and the reference
        does not, the translation is wrong, and a looser rule would only hide that.
        """
        reference = case.reference[name]
        allowance = by_envelope(name, reference, envelope, self.precision)
        if allowance is None:
            return None
        for other in (reference, (case.graph_outputs or {}).get(name)):
            if other is not None and other.shape == reference.shape:
                z = allowance.score(other, envelope.centre[name])
                # What overflows or is undefined in the model's own types must match exactly, under any rule.
                if (z[np.isfinite(other.astype(np.float64))] <= LIMIT).all():
                    return allowance
        return None
