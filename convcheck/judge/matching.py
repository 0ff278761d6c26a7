"""Detections in any order: several outputs whose rows belong together, and whose order means nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convcheck.tensors import Array, Tensors

_MOST_ROWS = 10_000


def in_order_of(reference: Tensors, outputs: Tensors, names: Sequence[str]) -> Tensors:
    """`outputs`, with the rows of those in `names` moved together to where they best match the reference's."""
    if not names or any(
        name not in outputs or name not in reference or outputs[name].shape != reference[name].shape for name in names
    ):
        return outputs
    leading = _leading_shape([reference[name].shape for name in names])
    if not leading or not math.prod(leading) or leading[-1] > _MOST_ROWS:
        return outputs

    def lists(array: Array) -> Array:
        return array.reshape(math.prod(leading[:-1]), leading[-1], math.prod(array.shape[len(leading) :]))

    wanted, got = (
        np.concatenate([lists(side[name]).astype(np.float64) for name in names], -1) for side in (reference, outputs)
    )
    order = np.stack([_best_order(*pair) for pair in zip(wanted, got, strict=True)])[..., None]
    return outputs | {
        name: np.take_along_axis(lists(outputs[name]), order, 1).reshape(outputs[name].shape) for name in names
    }


def _leading_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The axes up to that of the rows: (1, 100) for boxes of (1, 100, 4) with scores of (1, 100), or alone."""
    if len(set(shapes)) == 1:
        return shapes[0][:-1] if len(shapes[0]) > 1 else shapes[0]
    shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in shared)


def _best_order(wanted: Array, got: Array) -> Array:
    from scipy.optimize import linear_sum_assignment  # It takes half a second to import.
    from scipy.spatial.distance import cdist

    wanted, got = (np.nan_to_num(rows, nan=0, posinf=0, neginf=0) for rows in (wanted, got))
    scale = np.abs(wanted).mean(0) + np.finfo(np.float32).tiny
    # Squared distances, because with plain ones a chain of swaps along one column costs no more than the right order.
    return np.asarray(linear_sum_assignment(cdist(wanted / scale, got / scale, "sqeuclidean"))[1])
