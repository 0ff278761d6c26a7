"""An accelerator as a backend: it runs the regions that it takes, and the host module runs the rest."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from convcheck import evaluators, registry
from convcheck.build import bundle
from convcheck.build.fallback import build_evaluated_host
from convcheck.build.offloading import offloading_of, regions_of, summary_of
from convcheck.build.trials import Trials
from convcheck.errors import Failed, Unavailable, Unsupported, counted, listing
from convcheck.graph.model import Graph, Node, name_of, reads, spec_of
from convcheck.graph.narrowing import TF32_EMULATION, emulate_tf32, with_precision
from convcheck.graph.origin import describe, parent_of
from convcheck.graph.partition import SIZES_FOR_THE_HOST, Partition, partition
from convcheck.graph.plan import is_marked
from convcheck.plugins import (
    Accelerator,
    AheadOfTimeAccelerator,
    Backend,
    Build,
    Engine,
    Event,
    Host,
    Profiler,
    RegionCall,
    Runner,
)
from convcheck.tensors import Tensors

_KEPT_BY_PLAN = "the plan keeps it there"
_KEPT_OFF = "keep-off names it"
_TOO_SMALL = "its region would be smaller than min-size"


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

    @functools.cached_property
    def host(self) -> Host:
        host: Host = registry.role("host")()
        return host

    @property
    def ahead_of_time(self) -> AheadOfTimeAccelerator | None:
        return self.accelerator if isinstance(self.accelerator, AheadOfTimeAccelerator) else None

    @property
    def builds_engines(self) -> bool:
        """Whether the accelerator's own builder gets the regions, as it may in a simulation too."""
        return not self.simulate or (self.ahead_of_time is not None and self.ahead_of_time.builds_without_device)

    @property
    def can_be_simulated(self) -> bool:
        try:
            if self.ahead_of_time is not None:
                self.ahead_of_time.require_builder()
        except Unavailable:
            return False
        return True

    @property
    def region_engine(self) -> Engine:
        """What runs the regions: the accelerator, or in a simulation the plain evaluator."""
        return evaluators.first() if self.simulate else self.accelerator

    @functools.cached_property
    def _trials(self) -> Trials | None:
        return Trials(self.ahead_of_time) if self.ahead_of_time is not None and self.builds_engines else None

    def library_names(self) -> tuple[str, ...]:
        building = self.accelerator.library_names() if self.builds_engines else ()
        simulating = evaluators.first().library_names() if self.simulate else ()
        return (*building, *simulating, *self.host.library_names())

    def variant_options(self) -> tuple[str, ...]:
        own = self.accelerator.variant_options()
        return ("simulate", *(options for variant in own for options in (variant, f"{variant}:simulate")))

    @property
    def newest_opset(self) -> int | None:
        return self.accelerator.newest_opset

    @property
    def needs_gpu(self) -> bool:
        return self.accelerator.needs_gpu and not self.simulate

    @property
    def takes_symbolic_shapes(self) -> bool:
        return self.accelerator.takes_symbolic_shapes and getattr(self.host, "takes_symbolic_shapes", False)

    @property
    def needs_size_bounds(self) -> bool:
        return self.accelerator.needs_size_bounds

    def in_precision(self, precision: str) -> Self | None:
        # A simulation can emulate no other switch than that for tf32.
        if self.simulate and not (self.builds_engines and precision == "tf32"):
            return None
        accelerator = self.accelerator.in_precision(precision)
        if accelerator is None:
            return None
        return replace(self, accelerator=accelerator, is_low_precision=True)

    def require(self) -> None:
        if not self.simulate:
            self.accelerator.require()
        elif self.ahead_of_time is not None:
            self.ahead_of_time.require_builder()
        self.host.require()

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        if self.require_full:  # A node that the accelerator declines is then a failure, whatever the host has.
            return {}
        missing = self.host.lacks(graph)
        if not missing:
            return {}
        declined = self.split(graph).declined
        return {name: f"{declined[name]}, and {reason}" for name, reason in missing.items() if name in declined}

    def prefers_lowered(self, graph: Graph) -> Mapping[str, str]:
        if self.ahead_of_time is None:
            return {}
        declined = self.split(graph).declined
        return {name: why for name, why in declined.items() if why not in (_KEPT_BY_PLAN, _KEPT_OFF, _TOO_SMALL)}

    def on_fallback(self, graph: Graph) -> dict[str, str]:
        return {name: why for name, why in self.split(graph).declined.items() if why != SIZES_FOR_THE_HOST}

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        return (*self._builder_remarks(), *summary_of(graph, self.split(graph)))

    def build(self, graph: Graph) -> Build:
        split = self._checked_partition(graph)
        calls, notes = self._build_regions(split)
        try:
            host = self.host.build(split.host, calls)
        except Unsupported as error:
            notes.append(bundle.note_of_evaluated_host(split, error))
            host = build_evaluated_host(split.host, calls)
        return self._described(graph, split, bundle.with_resident_engine(host, calls, split.declined), notes)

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
        return bundle.MANIFEST, bundle.REGIONS, bundle.HOST_GRAPH, *self.host.host_files

    def write(self, graph: Graph, folder: Path) -> Build:
        split = self._checked_partition(graph)
        options = {} if self.ahead_of_time is None else self.ahead_of_time.bundle_options()
        save_engine = functools.partial(self._save_engine, split)
        notes = bundle.write_bundle(split, self.name, options, save_engine, self.host, folder)
        return self._described(graph, split, self.restore(folder), notes)

    def open(self, folder: Path) -> Runner:
        return self.restore(folder).run

    def cache_key(self) -> object:
        if self.simulate:
            return None
        keys = (self.accelerator.cache_key(), self.host.cache_key())
        return keys if all(keys) else None

    def keep(self, graph: Graph, folder: Path) -> Build:
        return self.write(graph, folder)

    def restore(self, folder: Path) -> Build:
        if self.simulate:
            return bundle.open_simulated(folder, self._simulated)
        return bundle.open_bundle(folder, self.accelerator)

    def _declines(self, node: Node) -> str | None:
        if is_marked(node, "host") or (self.is_low_precision and is_marked(node, "float32")):
            return _KEPT_BY_PLAN
        if not {node.op_type, node.name, parent_of(node)}.isdisjoint(self.keep_off):
            return _KEPT_OFF
        reason = self.accelerator.declines(node)
        if reason is None and self.ahead_of_time is not None and not self.builds_engines:
            return self.ahead_of_time.expects_refusal(node)
        return reason

    def split(self, graph: Graph) -> Partition:
        """Partition by what the accelerator declines, and again for as long as it refuses nodes in a region."""
        refused: dict[str, str] = {}
        while True:
            split = partition(graph, lambda node: refused.get(name_of(node)) or self._declines(node))
            count = len(refused)
            for region in split.regions.values():
                refused.update(self._refused_in(region))
            if len(refused) == count:
                return split

    def _refused_in(self, region: Graph) -> Mapping[str, str]:
        if len(region.graph) < self.min_size:
            return dict.fromkeys(map(name_of, region.graph), _TOO_SMALL)
        if self._trials is not None:
            return self._trials.refused_in(region)
        return {} if self.simulate else self.accelerator.refuses(region)

    def _checked_partition(self, graph: Graph) -> Partition:
        split = self.split(graph)
        if self.require_full and split.declined:
            regions = regions_of(split, self.name, built=self._trials is not None)
            raise Failed(f"require-full, but only {'; '.join(summary_of(graph, split))}", regions)
        return split

    def _build_regions(self, split: Partition) -> tuple[dict[str, RegionCall], list[str]]:
        """Build an engine for each region. Return the host's calls of them, and their notes."""
        calls = {}
        notes: list[str] = []
        for name, region in split.regions.items():
            with _naming_region(split, name):
                built = self._simulated(region) if self.simulate else Build(self._engine(region))
            node = split.host.graph.node(name)
            calls[name] = RegionCall(tuple(map(spec_of, reads(node))), tuple(map(spec_of, node.outputs)), built.run)
            notes += built.notes
        return calls, notes

    def _engine(self, region: Graph) -> Runner:
        if self._trials is None:
            return self.accelerator.build_region(region)
        return self.accelerator.load_region(self._trials.engine_of(region))

    def _simulated(self, region: Graph) -> Build:
        if self.is_low_precision:
            region = emulate_tf32(with_precision(region, "tf32").graph)
        return evaluators.build_plain(region)

    def _save_engine(self, split: Partition, name: str, path: Path) -> bool:
        """Write a region's engine, and return whether it has one."""
        if self._trials is not None:
            shutil.copyfile(self._trials.engine_of(split.regions[name]), path)
            return True
        with _naming_region(split, name):
            return not self.simulate and self.accelerator.save_region(split.regions[name], path)

    def _builder_remarks(self) -> tuple[str, ...]:
        return () if self.ahead_of_time is None else self.ahead_of_time.remarks()

    def _described(self, graph: Graph, split: Partition, host: Build, region_notes: Sequence[str]) -> Build:
        """Add to the host's build all that the report says of the partition."""
        notes = [*self._builder_remarks(), *summary_of(graph, split), *region_notes, *host.notes]
        if not self.simulate:
            notes += dict.fromkeys(
                note for one in split.regions.values() for note in self.accelerator.region_notes(one)
            )
        if self.simulate:
            built = "the engines were built, but did not run: " if self.builds_engines and split.regions else ""
            notes.insert(
                0, f"{built}the regions were simulated on the CPU, so none of {self.name}'s kernels was checked"
            )
        if self.simulate and self.is_low_precision:
            notes.append(TF32_EMULATION)
        proves_nothing = None
        if not split.regions:
            proves_nothing = f"nothing was offloaded: {self.name} takes none of the nodes, so the host ran them all"
        return Build(
            host.run,
            tuple(notes),
            regions_of(split, self.name, self.builds_engines),
            proves_nothing,
            partition=offloading_of(graph, split),
            resident=host.resident,
        )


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
