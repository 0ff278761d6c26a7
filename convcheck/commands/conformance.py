"""`conformance`: find out which operators a backend gets right, gets silently wrong, or refuses."""

import dataclasses
import functools
import re
from collections import Counter
from dataclasses import dataclass

from convcheck.build.backends import make_backend, require_no_calibration
from convcheck.build.offload import Offload
from convcheck.build.spec import parse_spec
from convcheck.defaults import TIMEOUT
from convcheck.errors import Crashed, Unavailable, UsageError
from convcheck.kit.attempts import Outcome, attempt, attempt_build, outputs_of
from convcheck.kit.cases import NodeCase, plain_cases
from convcheck.progress import Progress, report_progress
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout, Worker


@dataclass(frozen=True)
class Attempt:
    """The result of one case."""

    case: str
    operator: str
    outcome: Outcome
    message: str


@dataclass(frozen=True)
class Support:
    attempts: tuple[Attempt, ...]
    not_run: str | None = None
    """Why the cases were only built, if they were."""

    def by_operator(self) -> dict[str, Counter[Outcome]]:
        """Count the outcomes of each operator's cases."""
        table: dict[str, Counter[Outcome]] = {}
        for result in sorted(self.attempts, key=lambda result: result.operator):
            table.setdefault(result.operator, Counter())[result.outcome] += 1
        return table


def conformance(
    backend: str, match: str = "", *, timeout: float = TIMEOUT, progress: Progress | None = None
) -> Support:
    """Run ONNX's operator cases on a backend. Raise `CheckStopped` if it is unavailable.

    `match` is a regular expression for the names or operators of the cases to run. An accelerator that lacks its
    device, but can build without it, only builds them.
    """
    if make_backend(parse_spec(backend)).source_form:
        raise UsageError(f"'{backend}' is not built from a graph, so ONNX's cases cannot run on it.")
    require_no_calibration(parse_spec(backend))
    cases = _matching_cases(match)
    attempts = []
    worker: Worker[_CaseRunner] | None = None
    not_run = None
    with WorkerPool(timeout) as pool:
        for number, case in enumerate(cases, start=1):
            report_progress(progress, f"comparing case {number:,} of {len(cases):,}", "count")
            if worker is None or not worker.process.is_alive:
                worker = pool.spawn(backend, _CaseRunner, backend)
                not_run = worker.call(Timeout(timeout, "starting"), _CaseRunner.not_run)
            try:
                outcome, message = worker.call(Timeout(timeout, "running the case"), _CaseRunner.attempt, case)
            except Crashed as error:
                attempts.append(Attempt(case.name, case.operator, "refused", str(error)))
            else:
                attempts.append(Attempt(case.name, case.operator, outcome, message))
    return Support(tuple(attempts), not_run)


def _matching_cases(match: str) -> list[NodeCase]:
    try:
        pattern = re.compile(match, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"--match '{match}' is not a regular expression: {error}.") from error
    cases = [case for case in plain_cases() if pattern.search(case.name) or pattern.search(case.operator)]
    if not cases:
        raise UsageError(f"--match '{match}' matches no case. Give an operator's name, such as Conv.")
    return cases


class _CaseRunner:
    """The object in the backend's worker."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._not_run: str | None = None
        backend = make_backend(parse_spec(spec))
        try:
            backend.require()
        except Unavailable as error:
            if not isinstance(backend, Offload) or backend.simulate:
                raise
            simulation = dataclasses.replace(backend, simulate=True)
            if not simulation.builds_engines:
                raise
            simulation.require()
            self._not_run = str(error)

    def not_run(self) -> str | None:
        return self._not_run

    def attempt(self, case: NodeCase) -> tuple[Outcome, str]:
        if self._not_run is not None:
            return attempt_build(f"{self._spec}:simulate", case)
        return attempt(functools.partial(outputs_of, self._spec), case)
