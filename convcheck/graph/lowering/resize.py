"""Resize as weighted sums of gathered rows, an axis at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, known, shape
from convcheck.graph.model import Value
from convcheck.tensors import Array, is_float

_LONGEST_AXIS = 1024


def resize(
    write: Rewriter,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **how: Any,
) -> Value:
    """The plain evaluator gives the weights, by resizing an identity matrix in the same way."""
    is_linear = how.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    by_sizes = sizes is not None and known(sizes).size > 0
    if not is_linear or keep_aspect_ratio_policy != "stretch":
        raise Declined
    for axis, target in zip(axes or range(len(shape(x))), known(sizes if by_sizes else scales), strict=True):
        length = shape(x)[axis]
        if target == (length if by_sizes else 1):
            continue
        if length > _LONGEST_AXIS:
            raise Declined
        nothing = np.zeros(0, np.float32)
        wanted = (nothing, np.array([length, target], np.int64)) if by_sizes else (np.array([1, target], np.float32),)
        weights = known(write("Resize", np.eye(length, dtype=np.float32), nothing, *wanted, **how))
        x = _mix(write, x, weights, axis % len(shape(x)))
    return x


def _mix(write: Rewriter, x: Value, weights: Array, axis: int) -> Value:
    """`weights` has a column for each new row. A matrix product would spread one infinity over all of them."""
    taps = np.argsort(-np.abs(weights), 0, kind="stable")[: np.count_nonzero(weights, 0).max()]
    if len(taps) == 1 and (weights.sum(0) == 1).all():
        return write.take(x, taps[0], axis)
    if x.dtype is None or not is_float(x.dtype.numpy()):
        raise Declined
    total = None
    for rows in taps:
        factors = weights[rows, np.arange(len(rows))].reshape(-1, *[1] * (len(shape(x)) - 1 - axis))
        term = write(
            "Mul", write.take(x, np.where(factors.ravel(), rows, taps[0]), axis), write.constant(factors, x.dtype)
        )
        total = term if total is None else write("Add", total, term)
    assert total is not None
    return total


REWRITES: dict[str, Rewrite] = {"Resize": resize}
