"""Integer kernels as floating-point ones on whole numbers."""

from typing import Any

import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, shape
from convcheck.graph.model import Value

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_RANGES = {ir.DataType.UINT8: (0, 255), ir.DataType.INT8: (-128, 127)}


def _along(write: Rewriter, values: Value, later_axes: int) -> Value:
    """One value, or one for each place on the axis that has `later_axes` behind it."""
    return write.reshape(values, -1, *[1] * later_axes) if len(shape(values)) == 1 else values


def _centred(write: Rewriter, x: Value, zero: Value | None, later_axes: int) -> Value:
    """float64 holds every sum of products of bytes exactly."""
    x = write.cast(x, _DOUBLE)
    return x if zero is None else write("Sub", x, _along(write, write.cast(zero, _DOUBLE), later_axes))


def _requantized(write: Rewriter, sums: Value, scales: list[Value], scale: Value, zero: Value) -> Value:
    factor = write("Div", write("Mul", *(write.cast(s, _FLOAT) for s in scales)), write.cast(scale, _FLOAT))
    steps = write("Add", write("Round", write("Mul", write.cast(sums, _FLOAT), factor)), write.cast(zero, _FLOAT))
    if zero.dtype not in _RANGES:
        raise Declined
    low, high = _RANGES[zero.dtype]
    return write.cast(write("Min", write("Max", steps, low), high), zero.dtype)


def matmul_integer(
    write: Rewriter, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return write.cast(write("MatMul", _centred(write, a, a_zero, 1), _centred(write, b, b_zero, 0)), ir.DataType.INT32)


def conv_integer(
    write: Rewriter, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any
) -> Value:
    sums = write("Conv", _centred(write, x, x_zero, 0), _centred(write, w, w_zero, len(shape(w)) - 1), **window)
    return write.cast(sums, ir.DataType.INT32)


def quantized_matmul(write: Rewriter, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = matmul_integer(write, a, b, a_zero, b_zero)
    return _requantized(write, sums, [_along(write, a_scale, 1), b_scale], scale, zero)


def quantized_conv(write: Rewriter, *inputs: Value, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    sums, space = conv_integer(write, x, w, x_zero, w_zero, **window), len(shape(w)) - 2
    for bias in filter(None, biases):
        sums = write("Add", sums, _along(write, bias, space))
    return _requantized(write, sums, [x_scale, _along(write, w_scale, space)], scale, zero)


REWRITES: dict[str, Rewrite] = {
    "MatMulInteger": matmul_integer,
    "ConvInteger": conv_integer,
    "QLinearMatMul": quantized_matmul,
    "QLinearConv": quantized_conv,
}
