"""Extending a plan: the mildest change under which each culprit passes, or the fewest nodes to keep in float32."""

import dataclasses
from collections.abc import Iterator, Sequence

from convcheck.build.backends import precision_of
from convcheck.graph.model import Node, name_of
from convcheck.graph.narrowing import LOW_PRECISIONS
from convcheck.graph.origin import describe
from convcheck.graph.plan import Action, Plan, Remedy
from convcheck.graph.precision import HALF_TYPES, reads_type
from convcheck.judge.rules import Rules
from convcheck.locate.outcome import Outcome
from convcheck.locate.parts import results_of
from convcheck.locate.suspect import Suspect


class Planner:
    """Grows a plan by what each search finds."""

    def __init__(self, plan: Plan, rules: Rules) -> None:
        self.plan = plan
        self._rules = rules

    def extend(self, suspect: Suspect, outcome: Outcome) -> None:
        """Add a remedy for each culprit. If there is none, keep the nodes that add the most error in float32."""
        nodes = {node.name: node for node in suspect.cutter.graph.graph}
        for culprit, _ in outcome.culprits:
            self._add(_remedy_for(suspect, [nodes[name] for name in culprit.nodes], culprit.message, self.plan))
        if not outcome.culprits:
            ranked = [nodes[name] for name in outcome.suspects if name not in self.plan.nodes("float32")]
            self._add(_fewest_in_float32(suspect, ranked, self._rules, self.plan))

    def _add(self, remedy: Remedy | None) -> None:
        if remedy is not None:
            self.plan = self.plan.with_step(remedy)


def _remedy_for(suspect: Suspect, nodes: Sequence[Node], why: str, plan: Plan) -> Remedy | None:
    """Find the first new remedy under which a culprit's nodes pass."""
    for action, chosen in _changes(suspect, nodes):
        remedy = _remedy(action, chosen, why)
        if remedy not in plan.steps and dataclasses.replace(suspect, plan=plan.with_step(remedy)).passes(nodes):
            return remedy
    return None


def _changes(suspect: Suspect, nodes: Sequence[Node]) -> Iterator[tuple[Action, Sequence[Node]]]:
    """Yield each action with the nodes to apply it to. Those that leave the most to the backend come first."""
    outputs = suspect.cutter.outputs_of(nodes)
    for node in nodes:
        if any(value not in outputs for value in results_of([node])):
            yield "unfuse", [node]
    actions = list(suspect.fallbacks)
    reads_half = any(reads_type(node, half) for node in nodes for half in HALF_TYPES)
    if reads_half or precision_of(suspect.spec) in LOW_PRECISIONS:
        actions.insert(0, "float32")
    for action in actions:
        if len(nodes) > 1:  # One node may be enough, as it is to break a fusion.
            for node in nodes:
                yield action, [node]
        yield action, nodes


def _fewest_in_float32(suspect: Suspect, ranked: Sequence[Node], rules: Rules, plan: Plan) -> Remedy | None:
    """Find the shortest prefix of `ranked` that, kept in float32, makes the whole model meet the user's tolerance."""
    if not ranked or precision_of(suspect.spec) not in LOW_PRECISIONS:
        return None
    whole = suspect.part(list(suspect.cutter.graph.graph))

    def remedy(count: int) -> Remedy:
        return _remedy("float32", ranked[:count], "these add most to the error")

    def is_enough(count: int) -> bool:
        return suspect.runner.probe(suspect.spec, whole, plan.with_step(remedy(count)), rules).status == "pass"

    too_few = 0
    enough = len(ranked)
    if not is_enough(enough):
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if is_enough(middle):
            enough = middle
        else:
            too_few = middle
    return remedy(enough)


def _remedy(action: Action, nodes: Sequence[Node], why: str) -> Remedy:
    return Remedy(action=action, nodes=tuple(map(name_of, nodes)), what=tuple(map(describe, nodes)), why=why)
