"""What the searches of all kinds of check share: their options, their time limit and their record."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from convcheck.build.client import BuilderClient
from convcheck.data.sample import Sample
from convcheck.engine.candidate import Candidate
from convcheck.engine.running import Run
from convcheck.errors import CheckStopped, Status, UsageError, counted, listing
from convcheck.graph.model import Graph, name_of
from convcheck.locate.layers import matching_nodes
from convcheck.locate.outcome import Outcome
from convcheck.locate.parts import Cutter
from convcheck.locate.runner import OutOfTime, SubgraphRunner
from convcheck.locate.suspect import Suspect
from convcheck.results import Check, Search

_C = TypeVar("_C", bound=Candidate)


@dataclass(frozen=True)
class LocateOptions:
    search: bool
    """Whether to search for culprits. The other options apply even if not."""
    seconds: float
    """The time limit for each check."""
    layers: bool = False
    dump: tuple[str, ...] = ()
    reproduce: tuple[str, ...] = ()
    stop_statuses: tuple[Status, ...] = ("crashed",)
    """The statuses, apart from `fail`, whose cause is searched for."""
    on_found: Callable[[Suspect, Outcome], None] | None = None
    """Called after each search of a backend that is built from the graph, while its worker is still there."""

    @property
    def asks_for_details(self) -> bool:
        """Whether there is work to do for a check that has passed."""
        return bool(self.layers or self.dump or self.reproduce)

    def check_names(self, graph: Graph | None) -> None:
        """Raise `UsageError` if a pattern matches no node."""
        nodes = list(graph.graph) if graph else []
        for flag, patterns in (("--dump", self.dump), ("--reproduce", self.reproduce)):
            for pattern in patterns:
                if not matching_nodes(nodes, [pattern]):
                    raise UsageError(
                        f"{flag} '{pattern}' names no node, module or tensor. "
                        f"The nodes are: {listing(map(name_of, nodes), 12)}."
                    )


@dataclass(frozen=True)
class Subject:
    """A check to examine, and the sample to do it on."""

    check: Check
    sample: Sample
    needs_search: bool
    """Whether to search for culprits. If not, only regions and the details that were asked for are examined."""
    inherits_fault: bool
    """Whether it failed only by agreeing with a wrong graph."""


class Locator(ABC, Generic[_C]):
    """Examines one check. A subclass implements `examine` for one kind of candidate."""

    def __init__(self, run: Run, candidate: _C, subject: Subject, options: LocateOptions) -> None:
        self.model = run.model
        failure = run.probe_failure(candidate)
        self.judge = (failure and failure.finding.judge) or run.judges[candidate]
        self.rules = run.judges[candidate].error_model.rules
        self.candidate = candidate
        self.subject = subject
        self.options = options
        self.outcome = Outcome()
        self.runner = SubgraphRunner(run.model.pool, run.envelopes, self.builder(), options.seconds)

    @abstractmethod
    def builder(self) -> BuilderClient:
        """Choose the worker that builds the parts."""

    @abstractmethod
    def examine(self) -> None:
        """Fill `outcome`. May raise `OutOfTime` or `CheckStopped`, and what it has found by then is kept."""

    def locate(self) -> Search | None:
        """Run `examine`, and return the report's record of the search if there is anything to say."""
        outcome = self.outcome
        start = time.monotonic()
        try:
            self.examine()
        except OutOfTime:
            outcome.is_complete = False
            outcome.message = self._out_of_time_message()
        except CheckStopped as error:
            outcome.is_complete = False
            outcome.message = f"the search could not go on: {error}"
            self.model.source.restart_if_dead()
        if not (self.subject.needs_search or outcome.culprits or outcome.message):
            return None
        return Search(
            complete=outcome.is_complete,
            message=outcome.message,
            sample=self.subject.sample.name,
            builds=tuple(self.runner.builds),
            seconds=round(time.monotonic() - start, 2),
            suspects=tuple(outcome.suspects),
        )

    def cutter(self) -> Cutter:
        """Make a cutter for the graph that takes the sample."""
        return Cutter(self.candidate.graphs_of(self.model.translations).graph_for(self.subject.sample.inputs).graph)

    def _out_of_time_message(self) -> str:
        message = f"the search ran out of its {self.options.seconds:g} s"
        if suspects := self.outcome.suspects:
            message += f", having narrowed a fault down to {counted(len(suspects), 'node')}: {listing(suspects)}"
        return f"{message}. --locate-time gives it more"
