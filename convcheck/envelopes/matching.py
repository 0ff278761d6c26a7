"""Row matching for outputs whose rows belong together and may come in any order, such as a detector's."""

import math
from collections.abc import Sequence

import numpy as np

from convcheck.errors import UsageError
from convcheck.graph import decisions
from convcheck.graph.model import Graph
from convcheck.tensors import Array, Tensors, show_shape

RowAxes = tuple[tuple[str, int], ...]
"""The outputs whose rows may come in any order, each with the axis along which its rows lie."""

_MAX_ROWS = 10_000
_LONGEST_BOX = 7
"""The most numbers in one detection: a batch index, four corners, a class and a score."""


def split_axis(entry: str, outputs: Sequence[str]) -> tuple[str, int | None]:
    """Split `OUTPUT@AXIS`. An entry with no axis gets None."""
    name, _, axis = entry.rpartition("@")
    return (name, int(axis)) if entry not in outputs and name and axis.isdecimal() else (entry, None)


def find_row_axes(entries: Sequence[str], graph: Graph | None, inputs: Tensors, reference: Tensors) -> RowAxes:
    """Find the axis of the rows for each of the user's entries: as given, else from the graph, else from the shapes."""
    axes = dict(split_axis(entry, list(reference)) for entry in entries)
    from_shapes = _axis_by_shapes([reference[name].shape for name in axes], inputs)
    found = []
    for name, axis in axes.items():
        shape = reference[name].shape
        if axis is None and graph is not None:
            axis = decisions.selection_axis(graph, name)
        if axis is None:
            axis = from_shapes
        elif axis >= len(shape):
            raise UsageError(f"the output '{name}' has shape {show_shape(shape)}, so it has no axis {axis}.")
        found.append((name, axis))
    return tuple(found)


def detection_axes(graph: Graph, inputs: Tensors, reference: Tensors) -> RowAxes:
    """Find the outputs that list detections, with their axes. A count of them, or one of a fixed size, has no rows."""
    names = [name for name in decisions.detection_outputs(graph) if name in reference and reference[name].ndim]
    shapes = [reference[name].shape for name in names]
    if all(shape[0] == 1 for shape in shapes) and any(len(shape) > 2 for shape in shapes):
        names = [name for name in names if reference[name].ndim > 1 or decisions.selection_axis(graph, name) == 0]
    if len(names) == 1 and decisions.selection_axis(graph, names[0]) is None and _ends_in_a_map(shapes[0]):
        return ()  # Its first axis may be the batch, or a single detection. Nobody has asked for a guess.
    return find_row_axes(names, graph, inputs, reference)


def _ends_in_a_map(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and (shape[-1] > _LONGEST_BOX or shape[-1] == shape[-2])


def _axis_by_shapes(shapes: list[tuple[int, ...]], inputs: Tensors) -> int:
    """Take the first axis that all the outputs share and that is not the batch.

    For boxes of shape (1, 100, 4) that is 1, with or without scores of shape (1, 100). For (100, 28, 28) it is 0.
    """
    if any(len(shape) < 2 for shape in shapes) or len({shape[:2] for shape in shapes}) != 1:
        return 0
    first = shapes[0][0]
    longest = max(shapes, key=len)
    if len(set(shapes)) == 1 and len(longest) > 2 and not _ends_in_a_map(longest):
        return len(longest) - 2
    is_batch_size = any(array.shape[:1] == (first,) for array in inputs.values())
    is_batch = first == 1 or (len(longest) > 2 and (is_batch_size or len(set(shapes)) > 1))
    return int(is_batch)


def in_order_of(reference: Tensors, outputs: Tensors, row_axes: RowAxes) -> Tensors:
    """Reorder the rows of the outputs in `row_axes`, all by one permutation, so that they best match the reference's.

    Return `outputs` as they are if the rows cannot be matched.
    """
    sizes = set()
    for name, axis in row_axes:
        if name not in outputs or name not in reference:
            return outputs
        shape = reference[name].shape
        if outputs[name].shape != shape or axis >= len(shape):
            return outputs
        sizes.add((math.prod(shape[:axis]), shape[axis]))
    if len(sizes) != 1:
        return outputs
    batch, rows = sizes.pop()
    if not batch or not 1 < rows <= _MAX_ROWS:
        return outputs

    def as_tables(array: Array) -> Array:
        """Reshape to (batch, rows, columns)."""
        return array.reshape(batch, rows, array.size // (batch * rows))

    def joined_tables(tensors: Tensors) -> Array:
        return np.concatenate([as_tables(tensors[name]).astype(np.float64) for name, _ in row_axes], -1)

    table_pairs = zip(joined_tables(reference), joined_tables(outputs), strict=True)
    order = np.stack([_best_order(expected, got) for expected, got in table_pairs])[..., None]
    reordered = dict(outputs)
    for name, _ in row_axes:
        reordered[name] = np.take_along_axis(as_tables(outputs[name]), order, 1).reshape(outputs[name].shape)
    return reordered


def _best_order(expected: Array, got: Array) -> Array:
    """Find the permutation of the rows of `got` with the least total distance from the rows of `expected`."""
    from scipy.optimize import linear_sum_assignment  # SciPy takes half a second to import.
    from scipy.spatial.distance import cdist

    expected = np.nan_to_num(expected, nan=0, posinf=0, neginf=0)
    got = np.nan_to_num(got, nan=0, posinf=0, neginf=0)
    scale = np.abs(expected).mean(0) + np.finfo(np.float32).tiny
    # Distances are squared. With plain ones, a chain of swaps along one column costs no more than the right order.
    _, order = linear_sum_assignment(cdist(expected / scale, got / scale, "sqeuclidean"))
    return np.asarray(order)
