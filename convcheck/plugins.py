"""What a frontend, a backend and an accelerator must do.

The process that the user started imports a plug-in's module to check options and to recognise files, so that
module must import its framework inside its methods, which run in a worker.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, Node
from convcheck.graph.origin import Origin
from convcheck.results import Offloading, Region
from convcheck.tensors import Array, Tensors, TensorSpec

Runner = Callable[[Tensors], Tensors]
"""Named inputs to named outputs. It must not change its inputs."""


@dataclass(frozen=True)
class LoadOptions:
    trust_code: bool = False
    weights: Path | None = None
    training: bool = False
    """Whether BatchNorm uses the statistics of the batch."""
    signature: str | None = None
    inputs: tuple[str, ...] = ()
    """The names in `--input`, at which a graph without declared ends is cut."""
    outputs: tuple[str, ...] = ()
    any_batch: bool = False
    """Whether the graph should take other batch sizes than the sample's, at the cost of a slower export."""


@dataclass(frozen=True)
class Description:
    """What a source says of itself before it has run."""

    framework: str
    """What computes the reference."""
    kind: str
    """The form that the model came in, such as `TorchScript`."""
    inputs: tuple[TensorSpec, ...]
    """What the model demands of its inputs."""
    example: Tensors | None = None
    """Inputs that came with the model."""
    declared: tuple[TensorSpec, ...] | None = None
    """The shapes that the file was made with, where it holds them but does not demand them."""
    float_dtype: str = "float32"
    """The type of a floating-point input that has none in `inputs`."""
    positional: bool = False
    """Whether its inputs, and the items of a tuple that it returns, have no meaning but their order."""
    stand_in: str | None = None
    """The backend that computes the reference, where the model's own framework cannot."""
    notes: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    self_contained: bool = False
    """Whether its graph is worth keeping, and depends on nothing but the file or folder that it came from."""
    took: tuple[str, ...] = ()
    """Which of the options `training`, `signature` and `outputs` apply to it. Giving another is an error."""


@dataclass(frozen=True)
class Intermediate:
    """A tensor inside a model. Its name is that of the graph's value, where the translation keeps names."""

    name: str
    origin: Origin
    array: Array


@dataclass(frozen=True)
class Step:
    """One operator of a model in one of its framework's own forms."""

    name: str
    origin: Origin


@dataclass(frozen=True)
class SourcePart:
    source: "Source"
    inputs: Tensors
    code: str
    """The text of a reproducer's `model.py`."""
    runner: str | None = None
    """As `Engine.reproducer`, for the frontend's own translation of that file."""


class Source(ABC):
    """A model in its own framework."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors: ...

    @abstractmethod
    def translate(self, inputs: Tensors) -> Graph:
        """A graph that takes at least `inputs`, and names its outputs as `run` does. Raises `Unsupported`."""

    def fingerprint(self) -> str | None:
        """A digest of its structure and weights, if it can tell them."""
        return None

    def guess_inputs(self) -> Sequence[tuple[TensorSpec, ...]]:
        """Inputs that the model might take, the likeliest first. The core confirms one by running it."""
        return ()

    def export(self, form: str, inputs: Tensors, path: Path) -> None:
        """Write the model in its framework's own `form`, for a backend that has an importer for that."""
        raise Unsupported(f"it needs a model that {form} can write, and this one is {self.describe().kind}")

    @contextlib.contextmanager
    def resident(self, inputs: Tensors) -> Iterator[Callable[[], object]]:
        """As `Build.resident`."""
        yield lambda: self.run(inputs)

    def intermediates(self, inputs: Tensors) -> Iterable[Intermediate]:
        """For locating a fault of the translation, or of this model as a port."""
        return ()

    def steps(self, form: str, inputs: Tensors) -> Sequence[Step]:
        return ()

    def part(self, form: str, inputs: Tensors, names: Sequence[str]) -> SourcePart:
        """Some steps, with their inputs on this sample. The form `graph` is the one that `translate` goes through."""
        raise Unsupported(f"{self.describe().kind} cannot be cut into parts")


class Frontend(Protocol):
    """Found by the entry point group `convcheck.frontends`."""

    reads: str
    """The forms that it reads, for error messages."""

    def recognises(self, model: object) -> bool:
        """Whether `model` is ours: a `Path` (judged by content), a `scheme:name` string, or a live object."""

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        """`example` is what a `file.py:function` returned beside a live model. Raises `UsageError`."""


@dataclass(frozen=True)
class Build:
    """A backend's version of the model, and what the report must say of it."""

    run: Runner
    notes: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    proves_nothing: str | None = None
    """Why matching outputs would leave the check inconclusive."""
    fault: str | None = None
    """Why the check fails even if its outputs match."""
    partition: Offloading | None = None
    resident: Callable[[Tensors], Callable[[], object]] | None = None
    """For `bench`: puts inputs where the engine wants them, and gives what runs it with no transfer either way."""


@dataclass(frozen=True)
class Event:
    """One call of a kernel or a region. Times are in seconds."""

    name: str
    start: float
    seconds: float
    shapes: str
    nodes: tuple[str, ...]
    counters: dict[str, int] = field(default_factory=dict)


Profiler = Callable[[Tensors, Callable[[], dict[str, int]]], list[Event]]
"""Runs the model once. Its second argument reads the CPU's counters."""


@dataclass(frozen=True)
class Tuning:
    folder: Path
    trials: int
    """Of this run; `total_trials` counts earlier ones too."""
    total_trials: int
    kernels: int
    improved: int
    rules_ms: float
    tuned_ms: float


class Engine:
    """What backends and accelerators have in common. A subclass's dataclass fields are its SPEC options."""

    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions go into the report."""
    variants: ClassVar[tuple[str, ...]] = ()
    """Options that need another device, each of which `doctor` tries."""

    def library_names(self) -> tuple[str, ...]:
        return self.libraries

    @property
    def newest_opset(self) -> int | None:
        """A graph in a newer one is converted down to it."""
        return None

    def cache_key(self) -> object:
        """What a build depends on beyond its graph, options and libraries, such as the CPU. None if it is not kept."""
        return None

    def in_precision(self, precision: str) -> Self | None:
        """Itself set to compute a float32 graph in that precision, if it has such a switch. If not, a pass does it."""
        return None

    def reproducer(self) -> str | None:
        """The source of `run(model, inputs)` for a reproducer's script, which imports what it needs but not convcheck.

        It gets the path of an ONNX file and a dict of arrays, and gives a list of arrays.
        """
        return None

    def require(self) -> None:
        """Import the framework, and raise `Unavailable`, with the remedy, if it cannot run here."""


class Backend(Engine, ABC):
    """Found by the entry point group `convcheck.backends`."""

    needs_fixed_shapes: ClassVar[bool] = False
    """If set, it is built once for each input shape, from a graph whose shape arithmetic is folded."""

    @property
    def source_form(self) -> str | None:
        """If set, `build_from_source` gets the source's export in this form, and `build` is not called."""
        return None

    @property
    def exclusive(self) -> object:
        """What it needs to itself, such as a remote board. Checks that need the same take turns."""
        return None

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        """The ids of the nodes that it cannot build, each with the reason."""
        return {}

    def without_our_kernels(self) -> dict[str, str] | None:
        """The options under which its library runs bare. A fault that goes away under them is convcheck's own."""
        return None

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        """What else `inspect` should say of how it would build the graph."""
        return ()

    @abstractmethod
    def build(self, graph: Graph) -> Build: ...

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        raise NotImplementedError

    def keep(self, graph: Graph, folder: Path) -> Build:
        """As `build`, and write the files from which `restore` makes the build again. The folder does not last."""
        raise NotImplementedError

    def restore(self, folder: Path) -> Build:
        raise NotImplementedError

    def profiler(self, graph: Graph) -> Profiler:
        raise Unsupported("this backend does not show its kernels")

    @property
    def is_tunable(self) -> bool:
        return False

    def tune(self, graph: Graph, inputs: Tensors, trials: int, folder: Path) -> Tuning:
        raise NotImplementedError

    def file_names(self) -> tuple[str, ...]:
        """The files and folders that `write` may make. Without any, it is no target for `convert`."""
        return ()

    def write(self, graph: Graph, folder: Path) -> Build:
        """Write the regenerated model, and give a build that runs what it loads from there."""
        raise NotImplementedError

    def open(self, folder: Path) -> Any:
        """What `write` wrote, as the framework's own kind of object, which must outlive the folder."""
        raise NotImplementedError


class Accelerator(Engine, ABC):
    """Runs regions of a graph for a host module. Found by the same entry point group as backends."""

    @abstractmethod
    def declines(self, node: Node) -> str | None:
        """Why `node` must stay on the host, or None to take it. Its shapes and types are known."""

    def refuses(self, region: Graph) -> Mapping[str, str]:
        """Its own parser's verdict on a region that `declines` has allowed: the ids of nodes, each with the reason."""
        return {}

    @abstractmethod
    def build_region(self, region: Graph) -> Runner: ...

    def save_region(self, region: Graph, path: Path) -> bool:
        """Write the region's engine, and say so. Otherwise a bundle builds it from the region's graph as it loads."""
        return False

    def load_region(self, path: Path) -> Runner:
        raise NotImplementedError


@dataclass(frozen=True)
class RegionCall:
    """What the host hands to a region's engine, in order, and gets back."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    engine: Runner


class Host(Protocol):
    """The role `host`: runs a graph in which each region is one node that calls an engine."""

    host_files: ClassVar[tuple[str, ...]]

    def library_names(self) -> tuple[str, ...]: ...

    def require(self) -> None: ...

    def reproducer(self) -> str | None: ...

    def cache_key(self) -> object: ...

    def lacks(self, graph: Graph) -> Mapping[str, str]: ...

    def build(self, graph: Graph, calls: Mapping[str, RegionCall] = ...) -> Build:
        """`calls` has an entry for the id of each region's node."""

    def profiler(self, graph: Graph, calls: Mapping[str, RegionCall] = ...) -> Profiler: ...

    def write_host(self, graph: Graph, folder: Path) -> tuple[str, ...]:
        """Gives notes for the report."""

    def load_host(
        self, folder: Path, inputs: Sequence[str], outputs: Sequence[str], calls: Mapping[str, RegionCall]
    ) -> Runner: ...


@dataclass(frozen=True)
class NoisyRun:
    outputs: Tensors
    overflows: dict[str, float] = field(default_factory=dict)
    """The nodes whose results left their precision's range, with the largest magnitude of each."""


class NoisyEvaluator(Protocol):
    """The role `envelope`: runs a graph in float64, with or without the noise that rounding could add."""

    def __init__(self, graph: Graph) -> None: ...

    def run(self, inputs: Tensors, seed: int | None, gain: float = 1.0) -> NoisyRun:
        """`seed` None is the plain run, which must come first for each sample. `gain` scales the noise."""
