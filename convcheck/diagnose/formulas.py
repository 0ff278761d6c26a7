"""Finding the layers that are written out as formulas, such as `x * sigmoid(x)` or `(x - mean) / deviation`."""

from collections.abc import Collection, Mapping, Sequence

from convcheck.diagnose.operators import ELEMENTWISE, REDUCTIONS, VIEWS
from convcheck.graph.model import Node, Value, reads

_STEPS = ELEMENTWISE | REDUCTIONS | VIEWS
_LONGEST = 40


def inside_formulas(nodes: Sequence[Node], signals: Collection[Value]) -> set[Value]:
    """Collect the values between a tensor that is read twice and the step where both paths meet again."""
    positions = {value: position for position, node in enumerate(nodes) for value in node.outputs}
    joins = (node for node in nodes if node.op_type in ELEMENTWISE)
    return {value for node in joins for value in _behind(node, signals, positions)}


def _behind(join: Node, signals: Collection[Value], positions: Mapping[Value, int]) -> set[Value]:
    """Go back from a node until one tensor is left. Return nothing if that takes a layer such as a product."""
    inside: set[Value] = set()
    ends = {value for value in reads(join) if value in signals}
    while len(ends) > 1:
        latest = max(ends, key=lambda value: positions.get(value, -1))
        node = latest.producer()
        if node is None or node.op_type not in _STEPS or len(inside) == _LONGEST:
            return set()
        inside.add(latest)
        ends = ends - {latest} | {value for value in reads(node) if value in signals}
    return inside
