"""The least change to one culprit under which its part passes, and the fewest float32 nodes for the whole model."""

import dataclasses
from collections.abc import Iterator, Sequence

from convcheck.build.backends import make_backend, precision_of
from convcheck.build.offload import Offload
from convcheck.graph.model import Node, name_of
from convcheck.graph.narrowing import LOW_PRECISIONS
from convcheck.graph.origin import describe
from convcheck.graph.plan import Action, Plan, Remedy
from convcheck.graph.precision import HALF_TYPES, reads_type
from convcheck.judge.rules import Rules
from convcheck.locate.builds import Suspect
from convcheck.locate.parts import results_of


def remedy_for(suspect: Suspect, nodes: Sequence[Node], why: str, plan: Plan) -> Remedy | None:
    """Those that leave most to the backend are tried first."""
    for action, chosen in _candidates(suspect, nodes):
        remedy = _remedy(action, chosen, why)
        if (
            remedy not in plan.steps
            and dataclasses.replace(suspect, plan=plan.with_step(remedy)).probe(nodes).status == "pass"
        ):
            return remedy
    return None


def _candidates(suspect: Suspect, nodes: Sequence[Node]) -> Iterator[tuple[Action, Sequence[Node]]]:
    """One node of a group may be enough, as it is to break a fusion."""
    subsets = [*([node] for node in nodes if len(nodes) > 1), nodes]
    leaving = suspect.cutter.leaving(nodes)
    is_narrow = precision_of(suspect.spec) in LOW_PRECISIONS or any(
        reads_type(n, half) for n in nodes for half in HALF_TYPES
    )
    yield from (("unfuse", [node]) for node in nodes if any(value not in leaving for value in results_of([node])))
    if is_narrow:
        yield from (("float32", subset) for subset in subsets)
    if isinstance(make_backend(suspect.spec), Offload):
        yield from (("host", subset) for subset in subsets)
    for action in ("rewrite", "onnxruntime", "torch"):
        yield from ((action, subset) for subset in subsets)


def fewest_in_float32(suspect: Suspect, ranked: Sequence[Node], rules: Rules, plan: Plan) -> Remedy | None:
    """Where no node is wrong but the user's tolerance is not met: the shortest start of `ranked` that meets it."""
    whole = suspect.cutter.part(list(suspect.cutter.graph.graph), suspect.values)

    def remedy(count: int) -> Remedy:
        return _remedy("float32", ranked[:count], "these add most to the error")

    def is_enough(count: int) -> bool:
        return suspect.lab.probe(suspect.spec, whole, plan.with_step(remedy(count)), rules).status == "pass"

    low, high = 0, len(ranked)
    if precision_of(suspect.spec) not in LOW_PRECISIONS or not high or not is_enough(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return remedy(high)


def _remedy(action: Action, nodes: Sequence[Node], why: str) -> Remedy:
    return Remedy(action=action, nodes=tuple(map(name_of, nodes)), what=tuple(map(describe, nodes)), why=why)
