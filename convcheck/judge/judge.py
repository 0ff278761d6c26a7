"""The judge: compares one check's outputs with the reference, sample by sample.

An envelope is costly, so there are three levels of effort. Most samples of a long dataset are only screened against an
estimate. A sample that looks wrong gets its own quick envelope, and one that exceeds that gets a thorough envelope.
"""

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

GROSS = 64 * LIMIT
"""The z above which an error is too large for a better envelope to explain."""
_SCREENING_LIMIT = LIMIT / 2
"""The largest z that looks right against an estimated envelope."""
_MAX_RECHECKS = 2
_MAX_EXHIBITS = 3


@dataclass
class OutputResult:
    """How one output has compared with the reference over the samples so far."""

    shape: tuple[int, ...]
    dtype: str
    differences: Differences | None = None
    z: float = 0.0
    """The largest z so far. `worst` is the element that had it."""
    rules: set[str] = field(default_factory=set)
    """The rules of the allowances that it was judged by."""
    worst: Element | None = None
    failed_samples: int = 0
    ties: int = 0
    """The number of elements that differed from the reference, but were accepted as ties."""
    resized_samples: int = 0
    """The number of samples in which a tie at a threshold changed its shape."""
    shape_mismatch: str = ""
    """A description of the first time that it was missing or had the wrong shape or dtype."""

    def record(self, case: Case, got: Array, reference: Array, allowance: Allowance) -> tuple[float, tuple[int, ...]]:
        """Score one sample and add it to the totals. Return its largest z and the index of that element."""
        z = allowance.score(got, reference)
        self.rules.add(allowance.rule)
        if not z.size:
            return 0.0, ()
        if allowance.rule == "exact":
            self.ties += int(np.count_nonzero((z == 0) & (got != reference)))
        index = tuple(map(int, np.unravel_index(z.argmax(), z.shape)))
        largest = float(z[index])
        if largest > LIMIT:
            self.failed_samples += 1
        if largest > self.z:
            self.z = largest
            self.worst = Element(case.sample.name, index, float(got[index]), float(reference[index]))
        return largest, index


class Judge:
    """The running results of one check. Call `add_sample` for each sample, then `finish` and `verdict.conclude`.

    Set `known_to_fail` for a part of a model that has already failed: a gross error then needs no thorough envelope.
    """

    def __init__(self, error_model: ErrorModel, known_to_fail: bool = False) -> None:
        self.error_model = error_model
        self.samples = 0
        self.accuracy = Accuracy(error_model.rules.task)
        self.outputs: dict[str, OutputResult] = {}
        self.follows_graph = True
        """Whether every output that failed would have passed against the outputs of the `graph` check."""
        self.worst: tuple[float, Sample] | None = None
        """The largest failing z, and the sample that had it."""
        self.exhibits: list[Exhibit] = []
        self._known_to_fail = known_to_fail
        self._rechecks: list[tuple[float, Case, Tensors]] = []
        """The worst of the samples that passed screening, each with its z and its outputs, for `finish`."""

    @property
    def failed(self) -> list[str]:
        """The names of the outputs that have failed on any sample."""
        return [name for name, result in self.outputs.items() if result.failed_samples]

    def add_sample(self, case: Case, outputs: Tensors) -> None:
        """Judge the check's outputs on one sample."""
        self.samples += 1
        outputs = in_order_of(case.reference, outputs, self.error_model.rules.any_order)
        self.accuracy.add(case.sample, case.reference, outputs)
        self._add_differences(case, outputs)
        comparable = self._check_shapes(case, outputs)
        if not comparable:
            return
        estimate = self.error_model.estimate(case)
        if estimate is None:
            self._judge_by_envelope(case, comparable)
        else:
            self._screen(case, comparable, estimate)

    def may_be_wrong(self, case: Case, outputs: Tensors) -> bool:
        """Return True if the outputs may be wrong, as far as can be told without computing an envelope."""
        estimate = self.error_model.estimate(case)
        if estimate is None and self.error_model.stats.tolerances_only:
            estimate = self.error_model.measure(case, thorough=True)
        if estimate is None:
            return True
        if any(shape_mismatch(outputs.get(name), reference) for name, reference in case.reference.items()):
            return True
        scores = _largest_z(case, {name: outputs[name] for name in case.reference}, estimate)
        return max(scores.values()) > _SCREENING_LIMIT

    def finish(self) -> None:
        """Judge the worst of the samples that passed screening again, by their own envelopes."""
        for _, case, outputs in self._rechecks:
            self._judge_by_envelope(case, outputs)
        self._rechecks = []

    def _add_differences(self, case: Case, outputs: Tensors) -> None:
        for name, reference in case.reference.items():
            result = self.outputs.setdefault(name, OutputResult(reference.shape, reference.dtype.name))
            got = outputs.get(name)
            if got is not None and got.shape == reference.shape:
                result.differences = Differences.of(got, reference) + (result.differences or Differences())

    def _check_shapes(self, case: Case, outputs: Tensors) -> Tensors:
        """Fail each output that is missing or has the wrong shape or dtype. Return those whose values can be judged."""
        resized_by_a_tie: set[str] = set()
        if not any(result.shape_mismatch for result in self.outputs.values()):
            resized_by_a_tie = self.error_model.resized_by_a_tie(case, outputs)
        comparable = {}
        for name, reference in case.reference.items():
            result = self.outputs[name]
            got = outputs.get(name)
            if name in resized_by_a_tie and outputs[name].dtype == reference.dtype:
                result.resized_samples += 1
            elif mismatch := shape_mismatch(got, reference):
                result.shape_mismatch = result.shape_mismatch or mismatch
                result.failed_samples += 1
                result.z = math.inf
                if got is None or shape_mismatch(case.graph_output(name), got):
                    self.follows_graph = False
                self._update_worst(math.inf, case)
            else:
                comparable[name] = outputs[name]
        return comparable

    def _screen(self, case: Case, outputs: Tensors, estimate: Allowances) -> None:
        """Judge a sample by estimated allowances, and compute its own envelope only if the result is unclear."""
        scores = _largest_z(case, outputs, estimate)
        suspects = [name for name, z in scores.items() if z > _SCREENING_LIMIT]
        if not suspects:
            self._keep_for_recheck(max(scores.values()), case, outputs)
        elif self._is_certain_failure(scores, suspects):
            for name in suspects:
                self.outputs[name].failed_samples += 1
        else:
            self._judge_by_envelope(case, outputs)

    def _keep_for_recheck(self, z: float, case: Case, outputs: Tensors) -> None:
        if z:
            self._rechecks.append((z, case, outputs))
            self._rechecks.sort(key=lambda recheck: -recheck[0])
            del self._rechecks[_MAX_RECHECKS:]

    def _judge_by_envelope(self, case: Case, outputs: Tensors) -> None:
        """Judge a sample by its own quick envelope, or by the thorough one if it exceeds that."""
        allowances = self.error_model.measure(case)
        scores = _largest_z(case, outputs, allowances)
        suspects = [name for name, z in scores.items() if z > LIMIT]
        if suspects and not self._is_certain_failure(scores, suspects):
            allowances = self.error_model.measure(case, thorough=True)
        worst_elements = {}
        for name, got in outputs.items():
            worst_elements[name] = self.outputs[name].record(case, got, case.reference[name], allowances[name])
        worst_output = max(worst_elements, key=lambda name: worst_elements[name])
        z, index = worst_elements[worst_output]
        self._update_exhibits(case, outputs, worst_output, z, index)
        if z > LIMIT:
            self._update_worst(z, case)
        for name in suspects:
            if not _matches_graph(outputs[name], case.graph_output(name), allowances[name]):
                self.follows_graph = False

    def _update_exhibits(self, case: Case, outputs: Tensors, name: str, z: float, index: tuple[int, ...]) -> None:
        """Add an exhibit of this sample if it is among the worst so far."""
        if z and (len(self.exhibits) < _MAX_EXHIBITS or z > (self.exhibits[-1].z or 0)):
            exhibits = [*self.exhibits, exhibit_of(case, outputs, name, z, index)]
            self.exhibits = sorted(exhibits, key=lambda exhibit: -(exhibit.z or 0))[:_MAX_EXHIBITS]

    def _update_worst(self, z: float, case: Case) -> None:
        if self.worst is None or z > self.worst[0]:
            self.worst = (z, case.sample)

    def _is_certain_failure(self, scores: dict[str, float], suspects: list[str]) -> bool:
        """Return True if all the suspect outputs have failed before and are grossly wrong again.

        Such a sample is not worth the cost of a better envelope.
        """
        has_failed = self._known_to_fail or all(self.outputs[name].failed_samples for name in suspects)
        return has_failed and all(scores[name] > GROSS for name in suspects)


def _largest_z(case: Case, outputs: Tensors, allowances: Allowances) -> dict[str, float]:
    return {name: allowances[name].worst(got, case.reference[name]) for name, got in outputs.items()}


def _matches_graph(got: Array, graph_output: Array | None, allowance: Allowance) -> bool:
    """Return True if an output would pass with the `graph` check's output as its reference."""
    if graph_output is None or shape_mismatch(graph_output, got):
        return False
    return allowance.worst(got, graph_output) <= LIMIT


def shape_mismatch(got: Array | None, reference: Array) -> str:
    """Say that an output is missing, or how its shape or dtype differs from the reference's. Return "" if it fits."""
    if got is None:
        return "is missing"
    if got.shape != reference.shape:
        return f"has shape {show_shape(got.shape)} where the reference has {show_shape(reference.shape)}"
    if got.dtype != reference.dtype:
        return f"is {got.dtype} where the reference is {reference.dtype}"
    return ""
