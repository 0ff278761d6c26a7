"""From the events of a profiled run to a table of kernels, and to the files that other tools read."""

import contextlib
import csv
import dataclasses
import io
import json
import statistics
from collections.abc import Mapping, Sequence

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph, Node, all_nodes
from convcheck.graph.origin import origin_of
from convcheck.plugins import Event, Profiler
from convcheck.results import Kernel
from convcheck.tensors import Tensors
from convcheck.text import cell
from convcheck.timing.counters import Counters

Profile = tuple[tuple[Kernel, ...], list[Event], tuple[str, ...]]
"""The kernels, the costliest first; the events of one run; and notes."""


def profile(profiler: Profiler, graph: Graph, inputs: Tensors, runs: int, with_counters: bool) -> Profile:
    profiler(inputs, dict)  # It warms up, and starts the threads that are to be counted.
    notes: tuple[str, ...] = ()
    with contextlib.ExitStack() as stack:
        try:
            read = stack.enter_context(Counters()).read if with_counters else dict
        except Unavailable as error:
            read, notes = dict, (str(error),)
        seen = [profiler(inputs, read) for _ in range(runs)]
    if with_counters and not notes and not any(event.counters for event in seen[0]):
        notes = ("its profiler has no place to read the performance counters",)
    return _kernels(seen, {node.name: node for node in all_nodes(graph)}), seen[-1], notes


def _kernels(seen: Sequence[Sequence[Event]], nodes: Mapping[str | None, Node]) -> tuple[Kernel, ...]:
    groups: dict[str, list[list[Event]]] = {}
    for number, events in enumerate(seen):
        for event in events:
            groups.setdefault(event.name, [[] for _ in seen])[number].append(event)
    times = {name: statistics.median(sum(e.seconds for e in run) for run in runs) for name, runs in groups.items()}
    kernels = []
    for name, runs in groups.items():
        events = max(runs, key=len)
        # A pass extends the id of the node that it serves.
        ids = dict.fromkeys(
            next((i for i in (n, n.rpartition("/")[0]) if i in nodes), n) for e in events for n in e.nodes
        )
        origins = dict.fromkeys(origin_of(nodes[i]).module or i for i in ids if i in nodes)
        counters = {
            key: int(statistics.median(sum(e.counters[key] for e in run) for run in runs)) for key in events[0].counters
        }
        share = times[name] / (sum(times.values()) or 1)
        kernels.append(
            Kernel(name, len(events), 1000 * times[name], share, events[0].shapes, tuple(ids), tuple(origins), counters)
        )
    return tuple(sorted(kernels, key=lambda kernel: -kernel.ms))


def as_files(stem: str, kernels: Sequence[Kernel], events: Sequence[Event]) -> dict[str, bytes]:
    """CSV, JSON, and a trace for chrome://tracing or Perfetto."""
    writer = csv.writer(table := io.StringIO())
    writer.writerow(["kernel", "calls", "ms", "share", "shapes", "origins", *(kernels[0].counters if kernels else ())])
    for k in kernels:
        writer.writerow(
            [cell(k.name), k.calls, k.ms, k.share, cell(k.shapes), cell(" ".join(k.origins)), *k.counters.values()]
        )
    first = min((event.start for event in events), default=0)
    trace = [
        {"name": e.name, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * (e.start - first), "dur": 1e6 * e.seconds}
        | {"args": {"shapes": e.shapes, "nodes": e.nodes, **e.counters}}
        for e in events
    ]
    texts = {
        "csv": table.getvalue(),
        "json": json.dumps(list(map(dataclasses.asdict, kernels)), indent=1),
        "trace.json": json.dumps({"traceEvents": trace}),
    }
    return {f"profile/{stem}.{suffix}": text.encode(errors="backslashreplace") for suffix, text in texts.items()}
