"""Operators that read a tensor between its elements."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from .table import operator


def source_coordinates(how: str, size: int, count: int, length: float, start: float, end: float) -> Tensor:
    """Where each of `count` outputs lies among `size` inputs. `length` is `count` before it was rounded."""
    at = torch.arange(count, dtype=torch.float64)
    centred = (at + 0.5) * size / length - 0.5
    if how == "asymmetric":
        return at * size / length
    if how == "align_corners":
        return at * (size - 1) / (count - 1) if count > 1 else at
    if how == "pytorch_half_pixel":
        return centred if count > 1 else at
    if how == "half_pixel_symmetric":
        return centred + size / 2 * (1 - count / length)
    if how == "tf_half_pixel_for_nn":
        return centred + 0.5
    if how == "tf_crop_and_resize":
        return (size - 1) * (start + (end - start) * (at / (count - 1) if count > 1 else at + 0.5))
    return centred


def nearest_index(at: Tensor, how: str) -> Tensor:
    at = at.float()  # Scales are float32, and runtimes decide a tie in that type.
    if how == "round_prefer_floor":
        return torch.ceil(at - 0.5).long()
    if how == "round_prefer_ceil":
        return torch.floor(at + 0.5).long()
    return (at.floor() if how == "floor" else at.ceil()).long()


def interpolate_axis(
    x: Tensor, axis: int, at: Tensor, cubic: float | None, stretch: float, exclude_outside: bool
) -> Tensor:
    """`cubic` is the cubic filter's coefficient, or None for the linear one. `stretch` widens either."""
    size = x.shape[axis]
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    taps = at.floor()[:, None] + torch.arange(1 - reach, reach + 1)
    d = (taps - at[:, None]).abs() / stretch
    if cubic is None:
        weights = (1 - d).clamp(min=0)
    else:
        near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        weights = torch.where(d <= 1, near, torch.where(d < 2, far, 0))
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < size))
    weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    return (x.movedim(axis, -1)[..., taps.long().clamp(0, size - 1)] * weights).sum(-1).movedim(-1, axis)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    old = [x.shape[axis] for axis in axes]
    if not sizes:
        lengths = [size * scale for size, scale in zip(old, scales or [], strict=True)]
        sizes = torch.tensor(lengths, dtype=torch.float32).long().tolist()
    elif keep_aspect_ratio_policy == "stretch":
        lengths = [float(size) for size in sizes]
    else:
        ratios = [new / size for new, size in zip(sizes, old, strict=True)]
        lengths = [size * (min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)) for size in old]
        sizes = [int(length + 0.5) for length in lengths]
    crop = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crop and roi else [0.0] * len(axes) + [1.0] * len(axes)
    y = x if mode == "nearest" else x.to(torch.promote_types(x.dtype, torch.float32))
    outside = torch.tensor(False)
    for position, (axis, size, count, length) in enumerate(zip(axes, old, sizes, lengths, strict=True)):
        start, end = roi[position], roi[position + len(axes)]
        if length == size and (start, end) == (0, 1):
            continue
        at = source_coordinates(coordinate_transformation_mode, size, count, length, start, end)
        outside = outside | ((at < 0) | (at > size - 1)).reshape([-1] + [1] * (x.dim() - 1 - axis))
        if mode == "nearest":
            y = y.index_select(axis, nearest_index(at, nearest_mode).clamp(0, size - 1))
        else:
            stretch = max(size / length, 1) if antialias else 1
            y = interpolate_axis(y, axis, at, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
    return (torch.where(outside, extrapolation_value, y) if crop else y).to(x.dtype)


@operator("Resize", "Upsample", since=7)
def upsample(x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    if mode == "nearest" and min(scales) < 1:
        raise NotImplementedError("before opset 11, ONNX does not say how a nearest-neighbour Resize shrinks")
    return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    method = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), method, padding_mode, align_corners)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: bool = False) -> Tensor:
    return F.affine_grid(theta, size, align_corners)
