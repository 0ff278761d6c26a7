"""Row matching for outputs whose rows belong together and may come in any order, such as a detector's."""

import math
from collections.abc import Sequence

import numpy as np

from convcheck.tensors import Array, Tensors

_MAX_ROWS = 10_000


def in_order_of(reference: Tensors, outputs: Tensors, names: Sequence[str]) -> Tensors:
    """Reorder the rows of the outputs in `names`, all by one permutation, so that they best match the reference's.

    Return `outputs` as they are if the rows cannot be matched.
    """
    if not names:
        return outputs
    for name in names:
        if name not in outputs or name not in reference or outputs[name].shape != reference[name].shape:
            return outputs
    leading = _leading_shape([reference[name].shape for name in names])
    if not leading or not math.prod(leading) or leading[-1] > _MAX_ROWS:
        return outputs

    def as_tables(array: Array) -> Array:
        """Reshape to (batch, rows, columns)."""
        return array.reshape(math.prod(leading[:-1]), leading[-1], math.prod(array.shape[len(leading) :]))

    def joined_tables(tensors: Tensors) -> Array:
        return np.concatenate([as_tables(tensors[name]).astype(np.float64) for name in names], -1)

    table_pairs = zip(joined_tables(reference), joined_tables(outputs), strict=True)
    order = np.stack([_best_order(expected, got) for expected, got in table_pairs])[..., None]
    reordered = dict(outputs)
    for name in names:
        reordered[name] = np.take_along_axis(as_tables(outputs[name]), order, 1).reshape(outputs[name].shape)
    return reordered


def _leading_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the sizes of the axes up to and including the axis of the rows.

    For boxes of shape (1, 100, 4) that is (1, 100), with or without scores of shape (1, 100).
    """
    if len(set(shapes)) == 1:
        shape = shapes[0]
        return shape[:-1] if len(shape) > 1 else shape
    shared = []
    for sizes in zip(*shapes, strict=False):
        if len(set(sizes)) > 1:
            break
        shared.append(sizes[0])
    return tuple(shared)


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
