"""The layers of both models that a walk has not yet accounted for."""

from collections.abc import Mapping
from dataclasses import dataclass

from convcheck.diagnose import operators
from convcheck.diagnose.network import Network, producer_of
from convcheck.diagnose.walk import Walk
from convcheck.graph.model import Node, Value, reads

_SCALING = 0.25
"""What a mere scaling costs, where any other layer costs 1."""


@dataclass(frozen=True)
class Open:
    """A stop that is not matched, and leads to none that is."""

    stop: Value
    layers: frozenset[Value]
    """The open stops that it takes to compute it, with itself."""
    roots: frozenset[Value]
    """The source's stops that those start from."""

    @property
    def cost(self) -> float:
        return sum(_SCALING if only_scales(stop) else 1.0 for stop in self.layers)


def open_stops(walk: Walk, max_layers: float) -> tuple[list[Open], list[Open]]:
    """List the port's open stops and the source's, up to `max_layers` beyond those that are matched."""
    classes = {value: walk.reached[match.stop] for value, match in walk.matches.items()}
    source = walk.source.network
    reached = {value: first for value, first in walk.reached.items() if value in source.signals}
    return (
        _open_stops_of(walk.port, classes, walk.port_done, max_layers),
        _open_stops_of(source, reached, walk.source_done, max_layers),
    )


def _open_stops_of(network: Network, classes: Mapping[Value, Value], done: set[Node], max_layers: float) -> list[Open]:
    nothing: frozenset[Value] = frozenset()
    before = {value: (nothing, frozenset([first])) for value, first in classes.items()}
    too_far: set[Value] = set()
    found = []
    for node in network.nodes:
        operands = reads(node)
        if not too_far.isdisjoint(operands):
            too_far.update(value for value in node.outputs if value not in classes)
            continue
        layers = nothing.union(*(before[value][0] for value in operands if value in before))
        roots = nothing.union(*(before[value][1] for value in operands if value in before))
        for value in node.outputs:
            if value in classes:
                continue
            is_open = value in network.stops and node not in done
            before[value] = (layers | {value} if is_open else layers, roots)
            if len(before[value][0]) > max_layers:
                too_far.add(value)
            elif is_open:
                found.append(Open(value, *before[value]))
    return found


def only_scales(stop: Value) -> bool:
    node = producer_of(stop)
    operands = (value.producer() for value in reads(node))
    return operators.is_scaling(node) and not any(other and other.op_type in operators.PRODUCTS for other in operands)
