"""Finding the next place where a port leaves the source, and the smallest change that brings it back.

A gap is a guess that one tensor of the port should hold the values of one of the source's. It is tried by giving it
those values, and running the layers after it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from convcheck.diagnose import operators
from convcheck.diagnose.activations import activation_of
from convcheck.diagnose.frontier import Open, only_scales, open_stops
from convcheck.diagnose.network import producer_of
from convcheck.diagnose.region import Region
from convcheck.diagnose.walk import Match, Walk
from convcheck.graph.model import Value, spec_of
from convcheck.layouts import distinct_layouts, norm_of, sketch_of, usual_layouts

Kind = Literal["different", "extra", "missing", "rewired"]

# Costs are counted in layers. The cheapest gap wins, after a further cost for weak evidence.
_OTHER_FAMILY = 0.25
_PER_UNPAIRED_LAYER = 1.5
_FOR_ALL_READERS = 0.1
_OTHER_OPERAND = 0.75
_REWIRED = 1.75
_UNLIKELY = 3.0
_NEXT_HAS_THE_WEIGHTS = 0.5
_NEXT_IS_ALIKE = 1.25
_UNCONFIRMED = 2.5

_REACH_OF_A_TRIAL = 3
_LAYOUTS_TRIED = 3
_SURE_CORRELATION = 0.95
_LIKELY_CORRELATION = 0.5
_MAX_TRIALS = 400
_LONGEST_ACTIVATION = 10


@dataclass(frozen=True)
class Gap:
    kind: Kind
    end: Value
    """The port's tensor: a stop, or the tap of the one layer that is to read something else."""
    target: Value
    """The source's stop, whose values it should hold."""
    cost: float


@dataclass(frozen=True)
class Bridge:
    """A gap that has been tried."""

    gap: Gap
    match: Match
    is_confirmed: bool
    """Whether a later tensor of the port then equalled one of the source's."""
    cost: float


class GapSearch:
    """One search, from where `walk` stands. It tries gaps of up to `max_layers` layers on each side."""

    def __init__(self, walk: Walk, max_layers: float) -> None:
        self._walk = walk
        self._weights = walk.weights
        self._port, self._source = open_stops(walk, max_layers)
        self._port_region = functools.cache(walk.port_region)
        self._source_region = functools.cache(walk.source_region)

    def best(self) -> Bridge | None:
        positions = {value: position for node, position in self._walk.port.positions.items() for value in node.outputs}
        gaps = sorted(self._gaps(), key=lambda gap: (gap.cost, positions.get(gap.end, -1)))
        at_outputs = [gap for gap in gaps[_MAX_TRIALS:] if gap.end in self._walk.port.sinks]
        best = None
        for gap in gaps[:_MAX_TRIALS] + at_outputs:
            if best is not None and best.cost <= gap.cost:
                break
            for bridge in self._bridges(gap):
                if best is None or bridge.cost < best.cost:
                    best = bridge
                if bridge.is_confirmed:
                    break
        return best

    def _gaps(self) -> Iterator[Gap]:
        walk = self._walk
        for theirs, ours in itertools.product(self._port, self._source):
            if (cost := self._cost_of_pair(theirs, ours)) < math.inf:
                yield Gap("different", theirs.stop, ours.stop, cost)
        for theirs in self._port:
            if theirs.stop not in walk.port.sinks and self._may_stand_alone(self._port_region(theirs.stop)):
                yield from (Gap("extra", theirs.stop, root, _cost_alone(theirs)) for root in _in_order(theirs.roots))
        next_operands = _in_order(frozenset().union(*(ours.roots for ours in self._source if len(ours.layers) == 1)))
        taps = [tap for tap, stop in walk.port.taps.items() if producer_of(stop) not in walk.port_done]
        classes = {tap: held for tap in taps if (held := walk.class_of(tap)) is not None and tap not in walk.matches}
        for stop, readers in Counter(map(walk.port.behind_views, classes)).items():
            if readers > 1:  # A normalization that is written out reads its operand in several layers.
                yield from self._missing_before(stop)
        for tap, held in classes.items():
            yield from self._missing_before(tap)
            siblings = [ours.stop for ours in self._source if len(ours.layers) == 1 and self._are_siblings(held, ours)]
            others = [value for value in (*next_operands, *siblings) if value is not held]
            same_size = (value for value in others if _size(value) == _size(held))
            yield from (Gap("rewired", tap, value, _REWIRED) for value in same_size)

    def _missing_before(self, operand: Value) -> Iterator[Gap]:
        held = self._walk.class_of(operand)
        cost = 0.0 if operand in self._walk.port.taps else _FOR_ALL_READERS
        for ours in self._source:
            follows = held in ours.roots and ours.stop not in self._walk.source.network.sinks
            if follows and self._may_stand_alone(self._source_region(ours.stop)):
                yield Gap("missing", operand, ours.stop, cost + _cost_alone(ours))

    def _may_stand_alone(self, region: Region) -> bool:
        """Tell whether the other model may lack these layers."""
        return region.family != "matrix product" and not self._belongs_elsewhere(region)

    def _are_siblings(self, held: Value, ours: Open) -> bool:
        """Tell whether two layers with weights read the same tensor, as a query and a key do."""
        if held.producer() is None or not self._source_region(ours.stop).weights:
            return False
        return self._source_region(held).roots.keys() == self._source_region(ours.stop).roots.keys()

    def _cost_of_pair(self, theirs: Open, ours: Open) -> float:
        walk = self._walk
        if theirs.stop in walk.port.sinks or ours.stop in walk.source.network.sinks:
            is_its_output = theirs.stop in walk.port.sinks and walk.sink_for(theirs.stop) is ours.stop
            return theirs.cost + ours.cost if is_its_output else math.inf
        is_one_layer = len(theirs.layers) == 1 and len(ours.layers) <= 2
        if self._size_in_port(theirs.stop) != _size(ours.stop) and not is_one_layer:
            return math.inf
        if theirs.roots != ours.roots and theirs.roots.isdisjoint(ours.roots):
            return math.inf
        cost = 0.0 if theirs.roots == ours.roots else _UNLIKELY
        if max(len(theirs.layers), len(ours.layers)) > _LONGEST_ACTIVATION:
            return cost + theirs.cost + ours.cost
        port, source = self._port_region(theirs.stop), self._source_region(ours.stop)
        if len(theirs.layers) + len(ours.layers) > 2:
            are_activations = port.is_pointwise and source.is_pointwise and all(map(activation_of, (port, source)))
            return cost + (1 + _OTHER_FAMILY if are_activations else theirs.cost + ours.cost)
        cost += 1
        if port.family != source.family:
            cost += _OTHER_FAMILY if bool(port.weights) == bool(source.weights) else _UNLIKELY
        if port.weights and source.weights and not self._weights.shared(port, source):
            # If just one of the two has its partner further on, a layer is missing or extra.
            cost += _UNLIKELY if self._belongs_elsewhere(port) != self._belongs_elsewhere(source) else 0.1
        if port.weights and operators.outlook(theirs.stop) != operators.outlook(ours.stop):
            cost += _OTHER_OPERAND if operators.are_other_operands(theirs.stop, ours.stop) else 0.1
        return cost

    def _belongs_elsewhere(self, region: Region) -> bool:
        """Tell whether the other model has these weights in a layer that is still to be paired."""
        walk = self._walk
        done = walk.source_done if region.network is walk.port else walk.port_done
        return any(node not in done for node in self._weights.sole_partners(region))

    def _bridges(self, gap: Gap) -> Iterator[Bridge]:
        walk = self._walk
        direct = self._direct_evidence(gap)
        for match in self._matches_for(gap):
            if gap.end in walk.port.sinks:
                yield Bridge(gap, match, True, gap.cost)
                return
            trial = walk.with_match(gap.end, match)
            if trial.advance(_REACH_OF_A_TRIAL, gap.end):
                yield Bridge(gap, match, True, gap.cost)
            elif (evidence := min(direct, self._evidence_of_next_layer(trial, gap))) < math.inf:
                yield Bridge(gap, match, False, gap.cost + evidence)

    def _direct_evidence(self, gap: Gap) -> float:
        """Rate a pair of layers by what they are. Where two branches meet, a mistake in each hides the other's end."""
        if gap.kind != "different":
            return math.inf
        port, source = self._port_region(gap.end), self._source_region(gap.target)
        if port.family != source.family or max(map(_count_layers, (port, source))) > 1:
            return math.inf
        if port.family == "activation" and only_scales(gap.end):  # A right port may scale in another place.
            return math.inf
        return _NEXT_HAS_THE_WEIGHTS if self._weights.shared(port, source) else _UNCONFIRMED

    def _evidence_of_next_layer(self, trial: Walk, gap: Gap) -> float:
        """Rate a gap after which the next layer has a mistake of its own."""
        fed = trial.reached[gap.target]
        evidence = math.inf
        for theirs, ours in itertools.product(*open_stops(trial, 1)):
            if fed not in theirs.roots or theirs.roots != ours.roots:
                continue
            port, source = trial.port_region(theirs.stop), trial.source_region(ours.stop)
            if gap.end not in port.roots or port.family != source.family:
                continue
            if self._weights.shared(port, source):
                evidence = _NEXT_HAS_THE_WEIGHTS
            elif _largest_weight(port) == _largest_weight(source) and gap.kind != "rewired":
                evidence = min(evidence, _NEXT_IS_ALIKE)
        return evidence

    def _matches_for(self, gap: Gap) -> list[Match]:
        """List the likeliest layouts for the source's values: the nearest to what the port has, and the plainest."""
        source = self._walk.source
        current = self._walk.value_of(gap.end)
        shape = spec_of(gap.end).fixed_shape if current is None else current.shape
        views = [view for view in source.network.views_of(gap.target) if view not in source.network.taps]
        arrays = {view: source[view] for view in views}
        if gap.end in self._walk.port.sinks:
            return [Match(gap.target, gap.target, usual_layouts(arrays[gap.target].shape)[0])]
        if shape is None or math.prod(shape) != arrays[gap.target].size:
            views = [view for view in views if shape is None or arrays[view].ndim == len(shape)]
            found = [Match(gap.target, view, way) for view in views[:1] for way in usual_layouts(arrays[view].shape)]
            return sorted(found, key=lambda match: -sum(map(int.__eq__, match.layout.shape, shape or ())))
        arrangements = distinct_layouts(arrays, shape)
        sketches = {Match(gap.target, view, way): np.nan_to_num(sketch) for view, way, sketch in arrangements}
        found = list(sketches)
        if current is not None:
            now = np.nan_to_num(sketch_of(current))
            nearest = max(found, key=lambda match: _correlation(sketches[match], now))
            correlation = _correlation(sketches[nearest], now)
            # In another layout, a wrong axis in the next layer could look right.
            if correlation > _SURE_CORRELATION and not self._has_swapped_operands(gap):
                return [nearest]
            if correlation > _LIKELY_CORRELATION:
                found.insert(0, found.pop(found.index(nearest)))
        return [*self._as_the_port_arranges(gap), *found][:_LAYOUTS_TRIED]

    def _has_swapped_operands(self, gap: Gap) -> bool:
        is_pair = gap.kind == "different"
        return is_pair and self._walk.has_other_order(self._port_region(gap.end), self._source_region(gap.target))

    def _as_the_port_arranges(self, gap: Gap) -> list[Match]:
        """Put the source's values through the port's own reshapes, if they have the shape of those that it reads."""
        walk = self._walk
        stop = walk.port.behind_views(gap.end)
        held = walk.matches.get(stop)
        if gap.kind != "rewired" or held is None or walk.source[held.view].shape != walk.source[gap.target].shape:
            return []
        arranged = walk.port_region(gap.end).run(roots={stop: held.layout(walk.source[gap.target])})
        match = None if arranged is None else walk.source.find(gap.target, arranged, walk.tolerance)
        return [] if match is None else [match]

    def _size_in_port(self, value: Value) -> int | None:
        array = self._walk.value_of(value)
        return _size(value) if array is None else array.size


def _cost_alone(side: Open) -> float:
    return _PER_UNPAIRED_LAYER * max(side.cost, 1.0)


def _count_layers(region: Region) -> int:
    return sum(any(value in region.network.stops for value in node.outputs) for node in region.steps)


def _largest_weight(region: Region) -> int:
    return max((_size(weight) or 0 for weight in region.weights), default=0)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = (np.clip(array, -1e8, 1e8) for array in (first, second))
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second) / (norm_of(first) * norm_of(second) or math.inf)


def _in_order(values: frozenset[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.name or "")


def _size(value: Value) -> int | None:
    shape = spec_of(value).fixed_shape
    return None if shape is None else math.prod(shape)
