"""Putting a gap into words: what to change, and on which of the port's lines."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from convcheck.diagnose import operators
from convcheck.diagnose.activations import activation_of
from convcheck.diagnose.causes.loading import label_of
from convcheck.diagnose.causes.proving import prove, stated_differences
from convcheck.diagnose.causes.settings import settings_of
from convcheck.diagnose.differences import Difference, here_and_there
from convcheck.diagnose.gaps import Bridge
from convcheck.diagnose.mistakes import NEVER_LOADED, Mistake, Proof
from convcheck.diagnose.region import Region
from convcheck.diagnose.walk import Match, Walk
from convcheck.diagnose.weights import slots_of
from convcheck.errors import listing
from convcheck.graph.model import Node, Value, name_of, spec_of
from convcheck.graph.origin import Origin, origin_of
from convcheck.layouts import distance
from convcheck.tensors import Array

_ROUNDING = 5e-5
"""A distance up to this, or up to twice the tolerance, that nothing explains is taken for rounded constants."""


class Explainer:
    """Explains one bridge, from where `walk` stood before it."""

    def __init__(self, walk: Walk, bridge: Bridge) -> None:
        self._walk = walk
        self._gap = bridge.gap
        self._proof: Proof = "port" if bridge.is_confirmed else ""
        """For a hint that says all that the bridge has changed."""
        self.match = bridge.match
        """How the port goes on. A proof may correct it."""

    def explain(self) -> list[Mistake]:
        gap, walk = self._gap, self._walk
        if gap.kind == "missing":
            return [self._missing(walk.source_region(gap.target))]
        if gap.kind == "rewired":
            return [self._rewired()]
        port = walk.port_region(gap.end)
        if gap.kind == "extra":
            hint = f"it has an extra {name_of_layer(port)}, which the source does not have here"
            return [self._mistake(hint, self._proof, _main_node(port), port, None)]
        return self._different(port, walk.source_region(gap.target))

    def _different(self, port: Region, source: Region) -> list[Mistake]:
        got = self._walk.value_of(port.end)
        # A product of swapped operands holds the right values, so any rearrangement would seem to mend it.
        is_transposed = got is not None and self._walk.source.find(source.end, got, self._walk.tolerance) is not None
        if is_transposed and port.family == "matrix product" and (mistake := self._swapped(port, source)):
            return [mistake]
        stated = stated_differences(self._walk, port, source)
        if proof := prove(self._walk, port, source, stated):
            self.match = proof.match or self.match
            return self._from_differences(proof.differences, "port" if proof.match else "source", port, source)
        expected = self._expected(self.match)
        if got is None or distance(got, expected) <= max(_ROUNDING, 2 * self._walk.tolerance):
            named = self._activations(port, source) if got is not None else None
            return [named] if named else []
        if mistake := self._activations(port, source) or self._swapped(port, source):
            return [mistake]
        if evident := [difference for difference in stated if difference.is_evident]:
            return self._from_differences(evident, "", port, source)
        if _was_built_for_other_sizes(port):
            return []
        return [self._scaled(port, source, got, expected) or self._unexplained(port, source)]

    def _from_differences(
        self, differences: Sequence[Difference], proof: Proof, port: Region, source: Region
    ) -> list[Mistake]:
        """Make one mistake of a layer's settings, and one of each thing that has happened to its weights."""
        groups: dict[object, list[Difference]] = {}
        for difference in differences:
            is_swap = difference.hint.startswith("{} swapped")
            key = (difference.topic, difference.topic == "weights" and not is_swap and difference.hint)
            groups.setdefault(key, []).append(difference)
        return [self._mistake(_joined(group), proof, group[0].node, port, source) for group in groups.values()]

    def _activations(self, port: Region, source: Region) -> Mistake | None:
        theirs, ours = activation_of(port), activation_of(source)
        if theirs is None or ours is None or theirs == ours:
            return None
        return self._mistake(theirs.against(ours), self._proof, _main_node(port), port, source)

    def _swapped(self, port: Region, source: Region) -> Mistake | None:
        if not self._walk.has_other_order(port, source):
            return None
        wanted = source.network.behind_views(source.taps[0])
        hint = f"the operands of its {name_of_layer(port)} are in another order than in the source"
        return self._misplaced(port.taps[0], wanted) or self._mistake(hint, "", _main_node(port), port, source)

    def _scaled(self, port: Region, source: Region, got: Array, expected: Array) -> Mistake | None:
        if got.shape != expected.shape or got.size < 3 or not np.isfinite(expected).all():
            return None
        factor = float(np.vdot(got, expected) / (np.vdot(expected, expected) or math.inf))
        if not factor or distance(got, factor * expected) > self._walk.tolerance:
            return None
        scalings = [node for node in port.steps if operators.is_scaling(node)]
        own = math.prod(map(_factor_of, scalings))
        hint = here_and_there("the scale", operators.as_written(own), operators.as_written(own / factor))
        node = scalings[-1] if scalings else _main_node(port)
        return self._mistake(hint if scalings else f"a scaling is missing: {hint}", self._proof, node, port, source)

    def _unexplained(self, port: Region, source: Region) -> Mistake:
        theirs, ours = name_of_layer(port), name_of_layer(source)
        hint = here_and_there("the operation", theirs, ours)
        if theirs == ours:
            hint = f"its {theirs} gives other values than the source's, on the same input"
            if port.weights and source.weights and not self._walk.weights.shared(port, source):
                hint = NEVER_LOADED.format("its weights were")
        return self._mistake(hint, "", _main_node(port), port, source)

    def _missing(self, source: Region) -> Mistake:
        """Blame the line that makes the tensor, unless the source also uses that tensor as it is."""
        walk = self._walk
        held = walk.port.behind_views(self._gap.end)
        taps = (tap for tap in walk.port.views_of(self._gap.end) if tap in walk.port.taps)
        tap = next(tap for tap in taps if walk.port.taps[tap].producer() not in walk.port_done)
        reader = _main_node(walk.port_region(walk.port.taps[tap]))
        writer = None if held.producer() is None else _main_node(walk.port_region(held))
        name = name_of_layer(source)
        hint = f"the source's {name} is missing here"
        if (source.weights or len(source.roots) > 1) and (place := origin_of(_main_node(source)).place):
            hint += f" (its {place})"
        has_line = writer is not None and bool(origin_of(writer).place)
        is_output = walk.port.taps[tap] in walk.port.sinks
        if writer is not None and has_line and (is_output or not self._is_also_used(source, held)):
            return self._mistake(f"{hint}, after this layer", self._proof, writer, None, source)
        return self._mistake(f"{hint}, before this layer", self._proof, reader, None, source)

    def _is_also_used(self, source: Region, held: Value) -> bool:
        network, first = source.network, self._walk.class_of(held)
        layers = (
            stop for tap, stop in network.taps.items() if self._walk.reached.get(network.behind_views(tap)) is first
        )
        return any(stop.producer() not in source.nodes and stop not in self._walk.reached for stop in layers)

    def _rewired(self) -> Mistake:
        walk, tap, wanted = self._walk, self._gap.end, self._gap.target
        if mistake := self._misplaced(tap, wanted):
            return mistake
        source = walk.source_region(wanted) if wanted.producer() else None
        held = walk.class_of(tap)
        if source is not None and held in {walk.reached.get(root) for root in source.roots}:
            return self._missing(source)
        port = walk.port_region(walk.port.taps[tap])
        hint = here_and_there(
            f"an operand of its {name_of_layer(port)}", _name_of_result(held), _name_of_result(wanted)
        )
        return self._mistake(hint, self._proof, _main_node(port), port, None)

    def _misplaced(self, tap: Value, wanted: Value) -> Mistake | None:
        """Explain a wrong operand by the layer that makes it, if that has the weights of a sibling."""
        walk = self._walk
        made, held = walk.port.behind_views(tap), walk.class_of(tap)
        if made.producer() is None or wanted.producer() is None or held is None or held.producer() is None:
            return None
        port, source, sibling = walk.port_region(made), walk.source_region(wanted), walk.source_region(held)
        if not (port.weights and source.weights) or source.roots.keys() != sibling.roots.keys():
            return None
        has, needs = label_of(_main_node(sibling)), label_of(_main_node(source))
        hint = f"its weights are from another layer: they are the source's {has}, and its result is used as {needs}"
        if has == needs:
            hint = f"its weights are from another part of the source's {has}: queries, keys and values are swapped"
        return self._mistake(hint, self._proof, _main_node(port), port, source)

    def _expected(self, match: Match) -> Array:
        return match.layout(self._walk.source[match.view])

    def _mistake(self, hint: str, proof: Proof, node: Node, port: Region | None, source: Region | None) -> Mistake:
        mistake = _mistake(hint, proof, node, port, source)
        got, expected = self._walk.value_of(self._gap.end), self._expected(self.match)
        if got is None or got.shape != expected.shape or not got.size:
            return mistake
        return dataclasses.replace(mistake, max_abs=float(np.abs(np.nan_to_num(got - expected)).max()))


def unreached_differences(walk: Walk) -> Iterator[Mistake]:
    """Compare the activations that agree on this sample. ReLU and ReLU6 do, until a value exceeds 6."""
    in_source = Counter(walk.reached.values())
    in_port = Counter(walk.class_of(stop) for stop in walk.matches if stop in walk.port.stops)
    for stop, match in walk.matches.items():
        node, first = stop.producer(), walk.class_of(stop)
        if node is None or node.op_type not in operators.ELEMENTWISE or stop in walk.forced:
            continue
        if first is None or match.stop.producer() is None or in_source[first] > 1 or in_port[first] > 1:
            continue
        port, source = walk.port_region(stop), walk.source_region(match.stop)
        theirs, ours = activation_of(port), activation_of(source)
        has_same_input = list(map(walk.class_of, port.roots)) == list(map(walk.reached.get, source.roots))
        if theirs and ours and theirs != ours and has_same_input and theirs.is_bounded != ours.is_bounded:
            yield _mistake(theirs.against(ours), "", _main_node(port), port, source)


def name_of_layer(region: Region) -> str:
    if activation := activation_of(region):
        return str(activation)
    types = [node.op_type for node in region.steps if node.outputs[0] not in region.network.sinks]
    if types == ["Add"] and len(region.roots) == 2:
        return "residual addition"
    if types == ["Concat"]:
        return "concatenation"
    if region.family == "normalization" and (node := region.only(operators.NORMALIZATIONS - {"InstanceNormalization"})):
        return node.op_type.removesuffix("alization")
    stops = [node for node in region.steps if node.outputs[0] in region.network.stops]
    is_several = len(stops) > 1 and region.family != "normalization"
    if is_several or region.family in ("activation", "elementwise operation"):
        return listing(dict.fromkeys(types), 6)
    return "log-softmax" if types == ["LogSoftmax"] else region.family


def _mistake(hint: str, proof: Proof, node: Node, port: Region | None, source: Region | None) -> Mistake:
    place = origin_of(node)
    if port is not None and not place.module and node.op_type == "Pad":
        place = Origin(origin_of(_main_node(port)).module, place.source, place.operator)
    nodes = [] if source is None else [step for step in source.steps if step.outputs[0] not in source.network.sinks]
    theirs, ours = (_summary(region) for region in (port, source))
    return Mistake(
        hint,
        proof,
        (place,),
        tuple(map(name_of, nodes)),
        tuple(step.op_type for step in nodes),
        origin_of(_main_node(source)) if source is not None else Origin(),
        tuple((name, ours.get(name, ""), theirs.get(name, "")) for name in ours | theirs),
    )


def _main_node(region: Region) -> Node:
    """Pick the node that stands for a region: its first product or weight, or else the last that has an origin."""
    steps = [node for node in region.steps if origin_of(node).place] or region.steps or region.nodes
    return next((node for node in steps if node.op_type in operators.MIXING or operators.weights_of(node)), steps[-1])


def _summary(region: Region | None) -> dict[str, str]:
    if region is None:
        return {}
    origin = origin_of(_main_node(region))
    rows = {"layer": origin.module, "line": origin.source, "kind": name_of_layer(region), **settings_of(region)}
    rows |= {role: slot.read().shape for role, slot in slots_of(region).items()}
    rows["result"] = spec_of(region.end).fixed_shape or ""
    return {name: str(value) for name, value in rows.items() if value != ""}


def _joined(differences: Sequence[Difference]) -> str:
    """Write one hint for several differences. Those of weights share theirs."""
    first = differences[0]
    if not first.subject:
        return "; ".join(difference.hint for difference in differences)
    *others, last = [difference.subject for difference in differences]
    names = f"{', '.join(others)} and {last}" if others else last
    verb = ("was", "were") if first.hint == NEVER_LOADED else ("is", "are")
    return first.hint.replace("{}", f"its {names} {verb[bool(others)]}", 1)


def _factor_of(node: Node) -> float:
    _, number = operators.scalar_of(node) or (0, 1.0)
    return number if node.op_type == "Mul" else 1 / number


def _name_of_result(value: Value | None) -> str:
    node = None if value is None else value.producer()
    return "the model's input" if node is None else f"the result of {label_of(node)}"


def _was_built_for_other_sizes(region: Region) -> bool:
    """After a wrong stride, the port's graph has other sizes baked into it than those of the source's values."""
    shapes = ((spec_of(root).fixed_shape, array.shape) for root, array in region.roots.items())
    return any(declared not in (None, shape) for declared, shape in shapes)
