"""The last step of every translation: it assigns ids and names, and normalizes the graph without optimizing it."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from convcheck.graph.model import Graph, Node, Value, all_nodes, detach, fresh_name, is_used, name_of
from convcheck.graph.origin import Origin, inherit_parent, keep_source_name, origin_of, set_origin
from convcheck.graph.types import infer_types

# Before this IR version, every initializer also had to be a graph input.
_OLDEST_IR_VERSION = 4


def finish(
    graph: Graph,
    origin: Callable[[Node], Origin],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    """Give each node an id and an origin, inline functions, and make every constant an initializer.

    `origin` is called for each node that has no origin yet. `inputs` and `outputs` are new names for the graph's
    inputs and outputs, by position.
    """
    graph = graph.clone()
    top = graph.graph
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    graph.ir_version = max(graph.ir_version, _OLDEST_IR_VERSION)
    top.sort()
    for node in all_nodes(graph):
        if origin_of(node) == Origin():
            set_origin(node, origin(node))
    _assign_ids(graph)
    passes.RemoveInitializersFromInputsPass()(graph)
    passes.InlinePass()(graph)
    _separate_outputs(top)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph)
    remove_dead_nodes(graph)
    interface = [*top.inputs, *top.outputs]
    input_names = inputs or [name_of(value) for value in top.inputs]
    output_names = outputs or [name_of(value) for value in top.outputs]
    _name_values(graph, dict(zip(interface, [*input_names, *output_names], strict=True)))
    _assign_ids(graph)
    infer_types(graph)
    return graph


def remove_dead_nodes(graph: Graph) -> None:
    """Remove unused nodes and initializers, in place.

    Unlike onnx-ir's pass, this leaves the outputs and attributes of live nodes alone.
    """
    for scope in reversed(list(graph.graphs())):
        for node in reversed(scope):
            if not any(map(is_used, node.outputs)):
                detach(node)
                scope.remove(node, safe=True)
        for name, value in list(scope.initializers.items()):
            if not is_used(value):
                del scope.initializers[name]


def _assign_ids(graph: Graph) -> None:
    """Give a new name to each node that has none, or that repeats the name of an earlier node."""
    nodes = list(all_nodes(graph))
    taken = {node.name for node in nodes if node.name}
    seen: set[str] = set()
    for position, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = fresh_name(node.name or f"n{position}", taken)
            taken.add(node.name)
        seen.add(node.name)


def _separate_outputs(top: ir.Graph) -> None:
    """Add an Identity for each output that is an input, a constant or a repeat, so that it can have its own name."""
    seen: set[Value] = set()
    for position, value in enumerate(top.outputs):
        producer = value.producer()
        if producer is None or producer.op_type == "Constant" or value in seen:
            copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
            identity = ir.node("Identity", [value], outputs=[copy], name=f"output_{position}")
            if producer is not None:
                inherit_parent(identity, producer)
            top.append(identity)
            top.outputs[position] = copy
        seen.add(value)


def _name_values(graph: Graph, interface: dict[Value, str]) -> None:
    """Rename the inputs and outputs as `interface` says, and make all other value names unique across scopes."""
    taken: set[str] = set()
    for value, name in interface.items():
        interface[value] = fresh_name(name, taken)
        taken.add(interface[value])
    for scope in graph.graphs():
        weights = list(scope.initializers.values())
        scope.initializers.clear()
        results = [value for node in scope for value in node.outputs]
        for value in [*scope.inputs, *weights, *results]:
            if value not in interface and value.name != "":  # "" is an optional output that is left out
                value.name = fresh_name(value.name or "value", taken)
                taken.add(value.name)
        for value in weights:
            scope.initializers.add(value)
    for value, name in interface.items():
        keep_source_name(value)
        value.name = name
