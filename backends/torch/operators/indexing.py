"""Operators that pick or place elements by index or by value."""

from typing import Literal

import torch
from torch import Tensor

from .table import operator


def from_front(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    picked = x.index_select(axis, from_front(indices, x.shape[axis]).reshape(-1))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, from_front(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        torch.arange(size).reshape([-1] + [1] * (indices.dim() - 2 - axis))
        for axis, size in enumerate(indices.shape[:batch_dims])
    ]
    return x[(*batch, *indices.long().unbind(-1))]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul", "max", "min"] = "none",
) -> Tensor:
    indices = from_front(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    how = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(axis, indices, updates, how)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Literal["none", "add", "mul", "max", "min"] = "none"
) -> Tensor:
    depth = indices.shape[-1]
    rows = torch.zeros(indices.shape[:-1], dtype=torch.int64)
    for axis in range(depth):
        rows = rows * x.shape[axis] + from_front(indices[..., axis], x.shape[axis])
    table = x.reshape(x.shape[:depth].numel(), x.shape[depth:].numel())
    updates = updates.reshape(rows.numel(), table.shape[1])
    places = rows.reshape(-1, 1).expand_as(updates)
    return scatter_elements(table, places, updates, reduction=reduction).reshape(x.shape)


@operator("OneHot", since=11)
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    hot = from_front(indices.long(), depth)[..., None] == torch.arange(depth)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return torch.nonzero(x).T


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.reshape(-1) if axis is None else x).index_select(axis or 0, torch.nonzero(condition).reshape(-1))


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return x.shape[axis] - 1 - x.flip(axis).argmax(axis, keepdims) if select_last_index else x.argmax(axis, keepdims)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return x.shape[axis] - 1 - x.flip(axis).argmin(axis, keepdims) if select_last_index else x.argmin(axis, keepdims)


@operator("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    # ONNX puts the lower index first among equals, which torch.topk does not promise. Sorted is always allowed.
    values, indices = torch.sort(x, dim=axis, descending=largest, stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


def overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    """For each pair of boxes, whether their intersection over their union is above the threshold."""
    shared = (a[:, None, 2:].minimum(b[:, 2:]) - a[:, None, :2].maximum(b[:, :2])).clamp(min=0).prod(-1)
    areas = (a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1)
    return shared / (areas - shared) > threshold


def survivors(corners: Tensor, order: Tensor, threshold: float, most: int) -> list[int]:
    """A block at a time. Within one, a box is dropped for a better one that is kept, until that changes nothing."""
    kept = order[:0]
    for block in order.split(512):
        if len(kept) >= most:
            break
        block = block[~overlaps(corners[kept], corners[block], threshold).any(0)]
        beats, keeps = overlaps(corners[block], corners[block], threshold).triu(1), torch.ones_like(block).bool()
        while not torch.equal(keeps, settled := ~beats[keeps].any(0)):
            keeps = settled
        kept = torch.cat([kept, block[keeps]])
    return kept[: max(most, 0)].tolist()


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
    kept = []
    for image in range(scores.shape[0]):
        for label, row in enumerate(scores[image]):
            order = torch.sort(row, descending=True, stable=True).indices
            order = order if score_threshold is None else order[row[order] > score_threshold]
            kept += [[image, label, box] for box in survivors(corners[image], order, iou_threshold, most)]
    return torch.tensor(kept, dtype=torch.int64).reshape(-1, 3)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis %= cache.dim()
    places = torch.arange(update.shape[axis]).reshape([-1] + [1] * (cache.dim() - 1 - axis))
    places = places if starts is None else places + starts.reshape([-1] + [1] * (cache.dim() - 1))
    return cache.scatter(axis, (places % cache.shape[axis] if mode == "circular" else places).expand_as(update), update)
