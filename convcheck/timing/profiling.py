"""From the events of a profiled run to a table of kernels, and to the files that other tools read."""

import contextlib
import csv
import dataclasses
import io
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph, all_nodes, name_of
from convcheck.graph.origin import origin_of
from convcheck.plugins import Event, Profiler
from convcheck.results import Kernel
from convcheck.tensors import Tensors
from convcheck.text import cell
from convcheck.timing.counters import Counters


@dataclass(frozen=True)
class Profile:
    kernels: tuple[Kernel, ...] = ()
    """The kernels, the slowest first."""
    events: tuple[Event, ...] = ()
    """The calls of one run, in order."""
    notes: tuple[str, ...] = ()

    def as_files(self, stem: str) -> dict[str, bytes]:
        """Render the profile as CSV, as JSON, and as a trace for chrome://tracing or Perfetto."""
        texts = {
            "csv": _as_csv(self.kernels),
            "json": json.dumps(list(map(dataclasses.asdict, self.kernels)), indent=1),
            "trace.json": _as_trace(self.events),
        }
        return {f"profile/{stem}.{suffix}": text.encode(errors="backslashreplace") for suffix, text in texts.items()}


def profile(
    profiler: Profiler, graph: Graph, parents: Mapping[str, str], inputs: Tensors, runs: int, with_counters: bool
) -> Profile:
    """Profile several runs, and credit each kernel to the nodes of `graph` that it computes.

    `parents` maps the ids of the nodes that passes added to those in `graph`.
    """
    read_counters: Callable[[], dict[str, int]] = dict
    profiler(inputs, read_counters)  # This warms up, and starts the threads that are to be counted.
    notes: tuple[str, ...] = ()
    with contextlib.ExitStack() as stack:
        if with_counters:
            try:
                read_counters = stack.enter_context(Counters()).read
            except Unavailable as error:
                notes = (str(error),)
        events_by_run = [profiler(inputs, read_counters) for _ in range(runs)]
    if with_counters and not notes and not any(event.counters for event in events_by_run[0]):
        notes = ("this backend's profiler cannot read the performance counters",)
    return Profile(_kernels(events_by_run, graph, parents), tuple(events_by_run[-1]), notes)


def _kernels(events_by_run: Sequence[Sequence[Event]], graph: Graph, parents: Mapping[str, str]) -> tuple[Kernel, ...]:
    """Group the events by kernel. Each figure is the median, over the runs, of its sum within a run."""
    calls: dict[str, list[list[Event]]] = {}
    for number, events in enumerate(events_by_run):
        for event in events:
            calls.setdefault(event.name, [[] for _ in events_by_run])[number].append(event)
    seconds = {
        name: statistics.median(sum(event.seconds for event in run) for run in runs) for name, runs in calls.items()
    }
    total_seconds = sum(seconds.values()) or 1
    modules = {name_of(node): origin_of(node).module for node in all_nodes(graph)}
    kernels = []
    for name, runs in calls.items():
        events = max(runs, key=len)
        computed = [node for event in events for node in event.nodes]
        ids = dict.fromkeys(node if node in modules else parents.get(node, node) for node in computed)
        counters = {
            key: int(statistics.median(sum(event.counters[key] for event in run) for run in runs))
            for key in events[0].counters
        }
        kernel = Kernel(
            name=name,
            calls=len(events),
            ms=1000 * seconds[name],
            share=seconds[name] / total_seconds,
            shapes=events[0].shapes,
            nodes=tuple(ids),
            origins=tuple(dict.fromkeys(modules[node] or node for node in ids if node in modules)),
            counters=counters,
        )
        kernels.append(kernel)
    return tuple(sorted(kernels, key=lambda kernel: -kernel.ms))


def _as_csv(kernels: Sequence[Kernel]) -> str:
    table = io.StringIO()
    writer = csv.writer(table)
    counter_names = kernels[0].counters if kernels else {}
    writer.writerow(["kernel", "calls", "ms", "share", "shapes", "origins", *counter_names])
    for kernel in kernels:
        figures = [kernel.calls, kernel.ms, kernel.share]
        origins = " ".join(kernel.origins)
        writer.writerow([cell(kernel.name), *figures, cell(kernel.shapes), cell(origins), *kernel.counters.values()])
    return table.getvalue()


def _as_trace(events: Sequence[Event]) -> str:
    start = min((event.start for event in events), default=0)
    trace = [
        {
            "name": event.name,
            "ph": "X",
            "pid": 0,
            "tid": 0,
            "ts": 1e6 * (event.start - start),
            "dur": 1e6 * event.seconds,
            "args": {"shapes": event.shapes, "nodes": event.nodes, **event.counters},
        }
        for event in events
    ]
    return json.dumps({"traceEvents": trace})
