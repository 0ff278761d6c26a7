"""One model's graph, prepared so that it can be held against another, layer by layer.

A *stop* is the result of a whole layer: a convolution with its padding and its bias, or all the steps of one GELU.
Only stops are compared, so a tensor before a bias or an activation is never held against one after it.
A *tap* is an Identity in front of each operand of a layer, where other values can be fed to that layer alone.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convcheck import registry
from convcheck.diagnose import operators
from convcheck.diagnose.formulas import inside_formulas
from convcheck.diagnose.operators import VIEWS
from convcheck.evaluators import evaluate_constants
from convcheck.graph.cut import cut, is_tensor, with_sequence_producers
from convcheck.graph.model import Graph, Node, Value, bodies, is_used, name_of, reads, varying_nodes
from convcheck.graph.origin import origin_of
from convcheck.graph.pin import pin
from convcheck.plugins import NoisyEvaluator
from convcheck.tensors import Array, Tensors, shapes_of

_EVALUATORS_KEPT = 128


@dataclass(frozen=True)
class Outlet:
    """Which of a graph's outputs stands for one of the source's."""

    output: str
    channel_move: tuple[int, int] | None = None
    """Its channel axis and the source's, if they differ."""


class Network:
    """`outlets` has the outputs that are judged, under the source's names."""

    def __init__(self, graph: Graph, inputs: Tensors, outlets: Mapping[str, Outlet]) -> None:
        self.graph = pin(graph, shapes_of(inputs), evaluate_constants)
        top = self.graph.graph
        self.inputs = {value: operators.in_float64(inputs[name_of(value)]) for value in top.inputs}
        self.sinks = {self._add_sink(name, outlet): name for name, outlet in outlets.items()}
        """A last node's result for each output, in the source's layout."""
        self.signals = self._find_signals()
        """The values that the data flows through. Masks, indices and weights are not among them."""
        self._biased = {node for node in top if self._adds_bias(node)}
        self._inside_formulas = inside_formulas(list(top), self.signals)
        self.stops = {value: None for node in top for value in node.outputs if self._is_stop(value)}
        self.taps = self._add_taps()
        """Each tap, with the stop of the layer that reads it."""
        needed = self.ancestors(list(self.sinks))
        self.nodes = [node for node in top if node in needed]
        self.stops = {value: None for value in self.stops if value.producer() in needed}
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self._evaluator = functools.lru_cache(_EVALUATORS_KEPT)(self._make_evaluator)

    def operands(self, node: Node) -> list[Value]:
        """List the tensors that `evaluate` needs for a node."""
        found = (value for member in with_sequence_producers([node]) for value in reads(member))
        return [value for value in found if value.const_value is None and is_tensor(value)]

    def evaluate(self, node: Node, values: Mapping[Value, Array]) -> dict[Value, Array]:
        """Compute a node's results in float64. Raise `Unsupported` if it cannot run on these values."""
        results = [value for value in node.outputs if is_tensor(value) and (is_used(value) or value in self.sinks)]
        if not results:
            return {}
        if node.op_type == "Identity" and node.inputs[0] in values:
            return {results[0]: values[reads(node)[0]]}
        inputs = {name_of(value): values[value] for value in self.operands(node)}
        outputs = self._evaluator(node, tuple(results)).run(inputs, None).outputs
        return {value: outputs[name_of(value)] for value in results}

    def ancestors(self, values: Sequence[Value], known: Mapping[Value, object] | None = None) -> set[Node]:
        """Collect the nodes that compute `values` from those that are `known`."""
        found: set[Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found:
                found.add(node)
                pending += [value for value in reads(node) if value not in (known or ())]
        return found

    def views_of(self, value: Value) -> Iterator[Value]:
        """Yield the value, and each that only rearranges it."""
        yield value
        for node in value.consumers():
            if self._is_view(node) and node in self.positions and node.inputs[0] is value:
                yield from self.views_of(node.outputs[0])

    def behind_views(self, value: Value) -> Value:
        while (node := value.producer()) is not None and self._is_view(node):
            value = reads(node)[0]
        return value

    def _is_view(self, node: Node) -> bool:
        return node.op_type in VIEWS and node.outputs[0] not in self.sinks

    def _make_evaluator(self, node: Node, results: tuple[Value, ...]) -> NoisyEvaluator:
        nodes = sorted(with_sequence_producers([node]), key=self.positions.__getitem__)
        evaluator: NoisyEvaluator = registry.role("envelope")(cut(self.graph, nodes, results))
        return evaluator

    def _add_sink(self, name: str, outlet: Outlet) -> Value:
        top = self.graph.graph
        value = next(output for output in top.outputs if output.name == outlet.output)
        if outlet.channel_move is not None and value.shape is not None:
            order = list(range(len(value.shape)))
            axis, source_axis = (axis % len(order) for axis in outlet.channel_move)
            order.insert(source_axis, order.pop(axis))
            value = _copy_of(value, f"{name}/layout", "Transpose", perm=order)
            top.append(producer_of(value))
        sink = _copy_of(value, f"{name}/sink")
        top.append(producer_of(sink))
        return sink

    def _find_signals(self) -> set[Value]:
        signals = {value for value in self.graph.graph.inputs if _is_float(value)} | set(self.sinks)
        for node in varying_nodes(self.graph):
            looks_up = node.op_type in ("Gather", "GatherND") and operators.weights_of(node)
            if looks_up or not signals.isdisjoint(reads(node)):
                signals.update(node.outputs)
        return signals

    def _adds_bias(self, node: Node) -> bool:
        operands = reads(node)
        constants = [value for value in operands if value.const_value is not None]
        if node.op_type != "Add" or len(constants) != 1 or len(operands) != 2:
            return False
        product = self.behind_views(next(value for value in operands if value not in constants)).producer()
        if product is None or product.op_type not in operators.PRODUCTS | operators.CONVOLUTIONS:
            return False
        if len(reads(product)) > 2 or not operators.weights_of(product):
            return False
        return operators.is_vector(constants[0]) or _is_same_call(product, node)

    def _is_stop(self, value: Value) -> bool:
        node = producer_of(value)
        if value in self.sinks:
            return True
        if value not in self.signals or not _is_float(value) or node.op_type in VIEWS or not is_used(value):
            return False
        if value in self._inside_formulas:
            return False
        readers = list(self._readers(value))
        return not (self._is_split(node, readers) or all(self._continues(node, reader) for reader in readers))

    def _is_split(self, node: Node, readers: Sequence[Node]) -> bool:
        """Tell whether a node is several linear layers in one, as for queries, keys and values."""
        is_linear = node in self._biased or (node.op_type in operators.PRODUCTS and bool(operators.weights_of(node)))
        has_parts = len(readers) > 1 or any(reader.op_type.startswith("Split") for reader in readers)
        return is_linear and has_parts and all(reader.op_type in operators.SELECTIONS for reader in readers)

    def _readers(self, value: Value) -> Iterator[Node]:
        for node in value.consumers():
            if self._is_view(node):
                yield from self._readers(node.outputs[0])
            else:
                yield node

    def _continues(self, node: Node, reader: Node) -> bool:
        """Tell whether `reader` is a further step of the layer that `node` belongs to."""
        if reader in self._biased:
            return True
        # Attention may scale its scores, or its queries and keys.
        if any(operators.is_scaling(one) and _is_bilinear(other) for one, other in ((node, reader), (reader, node))):
            return True
        if node.op_type == "Pad":
            return reader.op_type in operators.CONVOLUTIONS | operators.POOLS
        if node in self._biased or not operators.WHOLE_LAYERS.isdisjoint((node.op_type, reader.op_type)):
            return False
        return _is_same_call(node, reader)

    def _add_taps(self) -> dict[Value, Value]:
        top = self.graph.graph
        layer_of: dict[Node, Value] = {}
        for node in reversed(top):
            own = (value for value in node.outputs if value in self.stops)
            later = (layer_of[user] for value in node.outputs for user in value.consumers() if user in layer_of)
            if (stop := next(own, None) or next(later, None)) is not None:
                layer_of[node] = stop
        taps: dict[tuple[Value, Value], Value] = {}
        for node in [node for node in top if node in layer_of and not self._is_view(node)]:
            for value in reads(node):
                start = self.behind_views(value)
                if start in self.stops or (start in self.inputs and start in self.signals):
                    key = (value, layer_of[node])
                    if key not in taps:
                        taps[key] = _copy_of(value, f"{node.name}/tap{len(taps)}")
                        node.prepend(producer_of(taps[key]))
                        self.signals.add(taps[key])
                    _redirect(node, value, taps[key])
        return {tap: stop for (_, stop), tap in taps.items()}


def _is_bilinear(node: Node) -> bool:
    return node.op_type in operators.PRODUCTS and not operators.weights_of(node)


def _is_same_call(first: Node, second: Node) -> bool:
    return bool(origin_of(first).place) and origin_of(first) == origin_of(second)


def _is_float(value: Value) -> bool:
    return is_tensor(value) and (value.dtype is None or value.dtype.is_floating_point())


def producer_of(value: Value) -> Node:
    node = value.producer()
    assert node is not None
    return node


def _copy_of(value: Value, name: str, operator: str = "Identity", **attributes: list[int]) -> Value:
    copy = ir.Value(name=name, type=value.type, shape=None if attributes else value.shape)
    ir.node(operator, [value], attributes, outputs=[copy], name=name)
    return copy


def _redirect(node: Node, old: Value, new: Value) -> None:
    for reader in (node, *(inner for body in bodies(node) for inner in body.all_nodes())):
        for position, value in enumerate(reader.inputs):
            if value is old:
                reader.replace_input_with(position, new)
