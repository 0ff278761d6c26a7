"""The allowances for each sample. All the checks in one precision share a gauge."""

from collections.abc import Callable

import numpy as np

from convcheck.judge.allowance import LIMIT, Allowance, Tolerance, by_envelope, by_scale, by_tolerance
from convcheck.judge.case import Allowances, Case
from convcheck.judge.envelope import Envelope
from convcheck.judge.power import Power
from convcheck.judge.screen import Screen
from convcheck.tensors import Array, Tensors

MakeEnvelope = Callable[[Tensors, bool], Envelope | str]
"""From inputs, and whether to be thorough, to an envelope or the reason that there is none."""

_FIRST_SAMPLES = 8
_MOST_IN_SEARCH_OF_POWER = 64


class Gauge:
    def __init__(self, make_envelope: MakeEnvelope | None, tolerance: Tolerance | None = None) -> None:
        self._make_envelope, self._tolerance = make_envelope, tolerance
        self._screens: dict[str, Screen] = {}
        self._measured = 0
        self.power = Power()
        self.fallbacks: dict[str, str] = {}
        """Why an output was judged without an envelope."""
        self.overflows: tuple[str, ...] = ()

    @property
    def is_given(self) -> bool:
        """Whether the user's tolerance has replaced the envelope."""
        return self._tolerance is not None

    def estimate(self, case: Case) -> Allowances | None:
        """Cheap allowances that err on the narrow side, or None if this sample should have its own."""
        if self.is_given or (self, False) in case.allowances or self._measured < _FIRST_SAMPLES:
            return None
        if self._measured < _MOST_IN_SEARCH_OF_POWER and self.power.could_gain(case):
            return None
        if any(name not in self._screens for name in case.reference):
            return None
        return {name: self._screens[name].estimate(reference) for name, reference in case.reference.items()}

    def measure(self, case: Case, thorough: bool = False) -> Allowances:
        if (self, thorough) not in case.allowances:
            allowances = case.allowances[self, thorough] = self._allowances(case, thorough)
            if not thorough:
                self._measured += 1
                self.power.take(case, allowances)
                for name, allowance in allowances.items():
                    if not self.is_given:
                        self._screens.setdefault(name, Screen()).learn(case.reference[name], allowance)
        return case.allowances[self, thorough]

    def _allowances(self, case: Case, thorough: bool) -> Allowances:
        if self._tolerance is not None:
            return {name: by_tolerance(reference, self._tolerance) for name, reference in case.reference.items()}
        assert self._make_envelope is not None
        envelope = self._make_envelope(case.sample.inputs, thorough)
        if isinstance(envelope, str):
            return {name: self._fall_back(name, array, envelope) for name, array in case.reference.items()}
        self.overflows = self.overflows or envelope.overflows
        trusted = {name: _trusted(name, case, envelope) for name in case.reference}
        if not thorough and None in trusted.values() and not self.fallbacks:
            return self.measure(case, thorough=True)
        why = "the graph in float64 does not agree with the reference"
        return {name: trusted[name] or self._fall_back(name, array, why) for name, array in case.reference.items()}

    def _fall_back(self, name: str, reference: Array, why: str) -> Allowance:
        allowance = by_scale(reference)
        if allowance.rule != "exact":
            self.fallbacks.setdefault(name, why)
        return allowance


def _trusted(name: str, case: Case, envelope: Envelope) -> Allowance | None:
    """The envelope's allowance, if a second evaluator confirms its float64 result.

    The `graph` check's outputs serve as well as the reference: where they agree with float64 and the reference
    does not, the translation is wrong, and a looser rule would only hide that.
    """
    reference = case.reference[name]
    allowance = by_envelope(name, reference, envelope)
    if allowance is None:
        return None
    for other in (reference, (case.witness or {}).get(name)):
        if other is not None and other.shape == reference.shape:
            z = allowance.score(other, envelope.centre[name])
            # What overflows or is undefined in the model's own types must match exactly, under any rule.
            if (z[np.isfinite(other.astype(np.float64))] <= LIMIT).all():
                return allowance
    return None
