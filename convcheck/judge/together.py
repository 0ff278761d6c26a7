"""Judging the coarse outputs of several samples together, which shows a smaller fault than one sample does."""

from dataclasses import dataclass, field

from convcheck.envelopes.coherence import Excess, excess_of
from convcheck.judge.case import Allowances, Case
from convcheck.judge.refining import Refiner, Trial
from convcheck.tensors import Tensors

_MAX_SAMPLES = 8
_ENOUGH_ELEMENTS = 1 << 15


@dataclass
class Group:
    """Samples that have had their own envelopes."""

    trials: list[Trial] = field(default_factory=list)
    allowances: list[Allowances] = field(default_factory=list)

    def add(self, case: Case, outputs: Tensors, allowances: Allowances) -> None:
        if coarse := {name: got for name, got in outputs.items() if allowances[name].noise is not None}:
            self.trials.append((case, coarse))
            self.allowances.append(allowances)

    @property
    def is_full(self) -> bool:
        elements = sum(got.size for _, outputs in self.trials for got in outputs.values())
        return len(self.trials) >= _MAX_SAMPLES or elements >= _ENOUGH_ELEMENTS

    def failures(self, refiner: Refiner, failed: list[str]) -> dict[str, Excess]:
        """Find the outputs that fail over these samples, apart from those that have `failed` already."""
        if len(self.trials) < 2:
            return {}
        names = dict.fromkeys(name for _, outputs in self.trials for name in outputs if name not in failed)

        def excesses(allowances: list[Allowances]) -> dict[str, Excess]:
            found = {name: self._excess(name, allowances) for name in names}
            return {name: excess for name, excess in found.items() if excess is not None and excess.ratio > 1}

        if excesses(self.allowances):
            self.allowances = refiner.settle(self.trials, excesses, failed)
        return excesses(self.allowances)

    def _excess(self, name: str, allowances: list[Allowances]) -> Excess | None:
        samples = []
        for (case, outputs), allowed in zip(self.trials, allowances, strict=True):
            if name in outputs and (errors := allowed[name].errors(outputs[name], case.reference[name])):
                samples.append(errors)
        return excess_of(samples) if samples else None
