"""`conformance`: which operators a backend gets right, gets wrong without a word, or refuses."""

import functools
import re
from collections import Counter
from dataclasses import dataclass

from convcheck.build.backends import make_backend
from convcheck.build.spec import parse_spec
from convcheck.defaults import TIMEOUT
from convcheck.engine.loop import Progress
from convcheck.errors import Crashed, UsageError
from convcheck.kit.attempts import Outcome, attempt, outputs_of
from convcheck.kit.cases import NodeCase, plain_cases
from convcheck.workers.pool import WorkerPool


@dataclass(frozen=True)
class Attempt:
    case: str
    operator: str
    outcome: Outcome
    message: str


@dataclass(frozen=True)
class Support:
    attempts: tuple[Attempt, ...]

    def by_operator(self) -> dict[str, Counter[Outcome]]:
        table: dict[str, Counter[Outcome]] = {}
        for one in sorted(self.attempts, key=lambda one: one.operator):
            table.setdefault(one.operator, Counter())[one.outcome] += 1
        return table


def conformance(
    backend: str, match: str = "", *, timeout: float = TIMEOUT, progress: Progress | None = None
) -> Support:
    """`match` is a regular expression for the cases' names or operators. Raises `CheckStopped` if it is unavailable."""
    if make_backend(parse_spec(backend)).source_form:
        raise UsageError(f"'{backend}' is not built from a graph, so ONNX's cases cannot run on it.")
    try:
        pattern = re.compile(match, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"--match '{match}' is not a regular expression: {error}.") from error
    cases = [case for case in plain_cases() if pattern.search(case.name) or pattern.search(case.operator)]
    if not cases:
        raise UsageError(f"--match '{match}' matches no case. Give an operator's name, such as Conv.")
    attempts, worker = [], None
    with WorkerPool(timeout) as pool:
        for number, case in enumerate(cases, start=1):
            (progress or (lambda _: None))(f"comparing case {number:,} of {len(cases):,}")
            if worker is None or not worker.alive:
                (worker := pool.spawn(backend)).hold(_Examiner, backend, limit=timeout)
            try:
                outcome, message = worker.call("attempt", case, doing="running it", limit=timeout)
            except Crashed as error:
                outcome, message = "refused", str(error)
            attempts.append(Attempt(case.name, case.operator, outcome, message))
    return Support(tuple(attempts))


class _Examiner:
    """Inside the worker."""

    def __init__(self, spec: str) -> None:
        make_backend(parse_spec(spec)).require()
        self._run = functools.partial(outputs_of, spec)

    def attempt(self, case: NodeCase) -> tuple[Outcome, str]:
        return attempt(self._run, case)
