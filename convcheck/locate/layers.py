"""`--layers` and `--dump`: the error at every node, and chosen tensors as files."""

import fnmatch
from collections.abc import Iterator, Sequence

from convcheck.codegen.spelling import Names
from convcheck.graph.model import Node, name_of
from convcheck.graph.origin import origin_of
from convcheck.judge.measure import Differences
from convcheck.locate.builds import Suspect
from convcheck.locate.outcome import Files
from convcheck.locate.parts import Values, results_of
from convcheck.locate.reproducers import npy
from convcheck.locate.runner import Finding
from convcheck.results import Layer


def layer_of(node: Node, reference: Values, got: Values, local: Finding | None, pairing: str = "") -> Layer:
    names = [
        name_of(v) for v in results_of([node]) if v.name in got and got[name_of(v)].shape == reference[name_of(v)].shape
    ]
    total, origin = sum((Differences.of(got[name], reference[name]) for name in names), Differences()), origin_of(node)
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


def layers_of(suspect: Suspect, got: Values) -> Iterator[Layer]:
    nodes = suspect.cutter.live_nodes()
    for node, local in zip(nodes, suspect.alone(nodes), strict=True):
        yield layer_of(node, suspect.values, got, local)


def chosen(nodes: Sequence[Node], patterns: Sequence[str]) -> list[Node]:
    """By a node's id, its module or its result's name, exactly or as a shell pattern."""

    def names(node: Node) -> list[str]:
        return [name_of(node), origin_of(node).module, *(value.name or "" for value in node.outputs)]

    return [
        n
        for n in nodes
        if any(name == p or fnmatch.fnmatchcase(name, p) for name in filter(None, names(n)) for p in patterns)
    ]


def dumps_of(nodes: Sequence[Node], reference: Values, got: Values) -> Files:
    files, stems = Files(), Names()
    for name in map(name_of, results_of(nodes)):
        stem = stems.fresh(name)
        files |= {
            f"{stem}.{side}.npy": npy(values[name])
            for side, values in (("reference", reference), ("got", got))
            if name in values
        }
    return files
