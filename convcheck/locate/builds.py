"""Locating the faults of a backend that is built from the graph, and finding the stage that makes each."""

import dataclasses
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from convcheck.build.backends import GRAPH_SPEC, make_backend, precision_of
from convcheck.build.offload import Offload
from convcheck.build.spec import Spec
from convcheck.errors import CheckStopped, Status, listing
from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import Node, constant, name_of, reads
from convcheck.graph.narrowing import HALVES, is_narrowed
from convcheck.graph.origin import Origin, describe
from convcheck.graph.plan import Plan
from convcheck.judge.allowance import finite_size
from convcheck.locate import reproducers
from convcheck.locate.outcome import Outcome, culprit_of
from convcheck.locate.parts import Cutter, Part, results_of
from convcheck.locate.runner import Finding, SubgraphRunner, ids_of
from convcheck.locate.search import LARGEST_GROUP, Search
from convcheck.plugins import Backend
from convcheck.results import Region, Stage
from convcheck.sources.tensor_store import TensorStore

_TRIVIAL = '<ir_version: 10, opset_import: ["": 18]> trivial (float[4] x) => (float[4] y) { y = Identity(x) }'
_RANKED = 5


@dataclasses.dataclass(frozen=True)
class Suspect:
    """A backend, and the graph's values on the sample that it failed."""

    lab: SubgraphRunner
    spec: Spec
    plan: Plan | None
    cutter: Cutter
    values: TensorStore
    regions: Sequence[Region] = ()

    def part(self, nodes: Sequence[Node]) -> Part:
        return self.cutter.part(nodes, self.values)

    def probe(self, nodes: Sequence[Node]) -> Finding:
        return self.lab.probe(self.spec, self.part(nodes), self.plan)

    def alone(self, nodes: Sequence[Node]) -> list[Finding]:
        return list(self.lab.probe_each(self.spec, self.cutter, nodes, self.values, self.plan))


def on_a_trivial_graph(lab: SubgraphRunner, spec: Spec) -> Finding:
    x = np.array([1, -2, 3, 0.5], np.float32)
    trivial = finish(ir.from_onnx_text(_TRIVIAL), lambda _: Origin())
    return lab.probe(spec, Part(trivial, {"x": x}, {"y": x}))


def locate_in_backend(suspect: Suspect, symptom: Status, outcome: Outcome, among: list[Node] | None = None) -> None:
    findings: dict[tuple[Node, ...], Finding] = {}

    def fails(nodes: tuple[Node, ...]) -> bool:
        findings[nodes] = suspect.probe(nodes)
        return findings[nodes].status == symptom

    search, nodes = Search(fails), among or suspect.cutter.live_nodes()
    for group in _beyond_range(suspect, nodes) if symptom == "fail" else ():
        if search.fails(group):
            _blame(suspect, group, findings[group], outcome, "precision")
            nodes = [node for node in nodes if node not in group]
    if not outcome.culprits and not search.fails(tuple(nodes)):  # The backend may fold constants wrongly.
        nodes = suspect.cutter.in_order(suspect.cutter.graph.graph)
    try:
        for group in search.culprits(nodes):
            if symptom == "fail" and _builds_up(suspect, group, findings[group]):
                rank(suspect, nodes, "no single node is wrong: the error builds up over many", outcome)
                return
            _blame(suspect, group, findings[group], outcome)
    finally:
        outcome.suspects = ids_of(search.suspects)
    if not outcome.culprits and symptom == "fail":
        rank(
            suspect,
            suspect.cutter.live_nodes(),
            "no node is wrong: against the graph, rounding alone explains the difference",
            outcome,
        )
    elif not outcome.culprits:
        outcome.message = "it did not happen again when the graph was built once more, so no node is blamed"


def rank(suspect: Suspect, nodes: Sequence[Node], why: str, outcome: Outcome) -> None:
    outcome.message = why
    shares = by_added_error(suspect, nodes)
    worst = [f"{describe(node)} {share:.1e}" for node, share in shares[:_RANKED] if share]
    outcome.message += f". Most is added, as a share of their results, by: {listing(worst)}" * bool(worst)
    outcome.suspects = ids_of([node for node, share in shares if share])


def by_added_error(suspect: Suspect, nodes: Sequence[Node]) -> list[tuple[Node, float]]:
    def share(finding: Finding) -> float:
        sizes = {name: float(finite_size(suspect.values[name]).max(initial=0)) for name in finding.errors}
        return max((error / sizes[name] for name, error in finding.errors.items() if sizes[name]), default=0.0)

    return sorted(zip(nodes, map(share, suspect.alone(nodes)), strict=True), key=lambda pair: -pair[1])


def _builds_up(suspect: Suspect, group: Sequence[Node], finding: Finding) -> bool:
    """A wrong fusion does far more harm than its nodes do one by one."""
    return len(group) > LARGEST_GROUP or (
        len(group) > 1 and finding.z <= 2 * sum(own.z for own in suspect.alone(group))
    )


def _beyond_range(suspect: Suspect, nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """The connected groups of nodes that read or make a value which the precision cannot hold. It takes no build."""
    if (half := HALVES.get(precision_of(suspect.spec))) is None:
        return []
    largest, kept = float(ml_dtypes.finfo(half.numpy()).max), suspect.plan.nodes("float32") if suspect.plan else set()
    groups: list[tuple[set[ir.Value], tuple[Node, ...]]] = []
    for node in (node for node in nodes if is_narrowed(node) and node.name not in kept):
        arrays = {
            v: constant(v) if v.const_value is not None else suspect.values[name_of(v)]
            for v in [*reads(node), *results_of([node])]
        }
        large = {
            v
            for v, a in arrays.items()
            if a is not None and a.dtype == np.float32 and finite_size(a).max(initial=0) > largest
        }
        if large:
            joined = [group for group in groups if group[0] & large]
            groups = [group for group in groups if not group[0] & large]
            groups.append((large.union(*(g[0] for g in joined)), (*(n for g in joined for n in g[1]), node)))
    return [members for _, members in groups]


def _blame(
    suspect: Suspect, nodes: Sequence[Node], finding: Finding, outcome: Outcome, stage: Stage | None = None
) -> None:
    backend, how = make_backend(suspect.spec), ""
    culprit = culprit_of(nodes, "backend", finding)
    outcome.culprits.append((culprit, {}))  # It stands even if the time runs out here.
    if stage == "precision":
        how = f"cannot be computed in {precision_of(suspect.spec)}"
    stage = stage or _stage(suspect, backend, nodes, finding)
    region = next((n for n, region in enumerate(suspect.regions) if holds(region, nodes)), None)
    culprit = dataclasses.replace(culprit_of(nodes, stage, finding, how), region=region if stage == "region" else None)
    outcome.culprits[-1] = (culprit, reproducer(suspect, nodes, finding, stage, culprit.message))


def holds(region: Region, nodes: Sequence[Node]) -> bool:
    return any(inside == node.name or inside.startswith(f"{node.name}/") for inside in region.nodes for node in nodes)


def _stage(suspect: Suspect, backend: Backend, nodes: Sequence[Node], finding: Finding) -> Stage:
    if suspect.spec == GRAPH_SPEC:
        return "passes"
    part = suspect.part(nodes)
    if any(note.startswith(("lowered", "converted")) for note in finding.facts.notes):
        lowered = dataclasses.replace(
            part, graph=storage.load(suspect.lab.prepared(suspect.spec.without("precision"), part, suspect.plan))
        )
        # The envelope is the original part's, since that of a wrong lowering would not agree with the reference.
        if suspect.lab.probe(GRAPH_SPEC, lowered).status == "fail":
            return "lowering"
    if isinstance(backend, Offload):
        is_offloaded = bool(finding.facts.regions) or any(holds(region, nodes) for region in suspect.regions)
        return "region" if is_offloaded else "host"
    if (options := backend.without_our_kernels()) is not None:
        bare = dataclasses.replace(suspect.spec, options=suspect.spec.options | options)
        if suspect.lab.probe(bare, part, suspect.plan).status == "pass":
            return "schedules"
    return "backend"


def reproducer(suspect: Suspect, nodes: Sequence[Node], finding: Finding, stage: Stage, title: str) -> dict[str, bytes]:
    backend, part = make_backend(suspect.spec), suspect.part(nodes)
    backend = backend.in_precision(precision_of(suspect.spec)) or backend
    engine = backend.library_at_fault(stage == "region") if isinstance(backend, Offload) else backend
    script = engine.reproducer() if stage in ("backend", "region", "host") else None
    try:
        graph = part.graph if script is None else storage.load(suspect.lab.prepared(suspect.spec, part, suspect.plan))
    except CheckStopped:
        graph, script = part.graph, None
    return reproducers.of_graph(dataclasses.replace(part, graph=graph), finding, title, script, suspect.spec)
