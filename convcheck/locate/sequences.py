"""Telling a node that makes a sequence wrongly from the node that reads it. A part can only end in tensors."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convcheck.build.backends import GRAPH_SPEC
from convcheck.graph.cut import is_tensor, with_sequence_producers
from convcheck.graph.model import Node, reads
from convcheck.locate.parts import Part
from convcheck.locate.suspect import Suspect


def wrong_producer(suspect: Suspect, nodes: Sequence[Node]) -> Node | None:
    """Find the first node behind these whose sequence is wrong, if the sequence that it edits is right."""
    for node in suspect.cutter.in_order(with_sequence_producers(nodes) - set(nodes)):
        if suspect.runner.probe(suspect.spec, _reading_each_item(suspect, node), suspect.plan).status == "fail":
            return None if all(map(is_tensor, reads(node))) else node
    return None


def _reading_each_item(suspect: Suspect, node: Node) -> Part:
    length = _with_readers(suspect, node, [None]).expected["item0"]
    return _with_readers(suspect, node, range(int(length)))


def _with_readers(suspect: Suspect, node: Node, positions: Sequence[int | None]) -> Part:
    """Cut out a node, and read its sequence's item at each position. None stands for its length."""
    part = suspect.cutter.part([node], suspect.values, node.outputs)
    graph = part.graph.graph
    sequence = graph.outputs.pop()
    assert isinstance(sequence.type, ir.SequenceType)
    for number, position in enumerate(positions):
        name = f"item{number}"
        if position is None:
            reader = ir.node("SequenceLength", [sequence], outputs=[ir.val(name, ir.DataType.INT64)], name=name)
        else:
            index = ir.val(f"{name}/index", const_value=ir.tensor(np.array(position)))
            graph.register_initializer(index)
            item = ir.Value(name=name, type=sequence.type.elem_type)
            reader = ir.node("SequenceAt", [sequence, index], outputs=[item], name=name)
        graph.append(reader)
        graph.outputs.append(reader.outputs[0])
    expected = suspect.runner.run(GRAPH_SPEC, suspect.runner.request_for(part), part.inputs)[0] if positions else {}
    return Part(part.graph, part.inputs, expected)
