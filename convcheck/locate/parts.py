"""Cutting parts out of a graph, each fed with the values that the whole graph has there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from convcheck.graph.cut import cut, is_tensor, with_sequence_producers
from convcheck.graph.model import Graph, Node, Value, all_nodes, is_used, name_of, reads, spec_of, varying_nodes
from convcheck.graph.pin import NEVER_FOLDED
from convcheck.tensors import Array, Tensors

_T = TypeVar("_T")

Values = Mapping[str, Array]
"""The tensors of a graph on one sample, by name."""


@dataclass(frozen=True)
class Part:
    """Some nodes as a graph of their own, with one sample."""

    graph: Graph
    inputs: Tensors
    expected: Tensors


def results_of(nodes: Iterable[Node]) -> list[Value]:
    """List the tensors that these nodes compute and that something reads."""
    return [value for node in nodes for value in node.outputs if is_tensor(value) and is_used(value)]


class Cutter:
    """Cuts parts out of one graph. A node is live if constant folding leaves it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._positions = {node: position for position, node in enumerate(graph.graph)}
        self._readers: dict[Value, set[Node]] = {}
        self._live = set(varying_nodes(graph))
        for node in graph.graph:
            for value in reads(node):
                self._readers.setdefault(value, set()).add(node)
            reads_live_node = any(value.producer() in self._live for value in reads(node))
            if node.op_type in NEVER_FOLDED or (reads_live_node and node.op_type not in ("Shape", "Size")):
                self._live.add(node)

    def live_nodes(self) -> list[Node]:
        return self.in_order(self._live)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """Sort nodes in execution order. One that reads only weights goes just before its first reader."""
        varying = set(varying_nodes(self.graph))
        needed_at = dict(self._positions)
        for node in reversed(self.graph.graph):
            if node not in varying:
                readers = [reader for value in node.outputs for reader in self._readers.get(value, ())]
                needed_at[node] = min((needed_at[reader] for reader in readers), default=needed_at[node])
        return sorted(nodes, key=lambda node: (needed_at[node], self._positions[node]))

    def is_live(self, value: Value) -> bool:
        return value.is_graph_input() or value.producer() in self._live

    def outputs_of(self, nodes: Sequence[Node]) -> list[Value]:
        """List the results of these nodes that the model returns, or that another node reads."""
        inside = set(nodes)
        return [
            value
            for value in results_of(nodes)
            if value.is_graph_output() or not self._readers.get(value, set()) <= inside
        ]

    def part(self, nodes: Sequence[Node], values: Values, outputs: Sequence[Value] | None = None) -> Part:
        """Cut out these nodes. What they read from others becomes an input if it is live, and otherwise a constant."""
        if outputs is None:
            outputs = self.outputs_of(nodes)
        ordered = sorted(with_sequence_producers(nodes), key=self._positions.__getitem__)
        constants = {value.name for node in ordered for value in reads(node) if not self.is_live(value)}
        graph = cut(self.graph, ordered, outputs)
        if any(spec_of(value).fixed_shape is None for value in self.graph.graph.inputs):
            for node in graph.graph:  # The part's inputs get fixed shapes, which the symbolic ones would contradict.
                for value in node.outputs:
                    value.shape = None
        inputs = {}
        for value in list(graph.graph.inputs):
            array = values[name_of(value)]
            tensor = ir.tensor(array)
            value.type = ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(array.shape)
            if value.name in constants:
                graph.graph.inputs.remove(value)
                value.const_value = tensor
                graph.graph.register_initializer(value)
            else:
                inputs[name_of(value)] = array
        expected = {name_of(value): values[name_of(value)] for value in outputs if value.name in values}
        return Part(graph, inputs, expected)


def name_in_part(number: int, name: str | None) -> str:
    """Get the name that `side_by_side` gives to a node or a result of one of its parts."""
    return f"{number}:{name}"


def of_part(number: int, table: Mapping[str, _T]) -> dict[str, _T]:
    """Pick one part's entries from a table of the outputs of `side_by_side`, under their own names again."""
    prefix = name_in_part(number, "")
    return {name.removeprefix(prefix): entry for name, entry in table.items() if name.startswith(prefix)}


def side_by_side(parts: Sequence[Part]) -> Part:
    """Move parts into one graph, in which they share only their inputs and weights. The parts' graphs are emptied."""
    merged = ir.Graph([], [], nodes=[], opset_imports=dict(parts[0].graph.opset_imports), name="parts")
    shared: dict[str | None, Value] = {}
    all_inputs = {}
    all_expected = {}
    for number, part in enumerate(parts):
        for node in all_nodes(part.graph):
            node.name = name_in_part(number, node.name)
            for value in node.outputs:
                if value.name:
                    value.name = name_in_part(number, value.name)
        _move_into(merged, part.graph.graph, shared)
        all_inputs.update(part.inputs)
        all_expected.update({name_in_part(number, name): array for name, array in part.expected.items()})
    return Part(Graph(merged, ir_version=parts[0].graph.ir_version), all_inputs, all_expected)


def _move_into(merged: ir.Graph, graph: ir.Graph, shared: dict[str | None, Value]) -> None:
    """Move all of `graph` into `merged`. `shared` holds the inputs and weights that are there already."""
    nodes = list(graph)
    outputs = list(graph.outputs)
    inputs_and_weights = [*graph.inputs, *graph.initializers.values()]
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for value in inputs_and_weights:
        if shared.setdefault(value.name, value) is not value:
            value.replace_all_uses_with(shared[value.name])
        elif value.const_value is None:
            merged.inputs.append(value)
        else:
            merged.register_initializer(value)
    merged.extend(nodes)
    merged.outputs.extend(outputs)
