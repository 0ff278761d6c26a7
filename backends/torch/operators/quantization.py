"""Linear quantization to integers."""

import torch
from torch import Tensor

from .convolution import AutoPad, conv
from .table import operator


def along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim())) if values.dim() == 1 else values


def centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    """float64 holds sums of 8-bit products exactly, and torch has more kernels for it than for integers."""
    return x.double() if zero_point is None else x.double() - along(zero_point, x, axis, block_size).double()


def saturated(steps: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return (steps.round().double() + zero_point.double()).clamp(limits.min, limits.max).to(dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
    saturate: bool = True,
) -> Tensor:
    # `saturate` concerns only 8-bit floats, which this backend lacks.
    zero = (
        torch.zeros((), dtype=output_dtype or torch.uint8)
        if zero_point is None
        else along(zero_point, x, axis, block_size)
    )
    return saturated(x / along(scale, x, axis, block_size), zero, zero.dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    steps = centred(x, zero_point, axis, block_size)
    return (steps * along(scale, x, axis, block_size)).to(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, ...]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero_point = saturated(-low / scale, torch.zeros(()), torch.uint8)
    return quantize(x, scale, zero_point), scale, zero_point


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (centred(a, a_zero, -2) @ centred(b, b_zero, -1)).int()


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = along(a_scale, sums, -2).double() * along(b_scale, sums, -1) / scale
    return saturated(sums * factor, zero, zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    x, weight = centred(x, x_zero, 1), centred(weight, weight_zero, 0)
    return conv(
        x,
        weight,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    ).int()


@operator("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sums = conv_integer(
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = sums + along(bias, sums, 1)
    return saturated(sums * (x_scale.double() * along(weight_scale, sums, 1) / scale), zero, zero.dtype)
