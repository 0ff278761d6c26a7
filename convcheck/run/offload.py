"""An accelerator as a backend: regions on its engines, and the rest in the host module."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from convcheck.errors import Failed, counted
from convcheck.graph.model import Graph, name_of
from convcheck.graph.origin import describe_reasons
from convcheck.graph.partition import Partition, partition
from convcheck.plugins import Accelerator, Backend, Build, Host
from convcheck.results import Region
from convcheck.run import evaluators, registry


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
        declined = partition(graph, self.accelerator.declines).declined
        return {
            name: f"{declined[name]}, and {reason}"
            for name, reason in self._host.lacks(graph).items()
            if name in declined
        }

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        return _summary(graph, partition(graph, self.accelerator.declines))

    def build(self, graph: Graph) -> Build:
        split = partition(graph, self.accelerator.declines)
        regions = tuple(Region(self.name, tuple(map(name_of, part.graph))) for part in split.regions.values())
        notes = list(_summary(graph, split))
        if self.require_full and split.declined:
            raise Failed(f"require-full, but only {'; '.join(notes)}", regions)
        if self.simulate:
            builds = {name: evaluators.build_plain(part) for name, part in split.regions.items()}
            engines = {name: build.run for name, build in builds.items()}
            notes.insert(0, f"the regions were simulated on the CPU, so none of {self.name}'s kernels was checked")
            notes += [note for build in builds.values() for note in build.notes]
        else:
            engines = {name: self.accelerator.build_region(part) for name, part in split.regions.items()}
        host = self._host.build(split.host, engines)
        idle = (
            None if regions else f"nothing was offloaded: {self.name} takes none of the nodes, so the host ran them all"
        )
        return Build(host.run, (*notes, *host.notes), regions, idle)


def _summary(graph: Graph, split: Partition) -> tuple[str, ...]:
    taken = len(graph.graph) - len(split.declined)
    share = f"{taken:,} of {counted(len(graph.graph), 'node')} offloaded, in {counted(len(split.regions), 'region')}"
    return (share, *(f"on the host: {line}" for line in describe_reasons(graph, split.declined)))
