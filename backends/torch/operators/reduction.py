"""Reductions and running totals."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .normalization import at_least_float32
from .table import operator


def reduce_with(
    step: Callable[[Tensor], Tensor], x: Tensor, axes: list[int] | None, keepdims: bool, noop_with_empty_axes: bool
) -> Tensor:
    """Merge the reduced axes into a last one, which `step` removes."""
    chosen = axes or ([] if noop_with_empty_axes else range(x.dim()))
    gone = sorted({axis % x.dim() for axis in chosen})
    kept = [axis for axis in range(x.dim()) if axis not in gone]
    rows = x.permute(kept + gone).reshape([x.shape[a] for a in kept] + [math.prod(x.shape[a] for a in gone)])
    y = step(at_least_float32(rows) if x.is_floating_point() else rows).to(x.dtype)
    return y.reshape([1 if axis in gone else size for axis, size in enumerate(x.shape)]) if keepdims else y


def extreme_of(rows: Tensor, largest: bool) -> Tensor:
    if rows.shape[-1]:
        return rows.amax(-1) if largest else rows.amin(-1)
    if rows.is_floating_point():
        return rows.new_full(rows.shape[:-1], -math.inf if largest else math.inf)
    if rows.dtype == torch.bool:
        return rows.new_full(rows.shape[:-1], not largest)
    limits = torch.iinfo(rows.dtype)
    return rows.new_full(rows.shape[:-1], limits.min if largest else limits.max)


def mean_of(rows: Tensor) -> Tensor:
    return rows.mean(-1) if rows.is_floating_point() else rows.sum(-1).div(rows.shape[-1], rounding_mode="trunc")


def norm_of(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows if rows.is_floating_point() else rows.double(), dim=-1)  # type: ignore[no-any-return]


@operator("ReduceSum")
def reduce_sum(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.sum(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMean")
def reduce_mean(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(mean_of, x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceProd")
def reduce_prod(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.prod(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMax")
def reduce_max(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: extreme_of(rows, True), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMin")
def reduce_min(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: extreme_of(rows, False), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL1")
def reduce_l1(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(lambda rows: rows.abs().sum(-1), x, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL2")
def reduce_l2(
    x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Tensor:
    return reduce_with(norm_of, x, axes, keepdims, noop_with_empty_axes)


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


def running(step: Callable[..., Tensor], start: int, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    y = step(x.flip(axis) if reverse else x, axis, dtype=x.dtype)
    if exclusive and x.shape[axis]:
        y = torch.cat([torch.full_like(y.narrow(axis, 0, 1), start), y.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return y.flip(axis) if reverse else y


@operator("CumSum")
def cum_sum(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running(torch.cumsum, 0, x, axis, exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running(torch.cumprod, 1, x, axis, exclusive, reverse)
