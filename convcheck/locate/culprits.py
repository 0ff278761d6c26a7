"""Finding the nodes at fault in a backend, or ranking the nodes if the error only builds up."""

import dataclasses
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from convcheck.build.backends import precision_of
from convcheck.build.spec import Spec
from convcheck.envelopes.allowance import finite_size
from convcheck.errors import Status, listing
from convcheck.graph.finish import finish
from convcheck.graph.model import Node, Value, constant, name_of, reads
from convcheck.graph.narrowing import HALVES, is_narrowed
from convcheck.graph.origin import Origin, describe
from convcheck.locate.outcome import Outcome, culprit_of
from convcheck.locate.parts import Part, results_of
from convcheck.locate.runner import Finding, SubgraphRunner
from convcheck.locate.search import LARGEST_GROUP, Search
from convcheck.locate.sequences import wrong_producer
from convcheck.locate.suspect import Suspect
from convcheck.results import Stage

_TRIVIAL = '<ir_version: 10, opset_import: ["": 18]> trivial (float[4] x) => (float[4] y) { y = Identity(x) }'
_MAX_RANKED = 5


def probe_trivial_graph(runner: SubgraphRunner, spec: Spec) -> Finding:
    """Run a graph that only copies its input, as a control."""
    x = np.array([1, -2, 3, 0.5], np.float32)
    trivial = finish(ir.from_onnx_text(_TRIVIAL), lambda _: Origin())
    return runner.probe(spec, Part(trivial, {"x": x}, {"y": x}))


def find_culprits(suspect: Suspect, symptom: Status, outcome: Outcome, among: list[Node] | None = None) -> None:
    """Add to `outcome` each smallest set of nodes that has the status `symptom` on its own."""
    findings: dict[tuple[Node, ...], Finding] = {}

    def fails(nodes: tuple[Node, ...]) -> bool:
        findings[nodes] = suspect.probe(nodes)
        return findings[nodes].status == symptom

    search = Search(fails)
    nodes = among or suspect.cutter.live_nodes()
    if symptom == "fail":
        for group in _overflowing_groups(suspect, nodes):
            if search.fails(group):
                _blame(suspect, group, findings[group], outcome, "precision")
                nodes = [node for node in nodes if node not in group]
    if not outcome.culprits and not search.fails(tuple(nodes)):
        # The backend may fold constants wrongly, so include the nodes that read only weights.
        nodes = suspect.cutter.in_order(suspect.cutter.graph.graph)
    try:
        for group in search.culprits(nodes):
            if symptom == "fail" and _only_builds_up(suspect, group, findings[group]):
                _rank(suspect, nodes, "no single node is wrong: the error builds up over many", outcome)
                return
            _blame(suspect, group, findings[group], outcome)
    finally:
        outcome.suspects = [name_of(node) for node in search.suspects]
    if outcome.culprits:
        return
    if symptom == "fail":
        verdict = "no node is wrong: against the graph, rounding alone explains the difference"
        _rank(suspect, suspect.cutter.live_nodes(), verdict, outcome)
    else:
        outcome.message = "the fault did not recur when the graph was built again, so no node is blamed"


def _blame(
    suspect: Suspect, nodes: Sequence[Node], finding: Finding, outcome: Outcome, stage: Stage | None = None
) -> None:
    """Add a culprit with its stage and its reproducer. Both take builds, so a plain entry stands in until then."""
    outcome.culprits.append((culprit_of(nodes, "backend", finding), {}))
    fault = f"cannot be computed in {precision_of(suspect.spec)}" if stage == "precision" else ""
    stage = stage or suspect.stage_of(nodes, finding)
    producer = wrong_producer(suspect, nodes) if finding.status == "fail" else None
    culprit = culprit_of(nodes if producer is None else [producer], stage, finding, fault)
    if stage == "backend" and (cause := suspect.known_cause(nodes)):
        culprit = dataclasses.replace(culprit, message=f"{culprit.message}. The cause is that {cause}")
    if stage == "region":
        culprit = dataclasses.replace(culprit, region=suspect.region_of(nodes))
    outcome.culprits[-1] = (culprit, suspect.reproducer(nodes, finding, stage, culprit.message))


def _rank(suspect: Suspect, nodes: Sequence[Node], verdict: str, outcome: Outcome) -> None:
    """Blame no node, but list them by the error that each adds."""
    outcome.message = verdict  # It stands if the time runs out below.
    errors = [_relative_error(suspect, finding) for finding in suspect.probe_each(nodes)]
    ranked = sorted(zip(nodes, errors, strict=True), key=lambda entry: -entry[1])
    ranked = [(node, error) for node, error in ranked if error]
    outcome.suspects = [name_of(node) for node, _ in ranked]
    if ranked:
        largest = listing(f"{describe(node)} {error:.1e}" for node, error in ranked[:_MAX_RANKED])
        outcome.message += f". These add the most error, relative to their results: {largest}"


def _relative_error(suspect: Suspect, finding: Finding) -> float:
    """Compute a node's largest error, relative to the largest element of that result."""
    relative = 0.0
    for name, error in finding.errors.items():
        if size := float(finite_size(suspect.values[name]).max(initial=0)):
            relative = max(relative, error / size)
    return relative


def _only_builds_up(suspect: Suspect, group: Sequence[Node], finding: Finding) -> bool:
    """Tell whether a group fails by the sum of small errors. A wrong fusion is far worse than its nodes one by one."""
    if len(group) > LARGEST_GROUP:
        return True
    return len(group) > 1 and finding.z <= 2 * sum(own.z for own in suspect.probe_each(group))


def _overflowing_groups(suspect: Suspect, nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """Group the nodes that share a tensor which the backend's precision cannot hold. This takes no build."""
    half = HALVES.get(precision_of(suspect.spec))
    if half is None:
        return []
    limit = float(ml_dtypes.finfo(half.numpy()).max)
    kept_in_float32 = suspect.plan.nodes("float32") if suspect.plan else set()
    groups: list[tuple[set[Value], list[Node]]] = []
    for node in nodes:
        if not is_narrowed(node) or node.name in kept_in_float32:
            continue
        large = {value for value in [*reads(node), *results_of([node])] if _exceeds(suspect, value, limit)}
        if not large:
            continue
        touching = [group for group in groups if group[0] & large]
        groups = [group for group in groups if not group[0] & large]
        members = [member for _, group_nodes in touching for member in group_nodes]
        groups.append((large.union(*(values for values, _ in touching)), [*members, node]))
    return [tuple(members) for _, members in groups]


def _exceeds(suspect: Suspect, value: Value, limit: float) -> bool:
    array = suspect.values[name_of(value)] if value.const_value is None else constant(value)
    return array is not None and array.dtype == np.float32 and bool(finite_size(array).max(initial=0) > limit)
