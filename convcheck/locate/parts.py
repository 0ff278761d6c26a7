"""Parts of a graph as graphs of their own, fed with the values that the whole graph has there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convcheck.graph.cut import cut
from convcheck.graph.model import Graph, Node, Value, all_nodes, is_used, name_of, reads, spec_of, varying_nodes
from convcheck.graph.pin import NEVER_FOLDED
from convcheck.tensors import Array, Tensors

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Part:
    graph: Graph
    inputs: Tensors
    expected: Tensors


def is_tensor(value: Value) -> bool:
    return bool(value.name) and (value.type is None or isinstance(value.type, ir.TensorType))


def results_of(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs if is_tensor(value) and is_used(value)]


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._places = {node: place for place, node in enumerate(graph.graph)}
        self._readers: dict[Value, set[Node]] = {}
        self._live = set(varying_nodes(graph))
        for node in graph.graph:
            for value in reads(node):
                self._readers.setdefault(value, set()).add(node)
            if node.op_type in NEVER_FOLDED or (
                node.op_type not in ("Shape", "Size") and any(v.producer() in self._live for v in reads(node))
            ):
                self._live.add(node)

    def live_nodes(self) -> list[Node]:
        """Those that are left when constants are folded, each close to its first reader."""
        return self.in_order(self._live)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """A node that reads only weights may stand anywhere in the graph. It is moved to just before its reader."""
        varying, due = set(varying_nodes(self.graph)), dict(self._places)
        for node in reversed(self.graph.graph):
            if node not in varying:
                due[node] = min((due[r] for v in node.outputs for r in self._readers.get(v, ())), default=due[node])
        return sorted(nodes, key=lambda node: (due[node], self._places[node]))

    def is_live(self, value: Value) -> bool:
        return value.is_graph_input() or value.producer() in self._live

    def leaving(self, nodes: Sequence[Node]) -> list[Value]:
        inside = set(nodes)
        return [v for v in results_of(nodes) if v.is_graph_output() or not self._readers.get(v, set()) <= inside]

    def part(self, nodes: Sequence[Node], values: Values, outputs: Sequence[Value] | None = None) -> Part:
        """What it reads from other nodes is an input, or a constant if it does not depend on the model's inputs."""
        outputs, inside = self.leaving(nodes) if outputs is None else outputs, set(nodes)
        pending = list(nodes)
        while pending:  # A sequence cannot be fed, so the nodes that make it come along.
            makers = {v.producer() for v in reads(pending.pop()) if not is_tensor(v)} - inside
            inside |= (found := set(filter(None, makers)))
            pending += found
        ordered = sorted(inside, key=self._places.__getitem__)
        fixed = {v.name for node in ordered for v in reads(node) if not self.is_live(v)}
        graph, inputs = cut(self.graph, ordered, outputs), {}
        is_dynamic = any(spec_of(value).fixed_shape is None for value in self.graph.graph.inputs)
        for value in (v for node in graph.graph for v in node.outputs if is_dynamic):
            value.shape = None
        for value in list(graph.graph.inputs):
            tensor = ir.tensor(array := values[name_of(value)])
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
            if value.name in fixed:
                graph.graph.inputs.remove(value)
                value.const_value = tensor
                graph.graph.register_initializer(value)
            else:
                inputs[name_of(value)] = array
        return Part(
            graph, inputs, {name_of(value): values[name_of(value)] for value in outputs if value.name in values}
        )


def side_by_side(parts: Sequence[Part]) -> Part:
    """One graph in which nothing connects the parts. The outputs of part 3 are `3:NAME`."""
    merged = ir.Graph([], [], nodes=[], opset_imports=dict(parts[0].graph.opset_imports), name="parts")
    shared: dict[str | None, Value] = {}
    for number, part in enumerate(parts):
        for node in all_nodes(part.graph):
            node.name = f"{number}:{node.name}"
            for value in node.outputs:
                value.name = value.name and f"{number}:{value.name}"
        own = part.graph.graph
        nodes, outputs, given = list(own), list(own.outputs), [*own.inputs, *own.initializers.values()]
        for collection in (own.inputs, own.outputs, own.initializers):
            collection.clear()
        own.remove(nodes)
        for value in given:
            if shared.setdefault(value.name, value) is not value:
                value.replace_all_uses_with(shared[value.name])
            elif value.const_value is None:
                merged.inputs.append(value)
            else:
                merged.register_initializer(value)
        merged.extend(nodes)
        merged.outputs.extend(outputs)
    return Part(
        Graph(merged, ir_version=parts[0].graph.ir_version),
        {name: array for part in parts for name, array in part.inputs.items()},
        {f"{number}:{name}": y for number, part in enumerate(parts) for name, y in part.expected.items()},
    )
