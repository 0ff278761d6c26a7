"""A few layers of one network with their inputs on the sample, which can be edited and run again."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck import registry
from convcheck.diagnose import operators
from convcheck.diagnose.network import Network
from convcheck.errors import Unsupported
from convcheck.graph.cut import cut
from convcheck.graph.model import Node, Value, add_constant, name_of, reads
from convcheck.tensors import Array


@dataclass(frozen=True)
class Edit:
    """A change to one node. An attribute that is set to None is removed."""

    node: Node
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[int, Array] = field(default_factory=dict)
    """Constants that take the place of the inputs at these positions."""
    operator: str = ""


@dataclass(frozen=True, eq=False)
class Region:
    network: Network
    nodes: list[Node]
    """In execution order, and with the views between them."""
    end: Value
    roots: Mapping[Value, Array]
    """The tensors that it starts from."""

    @functools.cached_property
    def steps(self) -> list[Node]:
        """The nodes that compute on the data."""
        signals = self.network.signals
        return [node for node in self.nodes if node.op_type not in operators.VIEWS and node.outputs[0] in signals]

    @functools.cached_property
    def weights(self) -> list[Value]:
        return [weight for node in self.steps for weight in operators.weights_of(node)]

    @functools.cached_property
    def taps(self) -> list[Value]:
        """The operands of its first layers, in the order in which those read them."""
        taps = (value for node in self.nodes for value in reads(node) if value in self.network.taps)
        return [tap for tap in dict.fromkeys(taps) if tap in self.roots or self.network.behind_views(tap) in self.roots]

    def only(self, op_types: Collection[str]) -> Node | None:
        """Get its one node of these types. Return None if it has none, or several."""
        nodes = [node for node in self.steps if node.op_type in op_types]
        return nodes[0] if len(nodes) == 1 else None

    @functools.cached_property
    def family(self) -> str:
        """The kind of layer, in words that fit any framework."""
        types = {node.op_type for node in self.steps}
        if types & operators.RECURRENT:
            return "recurrent layer"
        if types & operators.CONVOLUTIONS:
            return "convolution"
        if types & operators.PRODUCTS:
            return "linear layer" if self.weights else "matrix product"
        if types & operators.NORMALIZATIONS or (types & {"Sqrt", "Pow"} and any("Reduce" in name for name in types)):
            return "normalization"
        if types & (operators.POOLS | operators.REDUCTIONS):
            return "pooling"
        if types & operators.SOFTMAXES:
            return "softmax"
        if types & {"Resize", "Tile"}:
            return "resize"
        if types & {"Gather", "GatherND"} and self.weights:
            return "embedding"
        if types and types <= operators.ELEMENTWISE:
            return "activation" if self.is_pointwise else "elementwise operation"
        return " and ".join(sorted(types))

    @property
    def is_pointwise(self) -> bool:
        """Whether it applies one function of one number to each element."""
        inside = {value for node in self.nodes for value in node.outputs} | self.roots.keys()
        is_elementwise = all(node.op_type in operators.ELEMENTWISE for node in self.steps)
        has_one_operand = len(self.roots) == 1 and inside <= self.network.signals
        return bool(self.steps) and is_elementwise and has_one_operand and not self.weights

    def at(self, value: Value) -> Array | None:
        """Compute one of the tensors inside it."""
        if value in self.roots:
            return self.roots[value]
        needed = self.network.ancestors([value], self.roots)
        return Region(self.network, [node for node in self.nodes if node in needed], value, self.roots).run()

    def run(self, edits: Sequence[Edit] = (), roots: Mapping[Value, Array] | None = None) -> Array | None:
        """Compute its result in float64. Return None if it cannot run with these edits."""
        graph = cut(self.network.graph, self.nodes, [self.end])
        copies = {node.name: node for node in graph.graph}
        for edit in edits:
            _apply(edit, copies[edit.node.name], graph.graph)
        inputs = {name_of(value): array for value, array in (roots or self.roots).items()}
        try:
            result: Array = registry.role("envelope")(graph).run(inputs, None).outputs[name_of(self.end)]
        except Unsupported:
            return None
        return result


def _apply(edit: Edit, node: Node, graph: ir.Graph) -> None:
    node.op_type = edit.operator or node.op_type
    for name, value in edit.attributes.items():
        node.attributes.pop(name, None)
        if value is not None:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)
    for position, array in edit.inputs.items():
        name = f"{node.name}/edit{len(graph.initializers)}"
        weight = add_constant(graph, name, np.ascontiguousarray(array).reshape(array.shape))
        node.resize_inputs(max(len(node.inputs), position + 1))
        node.replace_input_with(position, weight)
