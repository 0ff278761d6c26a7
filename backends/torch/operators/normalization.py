"""Normalizations. Their statistics are taken in float32 or better."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from .table import operator


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape one value per channel to broadcast against `x`."""
    return values.reshape([-1] + [1] * (x.dim() - 2))


def moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance over `axes`."""
    variance, mean = torch.var_mean(at_least_float32(x), axes, correction=0, keepdim=True)
    return mean, variance


@operator("BatchNormalization", since=7)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: bool = False,
) -> tuple[Tensor, ...]:
    running_statistics = []
    if training_mode:
        batch_statistics = [value.reshape(-1) for value in moments(x, [0, *range(2, x.dim())])]
        for old, new in zip((mean, variance), batch_statistics, strict=True):
            running_statistics.append(torch.lerp(new.to(old.dtype), old, momentum))
        mean, variance = batch_statistics
    factor = scale * torch.rsqrt(at_least_float32(variance) + epsilon)
    y = torch.addcmul(per_channel(bias, x), at_least_float32(x) - per_channel(mean, x), per_channel(factor, x))
    return y.to(x.dtype), *running_statistics


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1, 11] = 1,
) -> tuple[Tensor, ...]:
    mean, variance = moments(x, list(range(axis % x.dim(), x.dim())))
    inverse_std = torch.rsqrt(variance + epsilon)
    y = (x - mean) * inverse_std * scale
    if bias is not None:
        y = y + bias
    stash_dtype = torch.float32 if stash_type == 1 else torch.float64
    return y.to(x.dtype), mean.to(stash_dtype), inverse_std.to(stash_dtype)


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1, 11] = 1
) -> Tensor:
    return (F.rms_norm(at_least_float32(x), list(x.shape[axis:]), eps=epsilon) * scale).to(scale.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1, 11] = 1
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, -1)
    mean, variance = moments(groups, [2])
    y = ((groups - mean) * torch.rsqrt(variance + epsilon)).reshape(x.shape)
    # Before opset 21 there is one scale and bias for each group, not for each channel.
    scale = scale.repeat_interleave(x.shape[1] // len(scale))
    bias = bias.repeat_interleave(x.shape[1] // len(bias))
    return (y * per_channel(scale, x) + per_channel(bias, x)).to(x.dtype)


@operator("InstanceNormalization", since=6)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    mean, variance = moments(x, axes or [0, 2, 3])
    return ((x - mean) / (variance.sqrt() + epsilon)).to(x.dtype)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    # F.local_response_norm centres a window of even size on the other side.
    squares = F.pad(at_least_float32(x).square().movedim(1, -1), [(size - 1) // 2, size // 2])
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x / torch.pow(bias + alpha * means, beta)).to(x.dtype)
