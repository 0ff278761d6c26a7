"""One check's outputs, judged sample by sample."""

import math
from dataclasses import dataclass, field

import numpy as np

from convcheck.data.sample import Sample
from convcheck.judge.allowance import LIMIT, Allowance
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.exhibits import exhibit_of
from convcheck.judge.matching import in_order_of
from convcheck.judge.measure import Differences
from convcheck.judge.task import Accuracy
from convcheck.results import Element, Exhibit
from convcheck.tensors import Array, Tensors, show_shape

# Against an estimate, a sample below the first looks right, and one above the second is beyond any doubt.
_LOOKS_RIGHT = LIMIT / 2
GROSS = 64 * LIMIT
_DOUBTS_KEPT = 2
_EXHIBITS = 3


@dataclass
class OutputResult:
    shape: tuple[int, ...]
    dtype: str
    differences: Differences | None = None
    z: float = 0.0
    rules: set[str] = field(default_factory=set)
    worst: Element | None = None
    failed_samples: int = 0
    ties: int = 0
    resized_samples: int = 0
    shape_mismatch: str = ""
    """How it was missing, or had another shape or type."""

    def record(self, case: Case, got: Array, reference: Array, allowance: Allowance) -> tuple[float, tuple[int, ...]]:
        """Gives the largest z, and where it is."""
        z = allowance.score(got, reference)
        self.rules.add(allowance.rule)
        if not z.size:
            return 0.0, ()
        if allowance.rule == "exact":
            self.ties += int(np.count_nonzero((z == 0) & (got != reference)))
        index = np.unravel_index(z.argmax(), z.shape)
        self.failed_samples += bool(z[index] > LIMIT)
        if z[index] > self.z:
            self.z = float(z[index])
            self.worst = Element(case.sample.name, tuple(map(int, index)), float(got[index]), float(reference[index]))
        return float(z[index]), tuple(map(int, index))


class Judge:
    def __init__(self, error_model: ErrorModel, known_to_fail: bool = False) -> None:
        """`known_to_fail` is for a part of a model that has failed: a gross error then needs no thorough envelope."""
        self._known_to_fail = known_to_fail
        self.error_model = error_model
        self.samples = 0
        self.accuracy = Accuracy(error_model.rules.task)
        self.outputs: dict[str, OutputResult] = {}
        self.follows_graph = True
        """Whether, wherever it failed, it would have passed against the outputs of the `graph` check."""
        self.worst: tuple[float, Sample] | None = None
        """The sample that failed by most, with its z."""
        self.exhibits: list[Exhibit] = []
        self._doubts: list[tuple[float, Case, Tensors]] = []

    @property
    def failed(self) -> list[str]:
        return [name for name, output in self.outputs.items() if output.failed_samples]

    def take(self, case: Case, outputs: Tensors) -> None:
        self.samples += 1
        outputs = in_order_of(case.reference, outputs, self.error_model.rules.any_order)
        self.accuracy.take(case.sample, case.reference, outputs)
        comparable = self._measure(case, outputs)
        estimate = self.error_model.estimate(case) if comparable else None
        if estimate is None:
            self._judge(case, comparable)
            return
        scores = _scores(case, comparable, estimate)
        suspects = [name for name, z in scores.items() if z > _LOOKS_RIGHT]
        if not suspects:
            doubts = [*self._doubts, (max(scores.values()), case, comparable)]
            self._doubts = sorted((doubt for doubt in doubts if doubt[0]), key=lambda doubt: -doubt[0])[:_DOUBTS_KEPT]
        elif self._beyond_doubt(scores, suspects):
            for name in suspects:
                self.outputs[name].failed_samples += 1
        else:
            self._judge(case, comparable)

    def doubts(self, case: Case, outputs: Tensors) -> bool:
        """Whether they may be wrong, as far as can be told without an envelope."""
        estimate = self.error_model.estimate(case)
        if estimate is None and self.error_model.stats.all_given:
            estimate = self.error_model.measure(case, thorough=True)
        if estimate is None or any(shape_mismatch(outputs.get(name), y) for name, y in case.reference.items()):
            return True
        return max(_scores(case, {name: outputs[name] for name in case.reference}, estimate).values()) > _LOOKS_RIGHT

    def settle(self) -> None:
        """Judge by their own envelopes the worst of the samples that looked right."""
        for _, case, outputs in self._doubts:
            self._judge(case, outputs)
        self._doubts = []

    def _measure(self, case: Case, outputs: Tensors) -> Tensors:
        """Gives the outputs whose values can be judged."""
        comparable = {}
        excused = (
            set()
            if any(o.shape_mismatch for o in self.outputs.values())
            else self.error_model.resized_by_a_tie(case, outputs)
        )
        for name, reference in case.reference.items():
            judge = self.outputs.setdefault(name, OutputResult(reference.shape, reference.dtype.name))
            got = outputs.get(name)
            if got is not None and got.shape == reference.shape:
                differences = Differences.of(got, reference)
                judge.differences = differences + (judge.differences or Differences())
            if name in excused and outputs[name].dtype == reference.dtype:
                judge.resized_samples += 1
            elif fault := shape_mismatch(got, reference):
                judge.shape_mismatch = judge.shape_mismatch or fault
                judge.failed_samples += 1
                judge.z = math.inf
                self.follows_graph &= (
                    not shape_mismatch((case.graph_outputs or {}).get(name), got) if got is not None else False
                )
                self._note(math.inf, case)
            else:
                comparable[name] = outputs[name]
        return comparable

    def _judge(self, case: Case, outputs: Tensors) -> None:
        if not outputs:
            return
        allowances = self.error_model.measure(case)
        scores = _scores(case, outputs, allowances)
        suspects = [name for name, z in scores.items() if z > LIMIT]
        if suspects and not self._beyond_doubt(scores, suspects):
            allowances = self.error_model.measure(case, thorough=True)
        worst = {n: self.outputs[n].record(case, got, case.reference[n], allowances[n]) for n, got in outputs.items()}
        name, (z, index) = max(worst.items(), key=lambda item: item[1])
        if z and (len(self.exhibits) < _EXHIBITS or z > (self.exhibits[-1].z or 0)):
            self.exhibits = sorted(
                [*self.exhibits, exhibit_of(case, outputs, name, z, index)], key=lambda e: -(e.z or 0)
            )[:_EXHIBITS]
        if z > LIMIT:
            self._note(z, case)
        for name in suspects:
            other = (case.graph_outputs or {}).get(name)
            self.follows_graph &= not shape_mismatch(other, outputs[name]) and (
                other is not None and allowances[name].worst(outputs[name], other) <= LIMIT
            )

    def _note(self, z: float, case: Case) -> None:
        if self.worst is None or z > self.worst[0]:
            self.worst = z, case.sample

    def _beyond_doubt(self, scores: dict[str, float], suspects: list[str]) -> bool:
        """Once an output has failed, further gross errors in it need no costly second look."""
        has_failed = self._known_to_fail or all(self.outputs[name].failed_samples for name in suspects)
        return has_failed and all(scores[name] > GROSS for name in suspects)


def _scores(case: Case, outputs: Tensors, allowances: Allowances) -> dict[str, float]:
    return {name: allowances[name].worst(got, case.reference[name]) for name, got in outputs.items()}


def shape_mismatch(got: Array | None, reference: Array) -> str:
    if got is None:
        return "is missing"
    if got.shape != reference.shape:
        return f"has shape {show_shape(got.shape)} where the reference has {show_shape(reference.shape)}"
    return "" if got.dtype == reference.dtype else f"is {got.dtype} where the reference is {reference.dtype}"
