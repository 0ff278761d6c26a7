"""`--layers` and `--dump`: the error at every node, and chosen tensors as files."""

import fnmatch
from collections.abc import Iterator, Sequence

from convcheck.codegen.spelling import Names
from convcheck.graph.model import Node, name_of
from convcheck.graph.origin import origin_of
from convcheck.judge.measure import Differences
from convcheck.locate.outcome import Files
from convcheck.locate.parts import Values, results_of
from convcheck.locate.reproducers import npy_bytes
from convcheck.locate.runner import Finding
from convcheck.locate.suspect import Suspect
from convcheck.results import Layer


def layer_of(node: Node, reference: Values, got: Values, local: Finding | None = None, pairing: str = "") -> Layer:
    """Measure the error that has accumulated in a node's results. `local` is the finding for the node on its own."""
    results = map(name_of, results_of([node]))
    names = [name for name in results if name in got and got[name].shape == reference[name].shape]
    total = sum((Differences.of(got[name], reference[name]) for name in names), Differences())
    origin = origin_of(node)
    return Layer(
        name_of(node),
        node.op_type,
        origin.module,
        origin.source,
        local_max_abs=max(local.errors.values(), default=None) if local else None,
        local_z=local.z if local and local.scores else None,
        max_abs=total.max_abs if names else None,
        relative=total.error_norm / total.reference_norm if total.reference_norm else None,
        pairing=pairing,
    )


def measure_layers(suspect: Suspect, got: Values) -> Iterator[Layer]:
    """Measure the local and the accumulated error of every live node."""
    nodes = suspect.cutter.live_nodes()
    for node, local in zip(nodes, suspect.probe_each(nodes), strict=True):
        yield layer_of(node, suspect.values, got, local)


def matching_nodes(nodes: Sequence[Node], patterns: Sequence[str]) -> list[Node]:
    """Select the nodes whose id, module or result has one of these names, or matches it as a shell pattern."""

    def matches(name: str | None) -> bool:
        return bool(name) and any(name == pattern or fnmatch.fnmatchcase(str(name), pattern) for pattern in patterns)

    return [
        node
        for node in nodes
        if matches(node.name) or matches(origin_of(node).module) or any(matches(value.name) for value in node.outputs)
    ]


def dump_files(nodes: Sequence[Node], reference: Values, got: Values) -> Files:
    """Write both sides' results of these nodes as .npy files."""
    files = {}
    stems = Names()
    for name in map(name_of, results_of(nodes)):
        stem = stems.fresh(name)
        for side, values in (("reference", reference), ("got", got)):
            if name in values:
                files[f"{stem}.{side}.npy"] = npy_bytes(values[name])
    return files
