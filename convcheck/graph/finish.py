"""The last step of every translation: ids, names and one plain form, with nothing optimized."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from convcheck.graph.model import Graph, Node, Value, all_nodes, detach, fresh_name, is_used, name_of
from convcheck.graph.origin import Origin, keep_source_name, origin_of, set_origin
from convcheck.graph.types import infer_types

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4


def finish(
    graph: Graph,
    origin: Callable[[Node], Origin],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    """Give each node an id and an origin, inline functions, and make every constant an initializer.

    `inputs` and `outputs` rename the graph's, by position.
    """
    graph = graph.clone()
    top = graph.graph
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    graph.ir_version = max(graph.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    top.sort()
    for node in all_nodes(graph):
        if origin_of(node) == Origin():
            set_origin(node, origin(node))
    _give_ids(graph)
    passes.RemoveInitializersFromInputsPass()(graph)
    passes.InlinePass()(graph)
    _give_outputs_nodes(top)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph)
    remove_dead_nodes(graph)
    interface = [*top.inputs, *top.outputs]
    names = [*(inputs or map(name_of, top.inputs)), *(outputs or map(name_of, top.outputs))]
    _name_values(graph, dict(zip(interface, names, strict=True)))
    _give_ids(graph)
    infer_types(graph)
    return graph


def remove_dead_nodes(graph: Graph) -> None:
    """In place. Unlike onnx-ir's pass, this leaves the outputs and attributes of live nodes alone."""
    for scope in reversed(list(graph.graphs())):
        for node in reversed(scope):
            if not any(map(is_used, node.outputs)):
                detach(node)
                scope.remove(node, safe=True)
        for name, value in list(scope.initializers.items()):
            if not is_used(value):
                del scope.initializers[name]


def _give_ids(graph: Graph) -> None:
    nodes = list(all_nodes(graph))
    taken = {node.name for node in nodes if node.name}
    seen: set[str] = set()
    for position, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = fresh_name(node.name or f"n{position}", taken)
            taken.add(node.name)
        seen.add(node.name)


def _give_outputs_nodes(top: ir.Graph) -> None:
    """Make each output the result of a node of its own, so that it can have a name of its own."""
    seen: set[Value] = set()
    for position, value in enumerate(top.outputs):
        producer = value.producer()
        if producer is None or producer.op_type == "Constant" or value in seen:
            copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
            top.append(ir.node("Identity", [value], outputs=[copy], name=f"output_{position}"))
            top.outputs[position] = copy
        seen.add(value)


def _name_values(graph: Graph, interface: dict[Value, str]) -> None:
    """Give the interface its names, and every other value one that is unique in all scopes."""
    taken: set[str] = set()
    for value, name in interface.items():
        interface[value] = fresh_name(name, taken)
        taken.add(interface[value])
    for scope in graph.graphs():
        weights = list(scope.initializers.values())
        scope.initializers.clear()
        for value in [*scope.inputs, *weights, *(value for node in scope for value in node.outputs)]:
            if value not in interface and value.name != "":  # "" is an optional output that is left out
                value.name = fresh_name(value.name or "value", taken)
                taken.add(value.name)
        for value in weights:
            scope.initializers.add(value)
    for value, name in interface.items():
        keep_source_name(value)
        value.name = name
