"""Running parts of a model on a backend, and judging what they give as a whole run would be judged."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from convcheck.build.backends import GRAPH_SPEC, precision_of
from convcheck.build.builder import BuildInfo, BuildRequest
from convcheck.build.spec import Spec
from convcheck.data.sample import Sample
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.envelopes import Envelopes
from convcheck.errors import CheckStopped, Status
from convcheck.graph import storage
from convcheck.graph.model import Node, name_of
from convcheck.graph.plan import Plan
from convcheck.judge.allowance import LIMIT, distance
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import GROSS, shape_mismatch
from convcheck.judge.rules import Rules
from convcheck.locate.parts import Cutter, Part, Values, results_of, side_by_side
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors, specs_of
from convcheck.workers.pool import WorkerPool

_T = TypeVar("_T")
_NODES_AT_ONCE = 96


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Finding:
    """How one part came out. `status` is `fail` for wrong numbers."""

    status: Status
    message: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    allowances: Allowances = field(default_factory=dict)
    facts: BuildInfo = field(default_factory=BuildInfo)

    @property
    def z(self) -> float:
        return max(self.scores.values(), default=0.0)

    @property
    def max_abs(self) -> float | None:
        return max((error for name, error in self.errors.items() if self.scores[name] > LIMIT), default=None)

    def of_part(self, number: int) -> "Finding":
        """Of parts that ran side by side."""

        def own(table: dict[str, _T]) -> dict[str, _T]:
            return {name.partition(":")[2]: item for name, item in table.items() if name.startswith(f"{number}:")}

        if not self.scores:
            return self
        scores = own(self.scores)
        return Finding(
            "fail" if max(scores.values(), default=0) > LIMIT else "pass",
            "",
            scores,
            own(self.errors),
            own(self.allowances),
        )


def in_batches(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _NODES_AT_ONCE] for start in range(0, len(items), _NODES_AT_ONCE))


class SubgraphRunner:
    """One worker, which is started again whenever a part kills it."""

    _numbers = itertools.count()

    def __init__(self, pool: WorkerPool, envelopes: Envelopes, candidate: BackendCandidate, seconds: float) -> None:
        self.pool, self._envelopes, self._candidate = pool, envelopes, candidate
        self.deadline = time.monotonic() + seconds
        self.builds: list[int] = []
        """The number of nodes in each part that was built."""

    def path(self, suffix: str) -> Path:
        return self.pool.scratch / f"part-{next(self._numbers)}{suffix}"

    def saved(self, part: Part) -> Path:
        storage.save_beside_weights(part.graph, path := self.path(".onnx"))
        return path

    def run(self, spec: Spec, order: BuildRequest, inputs: Tensors) -> tuple[Tensors, BuildInfo]:
        """Raises `CheckStopped`."""
        result: tuple[Tensors, BuildInfo] = self._call("run_once", spec, order, inputs)
        return result

    def prepared(self, spec: Spec, part: Part, plan: Plan | None) -> Path:
        """The graph that the backend gets for the part, after all of our passes."""
        self._call(
            "write_prepared",
            spec,
            BuildRequest(self.saved(part), specs_of(part.inputs), (), plan=plan),
            path := self.path(".onnx"),
        )
        return path

    def trace(self, cutter: Cutter, inputs: Tensors, spec: Spec = GRAPH_SPEC, plan: Plan | None = None) -> TensorStore:
        """Every tensor of the graph, a stretch of nodes at a time."""
        store = TensorStore(self.path(".tensors"))
        for name, array in inputs.items():
            store.add(name, array)
        for nodes in in_batches(list(cutter.graph.graph)):
            if outputs := results_of(nodes):
                part = cutter.part(nodes, store, outputs)
                order = BuildRequest(self.saved(part), specs_of(part.inputs), (), plan=plan)
                for name, array in self.run(spec, order, part.inputs)[0].items():
                    store.add(name, array)
        return store

    def probe(self, spec: Spec, part: Part, plan: Plan | None = None, rules: Rules | None = None) -> Finding:
        if not part.expected:
            return Finding("pass")
        path = self.saved(part)
        self.builds.append(len(part.graph.graph))
        try:
            got, facts = self.run(spec, BuildRequest(path, specs_of(part.inputs), (), plan=plan), part.inputs)
        except CheckStopped as error:
            return Finding(error.status, str(error))
        return self.judge(path, part.inputs, part.expected, got, spec, plan, facts, rules)

    def probe_each(
        self, spec: Spec, cutter: Cutter, nodes: Sequence[Node], values: Values, plan: Plan | None
    ) -> Iterator[Finding]:
        """Each node on the reference's values, many to a build."""
        for batch in in_batches(nodes):
            finding = self.probe(spec, side_by_side([cutter.part([node], values) for node in batch]), plan)
            if finding.scores or len(batch) == 1:
                yield from map(finding.of_part, range(len(batch)))
            else:
                for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                    yield from self.probe_each(spec, cutter, half, values, plan)

    def judge(
        self,
        graph: Path | None,
        inputs: Tensors,
        expected: Tensors,
        got: Tensors,
        spec: Spec,
        plan: Plan | None = None,
        facts: BuildInfo | None = None,
        rules: Rules | None = None,
    ) -> Finding:
        """Without `graph` there is no envelope."""
        precision, facts = "fp32" if precision_of(spec) == "fp64" else precision_of(spec), facts or BuildInfo()
        make = functools.partial(self._envelopes.make_from, graph or "there is no graph", precision, plan)
        error_model, case = ErrorModel(make, rules or Rules(), precision), Case(Sample(inputs, ""), expected)
        misfits = {name: fault for name, y in expected.items() if (fault := shape_mismatch(got.get(name), y))}
        for thorough in (False, True):
            allowances = error_model.measure(case, thorough)
            scores = {n: math.inf if n in misfits else allowances[n].worst(got[n], y) for n, y in expected.items()}
            if not any(LIMIT < z < GROSS for z in scores.values()):
                break
        errors = {n: float(distance(got[n], y).max(initial=0)) for n, y in expected.items() if n not in misfits}
        overflows = error_model.stats.overflows if precision != "fp32" else ()
        fault = (
            facts.fault or next(iter(overflows), None) or next((f"its result {why}" for why in misfits.values()), "")
        )
        return Finding(
            "fail" if fault or max(scores.values()) > LIMIT else "pass", fault, scores, errors, allowances, facts
        )

    def _call(self, method: str, *arguments: object) -> Any:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        try:
            return self._candidate.ask(self.pool, method, *arguments, limit=min(left + 1, self.pool.timeout))
        except CheckStopped:
            if time.monotonic() > self.deadline:
                raise OutOfTime from None
            raise


def ids_of(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(map(name_of, nodes))
