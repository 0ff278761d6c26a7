"""Unrolling Loop and Scan, where the number of trips does not depend on the inputs' values."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from convcheck.errors import Unsupported
from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, known, shape
from convcheck.graph.model import Value, bodies, constant, detach, reads
from convcheck.graph.origin import describe

MOST_NODES = 50_000
"""That one loop may be unrolled into."""


def require_few(write: Rewriter, nodes: int) -> None:
    if nodes > MOST_NODES:
        raise Unsupported(
            f"{describe(write.node)}: unrolled, it would have over {MOST_NODES:,} nodes, which is the limit"
        )


def loop(write: Rewriter, trips: Value | None, going: Value | None, *carried: Value, body: ir.Graph) -> list[Value]:
    if trips is None and going is None:
        raise Declined
    passes_on = [node.inputs[0] for node in [body.outputs[0].producer()] if node and node.op_type == "Identity"]
    if trips is not None and (going is None or body.inputs[1] in (body.outputs[0], *passes_on)):
        require_few(write, known(trips).item() * len(body) * (going is None or bool(known(going).item())))
    state, condition, rows = list(carried), going or write.constant(True), []
    for trip in itertools.count() if trips is None else range(known(trips).item()):
        if going is not None and not known(condition).item():
            break
        condition, *results = _inline(write, body, [write.constant(trip, ir.DataType.INT64), condition, *state])
        state = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*state, *(write.stack(column, 0) for column in zip(*rows, strict=True))]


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
    inputs = [x for x in xs if x is not None]
    if len(xs) != len(body.inputs):  # The Scan of opset 8 has lengths, and a batch.
        raise Declined
    state, scanned, rows = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], []
    length = shape(scanned[0])[_item(scan_input_axes, 0)]
    require_few(write, length * len(body))
    for step in range(length):
        items = [
            write.take(x, length - 1 - step if _item(scan_input_directions, n) else step, _item(scan_input_axes, n))
            for n, x in enumerate(scanned)
        ]
        results = _inline(write, body, [*state, *items])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state + [
        write.stack(column[:: -1 if _item(scan_output_directions, n) else 1], _item(scan_output_axes, n))
        for n, column in enumerate(zip(*rows, strict=True))
    ]


def _item(values: Sequence[int], position: int) -> int:
    return values[position] if values else 0


def _inline(write: Rewriter, body: ir.Graph, arguments: Sequence[Value]) -> list[Value]:
    """One trip. Its nodes keep their own origins."""
    require_few(write, write.count)
    copy = body.clone(allow_outer_scope_values=True)
    nodes, results = list(copy), list(copy.outputs)
    given = dict(zip(copy.inputs, arguments, strict=True))
    given |= {weight: write.constant(constant(weight)) for weight in copy.initializers.values()}
    copy.outputs.clear()
    copy.remove(nodes)
    for node in nodes:
        for reader in [node, *(inner for scope in bodies(node) for inner in scope.all_nodes())]:
            for position, value in enumerate(reader.inputs):
                reader.replace_input_with(position, given.get(value, value) if value is not None else None)
        if node.op_type == "Identity":
            given[node.outputs[0]] = reads(node)[0]
            detach(node)
        else:
            given |= zip(node.outputs, write.adopt(node), strict=True)
    return [given.get(value, value) for value in results]


REWRITES: dict[str, Rewrite] = {"Loop": loop, "Scan": scan}
