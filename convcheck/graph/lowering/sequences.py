"""Sequences whose items are known before the graph runs, as they are once a loop has been unrolled."""

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, known
from convcheck.graph.model import Node, Value

_EDITS = ("Identity", "SequenceInsert", "SequenceErase")


def _inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not None]


def _items(sequence: Value) -> list[Value]:
    edits: list[Node] = []
    while (node := sequence.producer()) is not None and node.op_type in _EDITS:
        edits.append(node)
        sequence = _inputs(node)[0]
    if node is None or node.op_type not in ("SequenceEmpty", "SequenceConstruct"):
        raise Declined
    items = _inputs(node)
    for edit in reversed(edits):
        match edit.op_type, _inputs(edit)[1:]:
            case "SequenceInsert", [item, *place]:
                items.insert(known(place[0]).item() if place else len(items), item)
            case "SequenceErase", place:
                del items[_position(items, known(place[0]).item() if place else -1)]
    return items


def _position(items: list[Value], position: int) -> int:
    if not -len(items) <= position < len(items):
        raise Declined
    return position


def concat(write: Rewriter, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not (items := _items(sequence)):
        raise Declined
    return write.stack(items, axis) if new_axis else write("Concat", *items, axis=axis)


def item_at(write: Rewriter, sequence: Value, position: Value) -> Value:
    items = _items(sequence)
    return items[_position(items, known(position).item())]


def length(write: Rewriter, sequence: Value) -> Value:
    return write.constant(len(_items(sequence)))


REWRITES: dict[str, Rewrite] = {"ConcatFromSequence": concat, "SequenceAt": item_at, "SequenceLength": length}
