"""Extracting a subgraph."""

from collections.abc import Sequence

import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, reads
from convcheck.graph.symbolic.limits import limits_of, set_limits


def is_tensor(value: Value) -> bool:
    """Tell whether a value is a tensor, rather than a sequence or an omitted optional."""
    return bool(value.name) and (value.type is None or isinstance(value.type, ir.TensorType))


def with_sequence_producers(nodes: Sequence[Node]) -> set[Node]:
    """Add the nodes that make each sequence which these read, since a sequence cannot be fed as an input."""
    found = set(nodes)
    pending = list(nodes)
    while pending:
        for value in reads(pending.pop()):
            producer = value.producer()
            if not is_tensor(value) and producer is not None and producer not in found:
                found.add(producer)
                pending.append(producer)
    return found


def cut(graph: Graph, nodes: Sequence[Node], outputs: Sequence[Value]) -> Graph:
    """Copy `nodes`, which are in topological order, into a new graph. Values from other nodes become its inputs."""
    inside = set(nodes)
    needed = dict.fromkeys(value for node in nodes for value in reads(node) if value.producer() not in inside)
    view = ir.GraphView(
        [value for value in needed if value.const_value is None],
        outputs,
        nodes=nodes,
        initializers=[value for value in needed if value.const_value is not None],
        opset_imports=dict(graph.opset_imports),
        name="part",
    )
    part = Graph(view.clone(), ir_version=graph.ir_version)
    if (limits := limits_of(graph)) is not None:
        set_limits(part, limits)
    return part
