"""Quantized operators that clip but do not round. Two graphs can then be compared without the noise of their steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..operators.convolution import conv
from ..operators.quantization import broadcast_along, subtract_zero_point


def _clipped(steps: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return (steps + zero_point.double()).clamp(limits.min, limits.max)


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
    saturate: bool = True,
) -> Tensor:
    if zero_point is None:
        zero_point = torch.zeros((), dtype=output_dtype or torch.uint8)
    else:
        zero_point = broadcast_along(zero_point, x, axis, block_size)
    # A zero point that a dynamic quantizer has computed is not rounded either.
    dtype = torch.uint8 if zero_point.is_floating_point() else zero_point.dtype
    return _clipped(x / broadcast_along(scale, x, axis, block_size), zero_point, dtype)


def _dynamic_quantize(x: Tensor) -> tuple[Tensor, ...]:
    low = x.min().clamp(max=0)
    high = x.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    return (x - low) / scale, scale, -low / scale


def _matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return subtract_zero_point(a, a_zero, -2) @ subtract_zero_point(b, b_zero, -1)


def _conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(subtract_zero_point(x, x_zero, 1), subtract_zero_point(weight, weight_zero, 0), **attributes)


def _quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = _matmul_integer(a, b, a_zero, b_zero)
    factor = broadcast_along(a_scale, sums, -2) * broadcast_along(b_scale, sums, -1) / scale
    return _clipped(sums * factor, zero, zero.dtype)


def _quantized_conv(*inputs: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    sums = _conv_integer(x, weight, x_zero, weight_zero, **attributes)
    if bias:
        sums = sums + broadcast_along(bias[0], sums, 1)
    return _clipped(sums * x_scale * broadcast_along(weight_scale, sums, 1) / scale, zero, zero.dtype)


WITHOUT_ROUNDING: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "ConvInteger": _conv_integer,
    "QLinearMatMul": _quantized_matmul,
    "QLinearConv": _quantized_conv,
}
BIAS_POSITIONS = {"DequantizeLinear": (0,), "QLinearConv": (8,), "Add": (0, 1)}
"""Where an operator may take a bias that a converter has rounded to int32."""
