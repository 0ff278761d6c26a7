"""An accelerator as a backend: regions on its engines, and the rest in the host module."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from convcheck.errors import Failed, counted
from convcheck.graph.model import Graph, Node, name_of, reads, spec_of
from convcheck.graph.origin import describe_reasons
from convcheck.graph.partition import Partition, partition
from convcheck.graph.plan import is_marked
from convcheck.plugins import Accelerator, Backend, Build, Engine, Host, Profiler, RegionCall, Runner
from convcheck.results import Region
from convcheck.run import bundle, evaluators, registry


@dataclass(frozen=True)
class Offload(Backend):
    accelerator: Accelerator = field(metadata={"option": False})
    name: str = field(metadata={"option": False})
    simulate: bool = False
    require_full: bool = False

    needs_fixed_shapes: ClassVar[bool] = True

    @functools.cached_property
    def _host(self) -> Host:
        host: Host = registry.role("host")()
        return host

    def library_names(self) -> tuple[str, ...]:
        engine = evaluators.first() if self.simulate else self.accelerator
        return (*engine.library_names(), *self._host.library_names())

    @property
    def newest_opset(self) -> int | None:
        return self.accelerator.newest_opset

    def with_tf32(self) -> Self | None:
        accelerator = None if self.simulate else self.accelerator.with_tf32()
        return None if accelerator is None else replace(self, accelerator=accelerator)

    def require(self) -> None:
        if not self.simulate:
            self.accelerator.require()
        self._host.require()

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        if self.require_full:  # What the accelerator declines is then a failure, whatever the host has.
            return {}
        declined = partition(graph, self._declines).declined
        return {
            name: f"{declined[name]}, and {reason}"
            for name, reason in self._host.lacks(graph).items()
            if name in declined
        }

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        return _summary(graph, partition(graph, self._declines))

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

    def _engines(self, split: Partition) -> tuple[dict[str, RegionCall], list[str]]:
        calls, notes = {}, list[str]()
        for name, part in split.regions.items():
            node = split.host.graph.node(name)
            built = evaluators.build_plain(part) if self.simulate else Build(self.accelerator.build_region(part))
            calls[name] = RegionCall(tuple(map(spec_of, reads(node))), tuple(map(spec_of, node.outputs)), built.run)
            notes += built.notes
        return calls, notes

    def file_names(self) -> tuple[str, ...]:
        return bundle.MANIFEST, bundle.REGIONS, *self._host.host_files

    def write(self, graph: Graph, folder: Path) -> Build:
        split = self._split(graph)
        notes = bundle.write_bundle(split, self.name, None if self.simulate else self.accelerator, self._host, folder)
        return self._described(graph, split, self.open(folder), notes)

    def open(self, folder: Path) -> Runner:
        return bundle.open_bundle(folder, None if self.simulate else self.accelerator)

    def library_at_fault(self, is_in_region: bool) -> Engine | Host:
        return self._host if not is_in_region else evaluators.first() if self.simulate else self.accelerator

    def _declines(self, node: Node) -> str | None:
        return "the plan keeps it there" if is_marked(node, "host") else self.accelerator.declines(node)

    def _split(self, graph: Graph) -> Partition:
        split = partition(graph, self._declines)
        if self.require_full and split.declined:
            raise Failed(f"require-full, but only {'; '.join(_summary(graph, split))}", self._regions(split))
        return split

    def _regions(self, split: Partition) -> tuple[Region, ...]:
        return tuple(Region(self.name, tuple(map(name_of, part.graph))) for part in split.regions.values())

    def _described(self, graph: Graph, split: Partition, run: Runner, notes: Sequence[str]) -> Build:
        simulated = f"the regions were simulated on the CPU, so none of {self.name}'s kernels was checked"
        idle = f"nothing was offloaded: {self.name} takes none of the nodes, so the host ran them all"
        notes = (*[simulated] * self.simulate, *_summary(graph, split), *notes)
        return Build(run, notes, self._regions(split), None if split.regions else idle)


def _summary(graph: Graph, split: Partition) -> tuple[str, ...]:
    taken = len(graph.graph) - len(split.declined)
    share = f"{taken:,} of {counted(len(graph.graph), 'node')} offloaded, in {counted(len(split.regions), 'region')}"
    return (share, *(f"on the host: {line}" for line in describe_reasons(graph, split.declined)))
