"""Running parts of a model in a worker, and judging them with the same `Judge` as a whole model."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from convcheck.build.backends import GRAPH_SPEC, precision_of
from convcheck.build.builder import Builder
from convcheck.build.client import BuilderClient
from convcheck.build.requests import BuildInfo, BuildRequest
from convcheck.build.spec import Spec
from convcheck.data.sample import Sample
from convcheck.engine.candidate import judged_precision
from convcheck.engine.envelopes import Envelopes
from convcheck.envelopes.allowance import LIMIT
from convcheck.errors import CheckStopped, Status
from convcheck.graph import storage
from convcheck.graph.model import Node
from convcheck.graph.narrowing import Precision
from convcheck.graph.plan import Plan
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.task import Task
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.judge.widening import Rerun, widenings_for
from convcheck.locate.parts import Cutter, Part, Values, of_part, results_of, side_by_side
from convcheck.results import Check
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors, specs_of
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout

_T = TypeVar("_T")
_P = ParamSpec("_P")

_NODES_PER_BUILD = 96


class OutOfTime(Exception):
    """The search has used up its `--locate-time`."""


@dataclass(frozen=True)
class Finding:
    """The result of one part. The dicts are keyed by its outputs, and are empty if it did not run."""

    status: Status
    message: str = ""
    """Why it stopped, or why it fails if that is not for its values."""
    scores: dict[str, float] = field(default_factory=dict)
    """The largest z."""
    errors: dict[str, float] = field(default_factory=dict)
    """The largest absolute error."""
    allowances: Allowances = field(default_factory=dict)
    info: BuildInfo = field(default_factory=BuildInfo)

    @property
    def z(self) -> float:
        return max(self.scores.values(), default=0.0)

    @property
    def max_abs(self) -> float | None:
        """The largest error of any output that fails."""
        return max((error for name, error in self.errors.items() if self.scores[name] > LIMIT), default=None)

    def of_part(self, number: int) -> "Finding":
        """Extract the result of one of several parts that ran `side_by_side`."""
        if not self.scores:
            return self
        scores = of_part(number, self.scores)
        status: Status = "fail" if max(scores.values(), default=0) > LIMIT else "pass"
        return Finding(status, "", scores, of_part(number, self.errors), of_part(number, self.allowances))


def in_batches(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    """Split nodes, or parts, into groups that are small enough for one build."""
    return (items[start : start + _NODES_PER_BUILD] for start in range(0, len(items), _NODES_PER_BUILD))


class SubgraphRunner:
    """Builds parts in one worker, which is started again whenever a part kills it.

    After `seconds`, every method that needs the worker raises `OutOfTime`.
    """

    _file_numbers = itertools.count()

    def __init__(self, pool: WorkerPool, envelopes: Envelopes, builder: BuilderClient, seconds: float) -> None:
        self.builds: list[int] = []
        """The number of nodes in each part that was probed."""
        self._pool = pool
        self._envelopes = envelopes
        self._builder = builder
        self._deadline = time.monotonic() + seconds

    def close(self) -> None:
        self._builder.close()

    @property
    def seconds_left(self) -> float:
        """Raises `OutOfTime` if there are none."""
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise OutOfTime
        return seconds

    def new_path(self, suffix: str) -> Path:
        return self._pool.scratch / f"part-{next(self._file_numbers)}{suffix}"

    def request_for(self, part: Part, plan: Plan | None = None) -> BuildRequest:
        """Save a part where the worker can read it, and describe its build."""
        path = self.new_path(".onnx")
        storage.save_beside_weights(part.graph, path)
        return BuildRequest(path, specs_of(part.inputs), plan=plan)

    def run(self, spec: Spec, request: BuildRequest, inputs: Tensors) -> tuple[Tensors, BuildInfo]:
        """Build and run once. May raise `CheckStopped`."""
        return self._call(Builder.run_once, spec, request, inputs)

    def prepared(self, spec: Spec, part: Part, plan: Plan | None) -> Part:
        """Put a part through our passes, as for the backend `spec`."""
        path = self.new_path(".onnx")
        self._call(Builder.write_prepared, spec, self.request_for(part, plan), path)
        return dataclasses.replace(part, graph=storage.load(path))

    def trace(self, cutter: Cutter, inputs: Tensors, spec: Spec = GRAPH_SPEC, plan: Plan | None = None) -> TensorStore:
        """Compute every tensor of the graph, a batch of nodes at a time."""
        store = TensorStore(self.new_path(".tensors"))
        for name, array in inputs.items():
            store.add(name, array)
        for nodes in in_batches(list(cutter.graph.graph)):
            if results := results_of(nodes):
                part = cutter.part(nodes, store, results)
                outputs, _ = self.run(spec, self.request_for(part, plan), part.inputs)
                for name, array in outputs.items():
                    store.add(name, array)
        return store

    def probe(self, spec: Spec, part: Part, plan: Plan | None = None, rules: Rules | None = None) -> Finding:
        """Build, run and judge a part. An error of the backend becomes the finding's status."""
        if not part.expected:
            return Finding("pass")
        request = self.request_for(part, plan)
        self.builds.append(len(part.graph.graph))
        try:
            got, info = self.run(spec, request, part.inputs)
        except CheckStopped as error:
            return Finding(error.status, str(error))

        def rerun(inputs: Tensors, _: Tensors) -> Tensors | None:
            try:
                return self.run(spec, request, inputs)[0]
            except CheckStopped:
                return None

        return self.judge(request.path, part.inputs, part.expected, got, precision_of(spec), plan, info, rules, rerun)

    def probe_each(
        self, spec: Spec, cutter: Cutter, nodes: Sequence[Node], values: Values, plan: Plan | None
    ) -> Iterator[Finding]:
        """Probe each node on its own, with many in one build. A batch that does not build is split in half."""
        for batch in in_batches(nodes):
            finding = self.probe(spec, side_by_side([cutter.part([node], values) for node in batch]), plan)
            if finding.scores or len(batch) == 1:
                yield from map(finding.of_part, range(len(batch)))
            else:
                middle = len(batch) // 2
                yield from self.probe_each(spec, cutter, batch[:middle], values, plan)
                yield from self.probe_each(spec, cutter, batch[middle:], values, plan)

    def judge(
        self,
        graph: Path | None,
        inputs: Tensors,
        expected: Tensors,
        got: Tensors,
        precision: Precision,
        plan: Plan | None = None,
        info: BuildInfo | None = None,
        rules: Rules | None = None,
        rerun: Rerun | None = None,
    ) -> Finding:
        """Judge a part's outputs by the envelope of `graph`, or by the scale-relative default if it has none."""
        precision = judged_precision(precision)
        info = info or BuildInfo()
        rules = dataclasses.replace(rules or Rules(), task=Task())  # A part has no labels to be accurate on.
        rules = dataclasses.replace(rules, only=(), ignore=(), mask_by=None)  # Nor has it the model's names.
        rules = rules.for_model(None, inputs, expected)
        error_model = ErrorModel(functools.partial(self._envelopes.of_graph, graph, precision, plan), rules, precision)
        judge = Judge(error_model, widenings_for(error_model, rerun), known_to_fail=True)
        case = Case(Sample(inputs, ""), expected)
        judge.add_sample(case, got)
        verdict = conclude(Check("part", "inconclusive"), judge, CheckContext(fault=info.fault))
        return Finding(
            status="fail" if verdict.status == "fail" else "pass",  # Only a failure points to a culprit.
            message=info.fault or _fault_apart_from_values(judge),
            scores={name: result.z for name, result in judge.outputs.items()},
            errors={
                name: result.differences.max_abs
                for name, result in judge.outputs.items()
                if result.differences is not None and not result.shape_mismatch
            },
            allowances=judge.last_allowances,
            info=info,
        )

    def _call(self, method: Callable[Concatenate[Builder, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        timeout = Timeout(min(self.seconds_left + 1, self._pool.timeout), "building or running a part")
        try:
            return self._builder.running(self._pool).call(timeout, method, *args, **kwargs)
        except CheckStopped:
            if time.monotonic() > self._deadline:
                raise OutOfTime from None
            raise


def _fault_apart_from_values(judge: Judge) -> str:
    """Describe a part's first overflow or wrong shape. Return "" if it has neither."""
    if judge.overflow_fails:
        return judge.overflows[0]
    for result in judge.outputs.values():
        if result.shape_mismatch:
            return f"its result {result.shape_mismatch}"
    return ""
