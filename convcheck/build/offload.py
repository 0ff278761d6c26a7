"""An accelerator as a backend: it runs the regions that it takes, and the host module runs the rest."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from convcheck import evaluators, registry
from convcheck.build import bundle
from convcheck.errors import Failed, Unsupported, counted, listing
from convcheck.graph.model import Graph, Node, input_specs, name_of, output_specs, reads, spec_of
from convcheck.graph.origin import describe, describe_reasons, parent_of
from convcheck.graph.partition import Partition, partition
from convcheck.graph.plan import is_marked
from convcheck.graph.work import flops_of
from convcheck.plugins import Accelerator, Backend, Build, Engine, Event, Host, Profiler, RegionCall, Runner
from convcheck.results import Offloading, Region
from convcheck.tensors import Tensors

_MAX_PARTITION_ROUNDS = 4


@dataclass(frozen=True)
class Offload(Backend):
    """The backend around an `Accelerator`. Its SPEC options are those that all accelerators have."""

    accelerator: Accelerator = field(metadata={"option": False})
    name: str = field(metadata={"option": False})
    simulate: bool = False
    require_full: bool = False
    min_size: int = 1
    keep_off: tuple[str, ...] = ()
    is_low_precision: bool = field(default=False, metadata={"option": False})
    """Whether the engines compute in a lower precision than the graph says."""

    needs_fixed_shapes: ClassVar[bool] = True
    variants: ClassVar[tuple[str, ...]] = ("simulate",)

    @functools.cached_property
    def host(self) -> Host:
        host: Host = registry.role("host")()
        return host

    @property
    def region_engine(self) -> Engine:
        """What runs the regions: the accelerator, or in a simulation the plain evaluator."""
        return evaluators.first() if self.simulate else self.accelerator

    @property
    def _real_accelerator(self) -> Accelerator | None:
        return None if self.simulate else self.accelerator

    def library_names(self) -> tuple[str, ...]:
        return (*self.region_engine.library_names(), *self.host.library_names())

    @property
    def newest_opset(self) -> int | None:
        return self.accelerator.newest_opset

    def in_precision(self, precision: str) -> Self | None:
        accelerator = None if self.simulate else self.accelerator.in_precision(precision)
        if accelerator is None:
            return None
        return replace(self, accelerator=accelerator, is_low_precision=True)

    def require(self) -> None:
        if not self.simulate:
            self.accelerator.require()
        self.host.require()

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        if self.require_full:  # A node that the accelerator declines is then a failure, whatever the host has.
            return {}
        missing = self.host.lacks(graph)
        if not missing:
            return {}
        declined = self._partition(graph).declined
        return {name: f"{declined[name]}, and {reason}" for name, reason in missing.items() if name in declined}

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        return _summary(graph, self._partition(graph))

    def build(self, graph: Graph) -> Build:
        split = self._checked_partition(graph)
        calls, notes = self._build_regions(split)
        host = self.host.build(split.host, calls)
        return replace(self._described(graph, split, host.run, [*notes, *host.notes]), resident=host.resident)

    def profiler(self, graph: Graph) -> Profiler:
        split = self._checked_partition(graph)
        calls, _ = self._build_regions(split)
        profile_host = self.host.profiler(split.host, calls)
        nodes = {name: tuple(map(name_of, region.graph)) for name, region in split.regions.items()}

        def profile(inputs: Tensors, read_counters: Callable[[], dict[str, int]]) -> list[Event]:
            events = profile_host(inputs, read_counters)
            return [replace(event, nodes=nodes.get(event.name, event.nodes)) for event in events]

        return profile

    def file_names(self) -> tuple[str, ...]:
        return bundle.MANIFEST, bundle.REGIONS, *self.host.host_files

    def write(self, graph: Graph, folder: Path) -> Build:
        split = self._checked_partition(graph)
        naming_region = functools.partial(_naming_region, split)
        notes = bundle.write_bundle(split, self.name, self._real_accelerator, self.host, folder, naming_region)
        return self._described(graph, split, self.open(folder), notes)

    def open(self, folder: Path) -> Runner:
        return bundle.open_bundle(folder, self._real_accelerator)

    def cache_key(self) -> object:
        if self.simulate:
            return None
        keys = (self.accelerator.cache_key(), self.host.cache_key())
        return keys if all(keys) else None

    def keep(self, graph: Graph, folder: Path) -> Build:
        return self.write(graph, folder)

    def restore(self, folder: Path) -> Build:
        return Build(self.open(folder))

    def _declines(self, node: Node) -> str | None:
        if is_marked(node, "host") or (self.is_low_precision and is_marked(node, "float32")):
            return "the plan keeps it there"
        if not {node.op_type, node.name, parent_of(node)}.isdisjoint(self.keep_off):
            return "keep-off names it"
        return self.accelerator.declines(node)

    def _partition(self, graph: Graph) -> Partition:
        """Partition by the accelerator's table, and again without the nodes that are then refused in a region."""
        refused: dict[str, str] = {}

        def declines(node: Node) -> str | None:
            return refused.get(name_of(node)) or self._declines(node)

        for _ in range(_MAX_PARTITION_ROUNDS):
            split = partition(graph, declines)
            newly_refused: dict[str, str] = {}
            for region in split.regions.values():
                newly_refused |= self._refused_in(region)
            if not newly_refused:
                return split
            refused |= newly_refused
        return partition(graph, declines)

    def _refused_in(self, region: Graph) -> Mapping[str, str]:
        if len(region.graph) < self.min_size:
            return dict.fromkeys(map(name_of, region.graph), "its region would be smaller than min-size")
        return {} if self.simulate else self.accelerator.refuses(region)

    def _checked_partition(self, graph: Graph) -> Partition:
        split = self._partition(graph)
        if self.require_full and split.declined:
            raise Failed(f"require-full, but only {'; '.join(_summary(graph, split))}", self._regions(split))
        return split

    def _build_regions(self, split: Partition) -> tuple[dict[str, RegionCall], list[str]]:
        """Build an engine for each region. Return the host's calls of them, and their notes."""
        calls = {}
        notes: list[str] = []
        for name, region in split.regions.items():
            with _naming_region(split, name):
                if self.simulate:
                    built = evaluators.build_plain(region)
                else:
                    built = Build(self.accelerator.build_region(region))
            node = split.host.graph.node(name)
            calls[name] = RegionCall(tuple(map(spec_of, reads(node))), tuple(map(spec_of, node.outputs)), built.run)
            notes += built.notes
        return calls, notes

    def _regions(self, split: Partition) -> tuple[Region, ...]:
        return tuple(
            Region(
                engine=self.name,
                nodes=tuple(map(name_of, region.graph)),
                inputs=tuple(map(str, input_specs(region))),
                outputs=tuple(map(str, output_specs(region))),
                flops=sum(map(flops_of, region.graph)),
            )
            for region in split.regions.values()
        )

    def _described(self, graph: Graph, split: Partition, run: Runner, notes: Sequence[str]) -> Build:
        """Make a build of `run`, with all that the report says of the partition."""
        notes = [*_summary(graph, split), *notes]
        if self.simulate:
            notes.insert(0, f"the regions were simulated on the CPU, so none of {self.name}'s kernels was checked")
        proves_nothing = None
        if not split.regions:
            proves_nothing = f"nothing was offloaded: {self.name} takes none of the nodes, so the host ran them all"
        return Build(run, tuple(notes), self._regions(split), proves_nothing, partition=_offloading(graph, split))


@contextlib.contextmanager
def _naming_region(split: Partition, name: str) -> Iterator[None]:
    """Add a region's name and nodes to an `Unsupported` that is raised while it is built."""
    try:
        yield
    except Unsupported as error:
        nodes = list(split.regions[name].graph)
        raise Unsupported(
            f"{name}, with {counted(len(nodes), 'node')} ({listing(map(describe, nodes), 2)}), failed to build: {error}"
        ) from error


def _offloading(graph: Graph, split: Partition) -> Offloading:
    flops = {name_of(node): flops_of(node) for node in graph.graph}
    total_flops = sum(flops.values())
    host_flops = sum(flops[name] for name in split.declined)
    share_of_nodes = 1 - len(split.declined) / max(len(flops), 1)
    share_of_flops = 1 - host_flops / total_flops if total_flops else share_of_nodes
    numbers = {name_of(node): number for number, region in enumerate(split.regions.values()) for node in region.graph}
    return Offloading(share_of_nodes, share_of_flops, split.declined, tuple(numbers.get(name, -1) for name in flops))


def _summary(graph: Graph, split: Partition) -> tuple[str, ...]:
    """Say how much is offloaded, and why the other nodes stay on the host."""
    offloaded = f"{len(graph.graph) - len(split.declined):,} of {counted(len(graph.graph), 'node')}"
    regions = counted(len(split.regions), "region")
    share = f"{offloaded} offloaded, in {regions}, with {_offloading(graph, split).flops:.1%} of the FLOPs"
    return (share, *(f"on the host: {line}" for line in describe_reasons(graph, split.declined)))
