"""Layers that get the source's values, but in another order: a flatten, a split into heads, or a transposition."""

import itertools
import math
from collections.abc import Iterator

from convcheck.diagnose import operators
from convcheck.diagnose.differences import Difference
from convcheck.diagnose.region import Edit, Region
from convcheck.diagnose.walk import Walk
from convcheck.graph.model import Node, Value, reads, spec_of
from convcheck.graph.origin import origin_of
from convcheck.layouts import distance, distinct_layouts, sketch_of, squeezed
from convcheck.tensors import Array

_MAX_GUESSES = 200


def order_differences(walk: Walk, port: Region, source: Region) -> Iterator[Difference]:
    """Compare what the first node of each layer gets, if both are of one kind."""
    if len(port.taps) != 1 or len(source.taps) != 1 or port.family != source.family or port.taps[0] in port.roots:
        return
    tap = port.taps[0]
    got, wanted = port.at(tap), walk.source[source.taps[0]]
    if (
        got is not None
        and squeezed(got.shape) == squeezed(wanted.shape)
        and distance(got.ravel(), wanted.ravel()) > walk.tolerance
    ):
        yield _difference(port, source, {tap: wanted.reshape(got.shape)})


def order_guesses(walk: Walk, port: Region, source: Region) -> Iterator[Difference]:
    """List other arrangements of the operands, the fewest changes first."""
    taps = [tap for tap in port.taps if tap not in port.roots]
    if not 0 < len(taps) <= 2:
        return
    choices = [[None, *_arrangements(walk, port, tap)] for tap in taps]
    guesses = sorted(itertools.product(*choices), key=lambda arrays: sum(array is not None for array in arrays))
    for arrays in guesses[1:_MAX_GUESSES]:
        yield _difference(port, source, {tap: x for tap, x in zip(taps, arrays, strict=True) if x is not None})


def _arrangements(walk: Walk, port: Region, tap: Value) -> list[Array]:
    current, held = port.at(tap), walk.class_of(tap)
    if current is None or held is None:
        return []
    arrays = {view: walk.source[view] for view in walk.source.network.views_of(held)}
    now = sketch_of(current).tobytes()
    others = [(view, way) for view, way, sketch in distinct_layouts(arrays, current.shape) if sketch.tobytes() != now]
    return [layout(arrays[view]) for view, layout in others[: math.isqrt(_MAX_GUESSES)]]


def _difference(port: Region, source: Region, operands: dict[Value, Array]) -> Difference:
    producers = {tap.producer(): array for tap, array in operands.items()}
    edits = tuple(Edit(node, inputs={0: array}) for node, array in producers.items() if node is not None)
    tap = next(iter(operands))
    views = _views_before(port, tap)
    if port.family == "linear layer" and (flatten := _flatten_among(views)):
        place = origin_of(flatten).source
        hint = f"its weight is not permuted for the flatten order: the tensor that it gets{place and f' from {place}'}"
        hint += f" is flattened as {_flattened_shape(flatten)} here"
        if source.taps and (other := _flatten_among(_views_before(source, source.taps[0]))):
            hint += f", and as {_flattened_shape(other)} in the source"
        return Difference(hint, port.steps[0], "order", edits, is_evident=False)
    blamed = next((node for node in views if origin_of(node).place), port.steps[0] if port.steps else port.nodes[-1])
    reader = "output" if port.end in port.network.sinks else port.family
    hint = f"a reshape or a transposition puts the values in another order than the source's, before the {reader}"
    return Difference(hint, blamed, "order", edits, is_evident=False)


def _views_before(region: Region, value: Value) -> list[Node]:
    """List the nodes that rearrange an operand, in execution order."""
    views = []
    while value not in region.roots and (node := value.producer()) is not None and node.op_type in operators.VIEWS:
        if node.op_type in ("Reshape", "Flatten", "Transpose"):
            views.append(node)
        value = reads(node)[0]
    return views[::-1]


def _flatten_among(views: list[Node]) -> Node | None:
    for node in views:
        before, after = (spec_of(value).fixed_shape or () for value in (reads(node)[0], node.outputs[0]))
        if len(after) == 2 and len(squeezed(before[1:])) > 1 and before[0] == after[0]:
            return node
    return None


def _flattened_shape(node: Node) -> tuple[int, ...]:
    return (spec_of(reads(node)[0]).fixed_shape or ())[1:]
