"""Rewrites for sequences whose items are known before the graph runs, as they are once a loop has been unrolled."""

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_value
from convcheck.graph.model import Node, Value

_EDITS = ("Identity", "SequenceInsert", "SequenceErase")


def _inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not None]


def _items(sequence: Value) -> list[Value]:
    """List the values in a sequence, by going back to the node that created it and replaying the edits since."""
    edits: list[Node] = []
    node = sequence.producer()
    while node is not None and node.op_type in _EDITS:
        edits.append(node)
        node = _inputs(node)[0].producer()
    if node is None or node.op_type not in ("SequenceEmpty", "SequenceConstruct"):
        raise Declined
    items = _inputs(node)
    for edit in reversed(edits):
        match edit.op_type, _inputs(edit)[1:]:
            case "SequenceInsert", [item]:
                items.append(item)
            case "SequenceInsert", [item, position]:
                items.insert(static_value(position).item(), item)
            case "SequenceErase", []:
                del items[_checked_index(items, -1)]
            case "SequenceErase", [position]:
                del items[_checked_index(items, static_value(position).item())]
    return items


def _checked_index(items: list[Value], index: int) -> int:
    if not -len(items) <= index < len(items):
        raise Declined
    return index


def concat(write: Rewriter, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    items = _items(sequence)
    if not items:
        raise Declined
    return write.stack(items, axis) if new_axis else write("Concat", *items, axis=axis)


def item_at(write: Rewriter, sequence: Value, position: Value) -> Value:
    items = _items(sequence)
    return items[_checked_index(items, static_value(position).item())]


def length(write: Rewriter, sequence: Value) -> Value:
    return write.constant(len(_items(sequence)))


REWRITES: dict[str, Rewrite] = {"ConcatFromSequence": concat, "SequenceAt": item_at, "SequenceLength": length}
