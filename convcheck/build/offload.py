"""An accelerator as a backend: regions on its engines, and the rest in the host module."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from convcheck import evaluators, registry
from convcheck.build import bundle
from convcheck.errors import Failed, Unsupported, counted, listing
from convcheck.graph.model import Graph, Node, input_specs, name_of, output_specs, reads, spec_of
from convcheck.graph.origin import describe, describe_reasons
from convcheck.graph.partition import Partition, partition
from convcheck.graph.plan import is_marked
from convcheck.graph.work import flops_of
from convcheck.plugins import Accelerator, Backend, Build, Engine, Host, Profiler, RegionCall, Runner
from convcheck.results import Offloading, Region

_MOST_VERDICTS = 4


@dataclass(frozen=True)
class Offload(Backend):
    accelerator: Accelerator = field(metadata={"option": False})
    name: str = field(metadata={"option": False})
    simulate: bool = False
    require_full: bool = False
    min_size: int = 1
    keep_off: tuple[str, ...] = ()
    is_narrow: bool = field(default=False, metadata={"option": False})
    """Whether the engines compute in a lower precision than the graph says."""

    needs_fixed_shapes: ClassVar[bool] = True

    @functools.cached_property
    def _host(self) -> Host:
        host: Host = registry.role("host")()
        return host

    @property
    def _real(self) -> Accelerator | None:
        return None if self.simulate else self.accelerator

    def library_names(self) -> tuple[str, ...]:
        return (*(self._real or evaluators.first()).library_names(), *self._host.library_names())

    @property
    def newest_opset(self) -> int | None:
        return self.accelerator.newest_opset

    def in_precision(self, precision: str) -> Self | None:
        accelerator = self._real and self.accelerator.in_precision(precision)
        return None if accelerator is None else replace(self, accelerator=accelerator, is_narrow=True)

    def require(self) -> None:
        if self._real:
            self.accelerator.require()
        self._host.require()

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        if self.require_full:  # What the accelerator declines is then a failure, whatever the host has.
            return {}
        missing = self._host.lacks(graph)
        declined = self._partition(graph).declined if missing else {}
        return {name: f"{declined[name]}, and {reason}" for name, reason in missing.items() if name in declined}

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        return _summary(graph, self._partition(graph))

    def build(self, graph: Graph) -> Build:
        split = self._split(graph)
        calls, notes = self._engines(split)
        host = self._host.build(split.host, calls)
        return replace(self._described(graph, split, host.run, [*notes, *host.notes]), resident=host.resident)

    def profiler(self, graph: Graph) -> Profiler:
        split = self._split(graph)
        profile = self._host.profiler(split.host, self._engines(split)[0])
        nodes = {name: tuple(map(name_of, part.graph)) for name, part in split.regions.items()}
        return lambda *arguments: [replace(e, nodes=nodes.get(e.name, e.nodes)) for e in profile(*arguments)]

    def file_names(self) -> tuple[str, ...]:
        return bundle.MANIFEST, bundle.REGIONS, *self._host.host_files

    def write(self, graph: Graph, folder: Path) -> Build:
        split = self._split(graph)
        notes = bundle.write_bundle(split, self.name, self._real, self._host, folder, functools.partial(_naming, split))
        return self._described(graph, split, self.open(folder), notes)

    def open(self, folder: Path) -> Runner:
        return bundle.open_bundle(folder, self._real)

    def cache_key(self) -> object:
        keys = (self._real and self.accelerator.cache_key(), self._host.cache_key())
        return keys if all(keys) else None

    def keep(self, graph: Graph, folder: Path) -> Build:
        return self.write(graph, folder)

    def restore(self, folder: Path) -> Build:
        return Build(self.open(folder))

    def library_at_fault(self, is_in_region: bool) -> Engine | Host:
        return (self._real or evaluators.first()) if is_in_region else self._host

    def _declines(self, node: Node) -> str | None:
        if is_marked(node, "host") or (self.is_narrow and is_marked(node, "float32")):
            return "the plan keeps it there"
        if not {node.op_type, node.name, name_of(node).rpartition("/")[0]}.isdisjoint(self.keep_off):
            return "keep-off names it"
        return self.accelerator.declines(node)

    def _partition(self, graph: Graph) -> Partition:
        """The accelerator's own verdict on each region refines its table, and may leave a region too small."""
        refused: dict[str, str] = {}

        def declines(node: Node) -> str | None:
            return refused.get(name_of(node)) or self._declines(node)

        for _ in range(_MOST_VERDICTS):
            split = partition(graph, declines)
            parts, found = split.regions.values(), dict[str, str]()
            for part in parts:
                is_small = len(part.graph) < self.min_size
                found |= (
                    dict.fromkeys(map(name_of, part.graph), "its region would be smaller than min-size")
                    if is_small
                    else {}
                )
                found |= self.accelerator.refuses(part) if self._real and not is_small else {}
            if not found:
                return split
            refused |= found
        return partition(graph, declines)

    def _split(self, graph: Graph) -> Partition:
        split = self._partition(graph)
        if self.require_full and split.declined:
            raise Failed(f"require-full, but only {'; '.join(_summary(graph, split))}", self._regions(split))
        return split

    def _engines(self, split: Partition) -> tuple[dict[str, RegionCall], list[str]]:
        calls, notes = {}, list[str]()
        for name, part in split.regions.items():
            with _naming(split, name):
                built = evaluators.build_plain(part) if self.simulate else Build(self.accelerator.build_region(part))
            node = split.host.graph.node(name)
            calls[name] = RegionCall(tuple(map(spec_of, reads(node))), tuple(map(spec_of, node.outputs)), built.run)
            notes += built.notes
        return calls, notes

    def _regions(self, split: Partition) -> tuple[Region, ...]:
        def region(part: Graph) -> Region:
            inputs, outputs = (tuple(map(str, specs)) for specs in (input_specs(part), output_specs(part)))
            return Region(self.name, tuple(map(name_of, part.graph)), inputs, outputs, sum(map(flops_of, part.graph)))

        return tuple(map(region, split.regions.values()))

    def _described(self, graph: Graph, split: Partition, run: Runner, notes: Sequence[str]) -> Build:
        simulated = f"the regions were simulated on the CPU, so none of {self.name}'s kernels was checked"
        idle = f"nothing was offloaded: {self.name} takes none of the nodes, so the host ran them all"
        notes = (*[simulated] * self.simulate, *_summary(graph, split), *notes)
        return Build(
            run, notes, self._regions(split), None if split.regions else idle, partition=_offloading(graph, split)
        )


@contextlib.contextmanager
def _naming(split: Partition, name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        nodes = list(split.regions[name].graph)
        raise Unsupported(
            f"{name}, with {counted(len(nodes), 'node')} ({listing(map(describe, nodes), 2)}), failed to build: {error}"
        ) from error


def _offloading(graph: Graph, split: Partition) -> Offloading:
    work = {name_of(node): flops_of(node) for node in graph.graph}
    kept, total = sum(work[name] for name in split.declined), sum(work.values())
    nodes = 1 - len(split.declined) / max(len(work), 1)
    places = {name_of(node): number for number, part in enumerate(split.regions.values()) for node in part.graph}
    return Offloading(
        nodes, 1 - kept / total if total else nodes, split.declined, tuple(places.get(name, -1) for name in work)
    )


def _summary(graph: Graph, split: Partition) -> tuple[str, ...]:
    taken, regions = len(graph.graph) - len(split.declined), counted(len(split.regions), "region")
    flops = _offloading(graph, split).flops
    share = f"{taken:,} of {counted(len(graph.graph), 'node')} offloaded, in {regions}, with {flops:.1%} of the FLOPs"
    return (share, *(f"on the host: {line}" for line in describe_reasons(graph, split.declined)))
