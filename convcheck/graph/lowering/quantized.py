"""Rewrites of integer matrix products and convolutions into floating-point ones on whole numbers."""

from typing import Any

import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_shape
from convcheck.graph.model import Value

_FLOAT = ir.DataType.FLOAT
_DOUBLE = ir.DataType.DOUBLE
_RANGES = {ir.DataType.UINT8: (0, 255), ir.DataType.INT8: (-128, 127)}


def _per_axis(write: Rewriter, values: Value, trailing_axes: int) -> Value:
    """Reshape a vector to broadcast along the axis that has `trailing_axes` axes after it. A scalar stays as it is."""
    if len(static_shape(values)) != 1:
        return values
    return write.reshape(values, -1, *[1] * trailing_axes)


def _subtract_zero_point(write: Rewriter, x: Value, zero: Value | None, trailing_axes: int) -> Value:
    """Compute `x - zero` in float64, which holds every sum of products of bytes exactly."""
    x = write.cast(x, _DOUBLE)
    if zero is None:
        return x
    return write("Sub", x, _per_axis(write, write.cast(zero, _DOUBLE), trailing_axes))


def _requantize(write: Rewriter, sums: Value, input_scales: list[Value], scale: Value, zero: Value) -> Value:
    """Convert int32 sums to the output's scale, zero point and dtype."""
    float_scales = [write.cast(input_scale, _FLOAT) for input_scale in input_scales]
    factor = write("Div", write("Mul", *float_scales), write.cast(scale, _FLOAT))
    scaled = write("Mul", write.cast(sums, _FLOAT), factor)
    quantized = write("Add", write("Round", scaled), write.cast(zero, _FLOAT))
    if zero.dtype not in _RANGES:
        raise Declined
    low, high = _RANGES[zero.dtype]
    saturated = write("Min", write("Max", quantized, low), high)
    return write.cast(saturated, zero.dtype)


def matmul_integer(
    write: Rewriter, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a = _subtract_zero_point(write, a, a_zero, 1)
    b = _subtract_zero_point(write, b, b_zero, 0)
    return write.cast(write("MatMul", a, b), ir.DataType.INT32)


def conv_integer(
    write: Rewriter, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    x = _subtract_zero_point(write, x, x_zero, 0)
    w = _subtract_zero_point(write, w, w_zero, len(static_shape(w)) - 1)
    return write.cast(write("Conv", x, w, **attributes), ir.DataType.INT32)


def quantized_matmul(write: Rewriter, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = matmul_integer(write, a, b, a_zero, b_zero)
    return _requantize(write, sums, [_per_axis(write, a_scale, 1), b_scale], scale, zero)


def quantized_conv(write: Rewriter, *inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *optional = inputs
    bias = optional[0] if optional else None
    sums = conv_integer(write, x, w, x_zero, w_zero, **attributes)
    spatial_rank = len(static_shape(w)) - 2
    if bias is not None:
        sums = write("Add", sums, _per_axis(write, bias, spatial_rank))
    return _requantize(write, sums, [x_scale, _per_axis(write, w_scale, spatial_rank)], scale, zero)


REWRITES: dict[str, Rewrite] = {
    "MatMulInteger": matmul_integer,
    "ConvInteger": conv_integer,
    "QLinearMatMul": quantized_matmul,
    "QLinearConv": quantized_conv,
}
