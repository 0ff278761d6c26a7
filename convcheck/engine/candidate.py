"""A candidate computes the outputs of one check. Each kind of check has its own subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from convcheck.build.requests import BuildInfo
from convcheck.data.probes.sizes import Declared
from convcheck.data.sample import Sample
from convcheck.engine.quantized import StudyClient
from convcheck.errors import CheckStopped, Failed
from convcheck.graph.narrowing import Precision
from convcheck.graph.plan import Plan
from convcheck.results import Check
from convcheck.sources.opening import OpenModel
from convcheck.sources.translations import Translations
from convcheck.state import State
from convcheck.tensors import Tensors
from convcheck.timing.stopwatch import Stopwatch
from convcheck.workers.pool import WorkerPool

Task = Callable[[], Tensors]
"""Computes a candidate's outputs for one sample. It may raise `CheckStopped`."""

_MAX_TIMINGS = 1000
_MAX_SHAPES = 100


@dataclass
class History:
    """The record of a candidate's builds and runs. A checkpoint saves it, and a cluster node sends it back."""

    info: BuildInfo = field(default_factory=BuildInfo)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    timings: list[float] = field(default_factory=list)
    """The seconds that each run took."""
    shapes: list[str] = field(default_factory=list)
    """The input shapes of each build."""
    position: int = 0
    """How many of the dataset's samples it is done with."""

    def add_info(self, info: BuildInfo) -> None:
        self.info = self.info.merged(info)

    def add_shapes(self, shapes: str) -> None:
        if shapes not in self.shapes and len(self.shapes) < _MAX_SHAPES:
            self.shapes.append(shapes)

    def add_run(self, seconds: float) -> None:
        self.stopwatch.add("run", seconds)
        if len(self.timings) < _MAX_TIMINGS:
            self.timings.append(seconds)

    def extend(self, later: "History") -> None:
        """Add the builds and runs that took place on another machine."""
        self.add_info(later.info)
        self.stopwatch.add("build", later.stopwatch.seconds.get("build", 0.0))
        for shapes in later.shapes:
            self.add_shapes(shapes)
        for seconds in later.timings:
            self.add_run(seconds)

    def latency_ms(self) -> dict[str, float]:
        timings = sorted(self.timings[1:] or self.timings)  # The first run warms up.
        return {"median": 1000 * timings[len(timings) // 2]} if timings else {}


class Candidate(ABC):
    """A backend or a port, whose outputs are compared with the reference.

    `start` and `task` may spawn a worker, so they are only for the thread that entered the pool.
    """

    is_simulated = False
    is_live = False
    """Whether it is an object in the caller's process. Its tasks must then run on the caller's thread."""
    left_out: str | None = None
    """Why it did not get one of the user's samples, if so."""
    exclusive: object = None
    """A resource, such as a remote board, that only one candidate can use at a time."""

    def __init__(self, name: str, precision: Precision, plan: Plan | None = None) -> None:
        self.name = name
        self.precision = judged_precision(precision)
        self.plan = plan
        self.history = History()
        self.libraries: tuple[str, ...] = ()
        """The distributions whose versions the report lists."""
        self.stopped: CheckStopped | None = None
        """The error that ended it early."""
        self.stopped_on: Sample | None = None
        """The sample that raised that error, if it can be tried again on parts of the model."""
        self.study: StudyClient | None = None
        """That of its quantized graph, if the source is a float model."""

    @abstractmethod
    def start(self, pool: WorkerPool) -> None:
        """Begin to import and load, without waiting for that. Further calls do nothing."""

    @abstractmethod
    def task(self, pool: WorkerPool, translations: Translations, inputs: Tensors, reference: Tensors) -> Task:
        """Prepare the run of one sample, or raise `CheckStopped`. The outputs will be named as in `reference`."""

    @abstractmethod
    def declared_shapes(self, model: OpenModel) -> Declared:
        """Say which input shapes it takes as it is. It must have run a sample."""

    @abstractmethod
    def run_calls(
        self, model: OpenModel, state: State, calls: Sequence[Tensors], references: Sequence[Tensors]
    ) -> Iterator[Tensors]:
        """Yield the outputs of calls that share its own state. Raise `Unsupported` if it cannot be stepped."""

    def takes_state(self, model: OpenModel, state: State) -> bool:
        """Tell whether it can be given the source's state as further inputs."""
        return True

    def refusal(self, inputs: Tensors) -> str | None:
        """Say why it is not to get these inputs, since they would take another build. Return None if it may."""
        return None

    @abstractmethod
    def close(self) -> None:
        """End its worker."""

    def stop(self, error: CheckStopped, sample: Sample | None = None) -> None:
        """End the check early, because `sample`, or its start, raised `error`."""
        self.stopped = error
        if isinstance(error, Failed):
            self.history.add_info(BuildInfo(regions=error.regions))
        self.close()

    def recover(self, pool: WorkerPool, error: CheckStopped) -> bool:
        """Return True if the task that raised `error` should be made and run again, because it will go another way."""
        return False

    def graphs_of(self, translations: Translations) -> Translations:
        """Get the graphs that it stands for, given the source's."""
        return translations

    def shares_draws(self) -> bool:
        """Tell whether it gets the same draws as the source, if that is random."""
        return True

    def identity(self, pool: WorkerPool) -> str:
        """Describe all of it that must be the same for a run to be resumed."""
        return f"{self.name} in {self.precision} {self.plan or ''}"

    def blank_check(self) -> Check:
        """Make its entry for the report, without the verdict."""
        info = self.history.info
        has_run = bool(self.history.timings) and not self.is_simulated
        plan_steps = self.plan.summary() if self.plan else ()
        return Check(
            self.name,
            "inconclusive",
            simulated=self.is_simulated,
            regions=tuple(replace(region, ran=has_run) for region in info.regions),
            partition=info.partition,
            latency_ms=self.history.latency_ms(),
            notes=(*info.notes, *(f"plan: {step}" for step in plan_steps)),
            shapes=tuple(self.history.shapes),
            size_ranges=info.size_ranges,
            durations_s=self.history.stopwatch.seconds,
        )


def judged_precision(precision: Precision) -> Precision:
    """Get the precision whose envelope applies.

    The reference is no more exact than the model's own types. Between its quantizers, an int8 model is a float32 one.
    """
    return "fp32" if precision in ("fp64", "int8") else precision
