"""Extending the plan of an int8 backend: the cheapest layers to keep in float, so that the gates hold."""

from collections.abc import Iterator

from convcheck.engine.backends import BackendCandidate
from convcheck.engine.int8 import Int8Translations
from convcheck.engine.quantized import StudyClient
from convcheck.engine.running import Run
from convcheck.envelopes.allowance import LIMIT, by_tolerance
from convcheck.graph.origin import describe
from convcheck.graph.plan import Plan, Remedy
from convcheck.judge.case import Case
from convcheck.judge.loss import LossMeter
from convcheck.judge.rules import Rules
from convcheck.judge.task import Accuracy
from convcheck.quantization.float_layers import Layers, cheapest_floats, share_left
from convcheck.quantization.judge import QuantizedJudge
from convcheck.results import QuantizedLayer, Report
from convcheck.sources.opening import OpenModel

_OF_KERNELS = ("backend", "region", "host", "schedules", "lowering")
_TIGHTER = 0.8
"""The share of its error that a set may leave, after one that was enough in the study and not on the backend."""


class Int8Planner:
    """It tries sets of layers on the study of the first run, which takes no build. The next run confirms one."""

    def __init__(self, plan: Plan, rules: Rules) -> None:
        self.plan = plan
        self._start = plan
        self._rules = rules
        self._study: StudyClient | None = None
        self._layers: tuple[QuantizedLayer, ...] = ()
        self._in_float: Layers = frozenset()
        self._has_seen_all = False

    def extend(self, run: Run, report: Report) -> None:
        for candidate in run.checks.backends:
            judge = run.judges[candidate]
            if isinstance(judge, QuantizedJudge) and judge.weighing is not None:
                self._keep_ranges(candidate)
                wrong = [
                    node for one in report[candidate.name].culprits if one.stage in _OF_KERNELS for node in one.nodes
                ]
                if kept := frozenset(wrong) & {layer.node for layer in judge.weighing.layers}:
                    self._start = self._start.with_step(_remedy(run.model, kept, "the backend computes them wrongly"))
                elif judge.loses_too_much:
                    self._choose(run.model, candidate, judge)
        self.plan = self._start
        if self._in_float:
            self.plan = self.plan.with_step(_remedy(run.model, self._in_float, "the cheapest that make the gates hold"))

    def _keep_ranges(self, candidate: BackendCandidate) -> None:
        assert isinstance(candidate.graphs, Int8Translations)
        self._start = self._start.model_copy(update={"ranges": tuple(candidate.graphs.clip_ranges.items())})

    def _choose(self, model: OpenModel, candidate: BackendCandidate, judge: QuantizedJudge) -> None:
        """Try sets on the samples that the judge has kept, and on all of them if that has not been enough."""
        assert judge.weighing is not None
        is_first = self._study is None
        most_left = _TIGHTER * share_left(self._layers, self._in_float) if self._has_seen_all else 1.0
        if is_first:
            self._study, self._layers = candidate.study, judge.weighing.layers
        uses_all = not is_first or len(judge.kept) == judge.samples

        def cases() -> Iterator[Case]:
            return self._all_cases(model) if uses_all and len(judge.kept) < judge.samples else iter(judge.kept)

        chosen = cheapest_floats(self._layers, lambda layers: self._holds(layers, cases()), most_left)
        self._has_seen_all = uses_all
        if chosen is not None and not chosen and not self._has_seen_all:
            self._choose(model, candidate, judge)
        elif chosen is not None:
            self._in_float = chosen or frozenset([self._layers[0].node])

    def _all_cases(self, model: OpenModel) -> Iterator[Case]:
        for sample in model.dataset.samples():
            yield Case(sample, self._rules.judged(model.reference.outputs(sample)))

    def _holds(self, in_float: Layers, cases: Iterator[Case]) -> bool:
        assert self._study is not None
        rules = self._rules
        meter, accuracy = LossMeter(rules.gates, rules.task.output), Accuracy(rules.task)
        for case in cases:
            self._study.trace(case.sample.inputs, case.reference)
            outputs = rules.unmasked(case, self._study.run_with_floats(case.sample.inputs, in_float))
            meter.add(case.reference, outputs)
            accuracy.add(case.sample, case.reference, outputs)
            for name, reference in case.reference.items():
                tolerance = rules.tolerance_for(name)
                if tolerance and by_tolerance(reference, tolerance).worst(outputs[name], reference) > LIMIT:
                    return False
        return not meter.faults() and not accuracy.faults()


def _remedy(model: OpenModel, layers: Layers, why: str) -> Remedy:
    assert model.graph is not None
    nodes = [node for node in model.graph.graph if node.name in layers]
    names = tuple(str(node.name) for node in nodes)
    return Remedy(action="float32", nodes=names, what=tuple(map(describe, nodes)), why=why)
