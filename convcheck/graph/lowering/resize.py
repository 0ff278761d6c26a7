"""A rewrite of Resize into weighted sums of gathered rows, one axis at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, along_axis, static_shape, static_value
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
    **attributes: Any,
) -> Value:
    """Resize one axis at a time. The weights come from folding the same Resize of an identity matrix."""
    by_sizes = sizes is not None and static_value(sizes).size > 0
    is_crop = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_crop or keep_aspect_ratio_policy != "stretch":
        raise Declined
    axes = axes or range(len(static_shape(x)))
    targets = static_value(sizes if by_sizes else scales)
    for axis, target in zip(axes, targets, strict=True):
        shape = static_shape(x)
        length = shape[axis]
        is_unchanged = target == length if by_sizes else target == 1
        if is_unchanged:
            continue
        if length > _LONGEST_AXIS:
            raise Declined
        identity = np.eye(length, dtype=np.float32)
        empty = np.zeros(0, np.float32)
        if by_sizes:
            weights = write("Resize", identity, empty, empty, np.array([length, target], np.int64), **attributes)
        else:
            weights = write("Resize", identity, empty, np.array([1, target], np.float32), **attributes)
        x = _interpolate(write, x, static_value(weights), axis % len(shape))
    return x


def _interpolate(write: Rewriter, x: Value, weights: Array, axis: int) -> Value:
    """Compute each new row along `axis` as a weighted sum of old rows. `weights` has a column for each new row.

    This gathers only the rows with a weight. A matrix product would spread one infinity over all the new rows.
    """
    tap_count = np.count_nonzero(weights, 0).max()
    # taps[k] holds, for each new row, the old row with the k-th largest weight.
    taps = np.argsort(-np.abs(weights), 0, kind="stable")[:tap_count]
    if len(taps) == 1 and (weights.sum(0) == 1).all():
        return write.take(x, taps[0], axis)
    if x.dtype is None or not is_float(x.dtype.numpy()):
        raise Declined
    rank = len(static_shape(x))
    total = None
    for rows in taps:
        factors = weights[rows, np.arange(len(rows))]
        gathered = write.take(x, np.where(factors, rows, taps[0]), axis)
        term = write("Mul", gathered, write.constant(factors.reshape(along_axis(axis, rank)), x.dtype))
        total = term if total is None else write("Add", total, term)
    assert total is not None
    return total


REWRITES: dict[str, Rewrite] = {"Resize": resize}
