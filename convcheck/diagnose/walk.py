"""Running a port's graph beside the source's.

Whenever one of the port's stops equals one of the source's, it takes the source's values. So each layer of the port
runs on the source's values, and inherits neither a mistake nor rounding.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from convcheck.diagnose import operators
from convcheck.diagnose.network import Network
from convcheck.diagnose.region import Region
from convcheck.diagnose.weights import WeightIndex
from convcheck.errors import Unsupported
from convcheck.graph.model import Node, Value, name_of, reads
from convcheck.layouts import Layout, distance, find_layout, norm_of
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Array


@dataclass(frozen=True)
class Match:
    """One of the source's tensors, in the layout that the port has it in."""

    stop: Value
    view: Value
    """The stop itself, or a view of it, to which `layout` applies."""
    layout: Layout


class Values(Mapping[Value, Array]):
    """All of a network's tensors on the sample. They are kept in the file `path`."""

    def __init__(self, network: Network, path: Path, check_time: Callable[[], None]) -> None:
        self.network = network
        self._store = TensorStore(path)
        self._values: list[Value] = []
        self._norms: dict[int, list[tuple[Value, float]]] = {}
        self._add(network.inputs)
        for node in network.nodes:
            check_time()
            if node.op_type != "Identity" or reads(node)[0].const_value is not None:
                self._add(network.evaluate(node, self))

    def __getitem__(self, value: Value) -> Array:
        while value.name not in self._store:
            node = value.producer()
            if node is None or node.op_type != "Identity":
                raise KeyError(value)
            value = reads(node)[0]
        return self._store[name_of(value)]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def find(self, stop: Value, like: Array, tolerance: float) -> Match | None:
        """Find the layout in which one stop equals `like`."""
        tried = set()
        for view in self.network.views_of(stop):
            node = view.producer()
            is_new = view is stop or (node is not None and node.op_type != "Identity")
            array = self[view] if is_new else None
            if array is None or array.size != like.size or array.shape in tried:
                continue
            tried.add(array.shape)
            if (layout := find_layout(array, like, tolerance)) is not None:
                return Match(stop, view, layout)
        return None

    def equal_to(self, array: Array, tolerance: float) -> list[Match]:
        """Find the stops and inputs that hold these values."""
        norm = norm_of(array)
        near = [stop for stop, other in self._norms.get(array.size, ()) if abs(other - norm) <= tolerance * other]
        return [match for stop in near if (match := self.find(stop, array, tolerance)) is not None]

    def _add(self, results: Mapping[Value, Array]) -> None:
        for value, array in results.items():
            self._store.add(name_of(value), array)
            self._values.append(value)
            if value in self.network.stops or value in self.network.inputs:
                self._norms.setdefault(array.size, []).append((value, norm_of(array)))


class Walk:
    """How far the port has been shown to compute what the source does."""

    def __init__(self, port: Network, source: Values, weights: WeightIndex, check_time: Callable[[], None]) -> None:
        self.port = port
        self.source = source
        self.weights = weights
        self.tolerance = weights.tolerance
        self.check_time = check_time
        self.matches: dict[Value, Match] = {}
        """The port's tensors that have taken the source's values."""
        self.forced: frozenset[Value] = frozenset()
        """Those of them that had other values."""
        self.reached: dict[Value, Value] = {value: value for value in source.network.inputs}
        """The source's stops that the port has, each with the first one that holds the same values."""
        self.port_done: set[Node] = set()
        """The nodes that lead to a matched tensor. `source_done` has the same for the source."""
        self.source_done: set[Node] = set()
        self._computed: dict[Value, Array] = dict(port.inputs)
        self._refused: set[Node] = set()
        self._source_sinks = {name: sink for sink, name in source.network.sinks.items()}
        for value, array in port.inputs.items():
            found = [match for match in source.equal_to(array, self.tolerance) if match.stop in source.network.inputs]
            if found and value in port.signals:
                self.matches[value] = found[0]
                self.reached |= {match.stop: found[0].stop for match in found}

    @property
    def is_finished(self) -> bool:
        return self.port.sinks.keys() <= self.matches.keys()

    def sink_for(self, port_sink: Value) -> Value:
        return self._source_sinks[self.port.sinks[port_sink]]

    def value_of(self, value: Value) -> Array | None:
        """Get one of the port's tensors. Return None if it has not been computed, or cannot be."""
        match = self.matches.get(value)
        return self._computed.get(value) if match is None else match.layout(self.source[match.view])

    def advance(self, reach: float, start: Value | None = None) -> list[Value]:
        """Run the port up to `reach` products beyond its matched tensors. Return the source's stops that are new.

        With `start`, only what depends on that tensor is run.
        """
        new: list[Value] = []
        depths: dict[Value, int] = {}
        wanted = {start}
        for node in self.port.nodes:
            if node in self.port_done:
                continue
            operands = reads(node)
            depth = max((depths.get(value, 0) for value in operands), default=0) + (node.op_type in operators.MIXING)
            depths |= dict.fromkeys(node.outputs, depth)
            if start is not None and wanted.isdisjoint(operands):
                continue
            wanted.update(node.outputs)
            if depth <= reach:
                for value, array in self._run(node).items():
                    if value in self.port.stops:
                        new += self._try_to_match(value, array)
                    if value in self.matches:
                        depths[value] = 0
        self._forget_what_is_done()
        return new

    def with_match(self, value: Value, match: Match) -> "Walk":
        """Make a walk in which one of the port's tensors takes the source's values, whatever it computed."""
        walk = copy.copy(self)
        walk.matches, walk.reached, walk._computed = dict(self.matches), dict(self.reached), dict(self._computed)
        walk.port_done, walk.source_done = set(self.port_done), set(self.source_done)
        walk._refused = set()
        walk.forced = self.forced | {value}
        stale = {value}
        for node in self.port.nodes:
            if not stale.isdisjoint(reads(node)):
                stale.update(result for result in node.outputs if result not in self.matches)
        for result in stale:
            walk._computed.pop(result, None)
        walk._accept(value, [match])
        return walk

    def port_region(self, end: Value) -> Region:
        """Cut out the nodes that compute `end` from the matched tensors before it."""
        return _region(self.port, end, self.matches, self._root_of_port)

    def source_region(self, end: Value) -> Region:
        return _region(self.source.network, end, self.reached, self.source.__getitem__)

    def class_of(self, port_value: Value) -> Value | None:
        """Get the source's stop whose values a tensor of the port holds."""
        match = self.matches.get(port_value) or self.matches.get(self.port.behind_views(port_value))
        return None if match is None else self.reached[match.stop]

    def _root_of_port(self, value: Value) -> Array:
        array = self.value_of(value)
        return self.port.inputs[value] if array is None else array

    def _run(self, node: Node) -> dict[Value, Array]:
        """Compute a node's results, unless that has been done or cannot be."""
        if node in self._refused or any(value in self._computed or value in self.matches for value in node.outputs):
            return {}
        self.check_time()
        operands = {value: self.value_of(value) for value in self.port.operands(node)}
        known = {value: array for value, array in operands.items() if array is not None}
        if len(known) < len(operands):
            return {}
        try:
            results = self.port.evaluate(node, known)
        except Unsupported:
            self._refused.add(node)
            return {}
        self._computed |= results
        return results

    def _try_to_match(self, stop: Value, array: Array) -> list[Value]:
        if stop in self.port.sinks:
            sink = self.sink_for(stop)
            as_it_is = Layout(array.shape, tuple(range(array.ndim)), array.shape)
            found = [Match(sink, sink, as_it_is)] if distance(array, self.source[sink]) <= self.tolerance else []
        elif array.size > 2 and array.min() == array.max():  # Such values would fit any layer.
            found = []
        else:
            found = self.source.equal_to(array, self.tolerance)
            found = [match for match in found if not self._swaps_operands(stop, match.stop)]
            found = [match for match in found if not self._copies_a_sibling(stop, match.stop)]
        new = [match.stop for match in found if match.stop not in self.reached]
        if found:
            self._accept(stop, found)
        return new

    def _swaps_operands(self, stop: Value, source_stop: Value) -> bool:
        """A product of swapped operands is the right one transposed, but the layer after it is not to blame."""
        node = stop.producer()
        if node is None or not (node.op_type in operators.PRODUCTS or operators.is_scaling(node)):
            return False
        port, source = self.port_region(stop), self.source_region(source_stop)
        return port.family == source.family == "matrix product" and self.has_other_order(port, source)

    def _copies_a_sibling(self, stop: Value, source_stop: Value) -> bool:
        """A key that was given the query's weights too computes the query, but does not stand for it."""
        return operators.are_other_operands(stop, source_stop) and self.weights.is_held_twice(self.port_region(stop))

    def has_other_order(self, port: Region, source: Region) -> bool:
        """Tell whether two regions read the same tensors, but in another order."""
        theirs = [self.class_of(tap) for tap in port.taps]
        ours = [self.reached.get(source.network.behind_views(tap)) for tap in source.taps]
        return theirs != ours and len(theirs) == len(ours) and set(theirs) == set(ours)

    def _accept(self, value: Value, found: list[Match]) -> None:
        first = self.reached.get(found[0].stop, found[0].stop)
        for match in found:
            self.source_done |= self.source.network.ancestors([match.stop], self.reached)
            self.reached.setdefault(match.stop, first)
        self.matches[value] = found[0]
        self.port_done |= self.port.ancestors([value], self.matches)

    def _forget_what_is_done(self) -> None:
        needed = {value for node in self.port.nodes if node not in self.port_done for value in self.port.operands(node)}
        self._computed = {
            value: array
            for value, array in self._computed.items()
            if value not in self.matches and (value in needed or value.producer() not in self.port_done)
        }


def _region(network: Network, end: Value, known: Mapping[Value, object], read: Callable[[Value], Array]) -> Region:
    nodes = sorted(network.ancestors([end], known), key=network.positions.__getitem__)
    inside = set(nodes)
    roots = [value for node in nodes for value in reads(node) if value.producer() not in inside]
    return Region(network, nodes, end, {value: read(value) for value in roots if value.const_value is None})
