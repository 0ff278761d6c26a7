"""Unrolling Loop and Scan, where the trip count does not depend on the inputs' values."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from convcheck.errors import Unsupported
from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_shape, static_value
from convcheck.graph.model import Node, Value, bodies, constant, detach, reads
from convcheck.graph.origin import describe

MAX_UNROLLED_NODES = 50_000
"""The most nodes that one loop may be unrolled into."""


def check_unrolled_size(write: Rewriter, node_count: int) -> None:
    """Raise `Unsupported` if `node_count` is over the limit for one loop."""
    if node_count > MAX_UNROLLED_NODES:
        raise Unsupported(
            f"{describe(write.node)}: unrolling it would take over {MAX_UNROLLED_NODES:,} nodes, which is the limit"
        )


def loop(
    write: Rewriter, trip_count: Value | None, condition: Value | None, *carried: Value, body: ir.Graph
) -> list[Value]:
    """Unroll a Loop. Return the final carried values, followed by the stacked scan outputs."""
    has_condition = condition is not None
    if trip_count is None and not has_condition:
        raise Declined
    if trip_count is not None and (not has_condition or _keeps_condition(body)):
        # The loop cannot end early, so its size is known before any of it is unrolled.
        trips = static_value(trip_count).item()
        if not has_condition or static_value(condition).item():
            check_unrolled_size(write, trips * len(body))

    if condition is None:
        condition = write.constant(True)
    iterations = itertools.count() if trip_count is None else range(static_value(trip_count).item())
    state = list(carried)
    scan_outputs = []
    for iteration in iterations:
        if has_condition and not static_value(condition).item():
            break
        counter = write.constant(iteration, ir.DataType.INT64)
        condition, *results = _inline_body(write, body, [counter, condition, *state])
        state = results[: len(carried)]
        scan_outputs.append(results[len(carried) :])
    stacked = [write.stack(values, 0) for values in zip(*scan_outputs, strict=True)]
    return state + stacked


def _keeps_condition(body: ir.Graph) -> bool:
    """Check whether a Loop's body returns its condition unchanged."""
    condition_in = body.inputs[1]
    condition_out = body.outputs[0]
    producer = condition_out.producer()
    if producer is not None and producer.op_type == "Identity":
        return producer.inputs[0] is condition_in
    return condition_out is condition_in


def scan(
    write: Rewriter,
    *xs: Value | None,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    """Unroll a Scan. Return the final state, followed by the stacked scan outputs."""
    if len(xs) != len(body.inputs):  # The Scan of opset 8 also has sequence lengths and a batch axis.
        raise Declined
    inputs = [x for x in xs if x is not None]
    state = inputs[:-num_scan_inputs]
    scan_inputs = inputs[-num_scan_inputs:]
    length = static_shape(scan_inputs[0])[_item_or_zero(scan_input_axes, 0)]
    check_unrolled_size(write, length * len(body))

    scan_outputs = []
    for step in range(length):
        slices = []
        for position, x in enumerate(scan_inputs):
            is_reversed = _item_or_zero(scan_input_directions, position)
            index = length - 1 - step if is_reversed else step
            slices.append(write.take(x, index, _item_or_zero(scan_input_axes, position)))
        results = _inline_body(write, body, [*state, *slices])
        state = results[: len(state)]
        scan_outputs.append(results[len(state) :])

    stacked = []
    for position, values in enumerate(zip(*scan_outputs, strict=True)):
        if _item_or_zero(scan_output_directions, position):
            values = values[::-1]
        stacked.append(write.stack(values, _item_or_zero(scan_output_axes, position)))
    return state + stacked


def _item_or_zero(values: Sequence[int], position: int) -> int:
    """Read one item of a list attribute that defaults to all zeros."""
    return values[position] if values else 0


def _inline_body(write: Rewriter, body: ir.Graph, arguments: Sequence[Value]) -> list[Value]:
    """Add a copy of the body for one iteration, and return its results. The nodes keep their own origins."""
    check_unrolled_size(write, write.count)
    copy = body.clone(allow_outer_scope_values=True)
    nodes = list(copy)
    results = list(copy.outputs)
    replacements = dict(zip(copy.inputs, arguments, strict=True))
    for weight in copy.initializers.values():
        replacements[weight] = write.constant(constant(weight))
    copy.outputs.clear()
    copy.remove(nodes)
    for node in nodes:
        _replace_inputs(node, replacements)
        if node.op_type == "Identity":
            replacements[node.outputs[0]] = reads(node)[0]
            detach(node)
        else:
            replacements.update(zip(node.outputs, write.add_node(node), strict=True))
    return [replacements.get(value, value) for value in results]


def _replace_inputs(node: Node, replacements: dict[Value, Value]) -> None:
    """Apply `replacements` to the inputs of the node, and of the nodes in its bodies."""
    nested = [inner for body in bodies(node) for inner in body.all_nodes()]
    for reader in [node, *nested]:
        for position, value in enumerate(reader.inputs):
            if value is not None:
                reader.replace_input_with(position, replacements.get(value, value))


REWRITES: dict[str, Rewrite] = {"Loop": loop, "Scan": scan}
