"""Reductions, and cumulative sums and products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .normalization import at_least_float32
from .table import operator


def reduce_with(
    reduce_rows: Callable[[Tensor], Tensor],
    x: Tensor,
    axes: list[int] | None,
    keepdims: bool,
    noop_with_empty_axes: bool,
) -> Tensor:
    """Merge the reduced axes into one last axis, and remove that with `reduce_rows`."""
    if not axes:
        axes = [] if noop_with_empty_axes else list(range(x.dim()))
    reduced = sorted({axis % x.dim() for axis in axes})
    kept = [axis for axis in range(x.dim()) if axis not in reduced]
    row_length = math.prod(x.shape[axis] for axis in reduced)
    rows = x.permute(kept + reduced).reshape([x.shape[axis] for axis in kept] + [row_length])
    if x.is_floating_point():
        rows = at_least_float32(rows)
    y = reduce_rows(rows).to(x.dtype)
    if keepdims:
        y = y.reshape([1 if axis in reduced else size for axis, size in enumerate(x.shape)])
    return y


def row_extremum(rows: Tensor, largest: bool) -> Tensor:
    """Return each row's maximum or minimum. Empty rows give the identity of that reduction."""
    if rows.shape[-1]:
        return rows.amax(-1) if largest else rows.amin(-1)
    if rows.is_floating_point():
        return rows.new_full(rows.shape[:-1], -math.inf if largest else math.inf)
    if rows.dtype == torch.bool:
        return rows.new_full(rows.shape[:-1], not largest)
    limits = torch.iinfo(rows.dtype)
    return rows.new_full(rows.shape[:-1], limits.min if largest else limits.max)


def row_mean(rows: Tensor) -> Tensor:
    if rows.is_floating_point():
        return rows.mean(-1)
    return rows.sum(-1).div(rows.shape[-1], rounding_mode="trunc")


def row_norm(rows: Tensor) -> Tensor:
    if not rows.is_floating_point():
        rows = rows.double()
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


@operator("ReduceSum")
def reduce_sum(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.sum(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMean")
def reduce_mean(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(row_mean, x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceProd")
def reduce_prod(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.prod(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMax")
def reduce_max(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: row_extremum(rows, largest=True), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMin")
def reduce_min(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: row_extremum(rows, largest=False), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL1")
def reduce_l1(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.abs().sum(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL2")
def reduce_l2(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(row_norm, x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceSumSquare")
def reduce_sum_square(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.square().sum(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceLogSum")
def reduce_log_sum(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.sum(-1).log(), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceLogSumExp")
def reduce_log_sum_exp(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.logsumexp(-1), x, axes, keepdims, noop_with_empty_axes)


def cumulative(
    function: Callable[..., Tensor], neutral: int, x: Tensor, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    """Apply `torch.cumsum` or `torch.cumprod` with ONNX's options. An exclusive result starts with `neutral`."""
    if reverse:
        x = x.flip(axis)
    y = function(x, axis, dtype=x.dtype)
    if exclusive and x.shape[axis]:
        first = torch.full_like(y.narrow(axis, 0, 1), neutral)
        y = torch.cat([first, y.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return y.flip(axis) if reverse else y


@operator("CumSum")
def cum_sum(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return cumulative(torch.cumsum, 0, x, axis, exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return cumulative(torch.cumprod, 1, x, axis, exclusive, reverse)
