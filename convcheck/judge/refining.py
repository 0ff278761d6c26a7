"""Finding a sample's allowances. An envelope is costly, so effort rises only while an output looks wrong."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from convcheck.envelopes.estimate import EnvelopeEstimate
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import ErrorModel
from convcheck.tensors import Tensors

Trial = tuple[Case, Tensors]
"""A sample, and the check's outputs on it."""
Suspects = Callable[[list[Allowances]], Collection[str]]
"""Takes the allowances of each trial, and names the outputs that fail under them and may pass under wider ones."""


class Widening(Protocol):
    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        """Return wider allowances for those of `outputs` that have earned them."""


class Refiner:
    """Tries a quick envelope, then a thorough one, and then adds each of the check's widenings."""

    def __init__(self, error_model: ErrorModel, widenings: Sequence[Widening]) -> None:
        self.error_model = error_model
        self.widenings = widenings
        self.widened: dict[str, EnvelopeEstimate] = {}
        """The outputs that have passed only by widened allowances, each with an estimate of those."""

    def estimate(self, case: Case) -> Allowances | None:
        """Estimate a sample's allowances cheaply. Return None if it should get its own."""
        estimate = self.error_model.estimate(case)
        if estimate is None:
            return None
        return estimate | {name: wider.estimate(case.reference[name]) for name, wider in self.widened.items()}

    def settle(self, trials: Sequence[Trial], find_suspects: Suspects, failed: Collection[str]) -> list[Allowances]:
        """Return the first allowances under which no output is suspect, or else the widest.

        The outputs in `failed` have failed despite widening, and are not worth its cost again.
        """
        for thorough in (False, True):
            allowances = [self.error_model.measure(case, thorough) for case, _ in trials]
            suspects = find_suspects(allowances)
            # For a check that has needed widening before, that is likelier to help than further noisy runs are.
            for widening in self.widenings if thorough or self.widened else ():
                if names := [name for name in suspects if name not in failed]:
                    allowances = [_widen(widening, *pair, names) for pair in zip(trials, allowances, strict=True)]
                    suspects = find_suspects(allowances)
                    self._learn(trials, allowances, [name for name in names if name not in suspects])
            if not suspects:
                break
        return allowances

    def _learn(self, trials: Sequence[Trial], allowances: list[Allowances], names: list[str]) -> None:
        for (case, _), allowed in zip(trials, allowances, strict=True):
            for name in names:
                self.widened.setdefault(name, EnvelopeEstimate()).learn(case.reference[name], allowed[name])


def _widen(widening: Widening, trial: Trial, allowances: Allowances, names: list[str]) -> Allowances:
    case, outputs = trial
    wanted = {name: outputs[name] for name in names if name in outputs and allowances[name].rule == "envelope"}
    return allowances | widening(case, wanted, allowances) if wanted else allowances
