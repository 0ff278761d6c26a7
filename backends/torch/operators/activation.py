"""Activations."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from .layout import flatten
from .normalization import at_least_float32
from .table import operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@operator("Tanh")
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("GeGLU")
def geglu(gate: Tensor, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    gate = at_least_float32(gate)
    if approximate == "tanh":
        return F.gelu(gate, approximate="tanh").to(x.dtype) * x
    # F.gelu adds erf to 1, which loses the negative tail that `x` may scale up.
    activated = 0.5 * gate * torch.erfc(-gate * 0.5**0.5)
    return activated.to(x.dtype) * x


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return torch.clamp(alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.softmax(x, axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # torch.log_softmax rounds the sum to 1 before its logarithm, which loses a log-probability near 0.
    peak, peak_index = x.max(axis, keepdim=True)
    shifted = at_least_float32(x) - peak
    sum_of_others = shifted.exp().scatter(axis, peak_index, 0).sum(axis, keepdim=True)
    return (shifted - sum_of_others.log1p()).to(x.dtype)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


@operator("Softmax")
def softmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return torch.softmax(flatten(x, axis=axis), 1).reshape(x.shape)


@operator("LogSoftmax")
def log_softmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return torch.log_softmax(flatten(x, axis=axis), 1).reshape(x.shape)


@operator("Hardmax")
def hardmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return hardmax(flatten(x, axis=axis)).reshape(x.shape)


@operator("Dropout", since=7)
def dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0) -> tuple[Tensor, ...]:
    if training_mode and ratio > 0:
        raise NotImplementedError("Dropout in training mode is random")
    return x, torch.ones_like(x, dtype=torch.bool)
