"""Rewrites for operators that have no ONNX function body, and for forms of operators that importers refuse."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, along_axis, static_shape, static_value
from convcheck.graph.model import Value

_DOUBLE = ir.DataType.DOUBLE
_INT64 = ir.DataType.INT64


def expm1(write: Rewriter, x: Value) -> Value:
    """Compute exp(x) - 1. Near 0, use 2t / (1 - t) with t = tanh(x/2), which loses no digits."""
    wide = write.cast(x, _DOUBLE)
    t = write("Tanh", write("Mul", wide, 0.5))
    near_zero = write("Div", write("Mul", t, 2.0), write("Sub", 1.0, t))
    is_near_zero = write("Less", write("Abs", wide), 1.0)
    elsewhere = write("Sub", write("Exp", wide), 1.0)
    return write.cast(write("Where", is_near_zero, near_zero, elsewhere), x.dtype)


def log1p(write: Rewriter, x: Value) -> Value:
    """Compute log(1 + x). Near 0, use the series x - x^2/2 + x^3/3, which loses no digits."""
    wide = write.cast(x, _DOUBLE)
    series = write("Add", write("Div", wide, 3.0), -0.5)
    series = write("Add", write("Mul", wide, series), 1.0)
    near_zero = write("Mul", wide, series)
    is_near_zero = write("Less", write("Abs", wide), 1e-4)
    elsewhere = write("Log", write("Add", wide, 1.0))
    return write.cast(write("Where", is_near_zero, near_zero, elsewhere), x.dtype)


def is_inf(write: Rewriter, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    # Nothing equals NaN, so comparing with NaN turns that side off.
    is_negative = write("Equal", x, -math.inf if detect_negative else math.nan)
    is_positive = write("Equal", x, math.inf if detect_positive else math.nan)
    return write("Or", is_negative, is_positive)


def power(write: Rewriter, x: Value, exponent: Value) -> Value:
    """Compute a Pow of integers, or of two different dtypes, in float64."""
    if x.dtype is None or (x.dtype == exponent.dtype and not x.dtype.is_integer()):
        raise Declined
    y = write("Pow", write.cast(x, _DOUBLE), write.cast(exponent, _DOUBLE))
    return write.cast(y, x.dtype)


def lp_normalization(write: Rewriter, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p == 1:
        norm = write.reduce("ReduceSum", write("Abs", x), [axis])
    elif p == 2:
        norm = write("Sqrt", write.reduce("ReduceSum", write("Mul", x, x), [axis]))
    else:
        raise Declined
    divisor = write("Where", write("Equal", norm, 0.0), 1.0, norm)
    return write("Div", x, divisor)


def instance_normalization(write: Rewriter, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    rank = len(static_shape(x))
    spatial_axes = range(2, rank)
    centred = write("Sub", x, write.reduce("ReduceMean", x, spatial_axes))
    variance = write.reduce("ReduceMean", write("Mul", centred, centred), spatial_axes)
    std = write("Sqrt", write("Add", variance, epsilon))
    scale = write.reshape(scale, *along_axis(1, rank))
    bias = write.reshape(bias, *along_axis(1, rank))
    normalized = write("Div", centred, std)
    return write("Add", write("Mul", normalized, scale), bias)


def cum_prod(write: Rewriter, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """Compute a cumulative product as a parallel scan. Each step doubles the span that an element covers."""
    shape = static_shape(x)
    scan_axis = static_value(axis).item() % len(shape)
    length = shape[scan_axis]
    positions = np.arange(length)

    def shifted(y: Value, steps: int) -> Value:
        sources = positions + steps if reverse else positions - steps
        is_inside = np.isin(sources, positions).reshape(along_axis(scan_axis, len(shape)))
        gathered = write.take(y, sources.clip(0, length - 1), scan_axis)
        return write("Where", is_inside, gathered, 1)

    y = shifted(x, 1) if exclusive else x
    for step in range((length - 1).bit_length()):
        y = write("Mul", y, shifted(y, 1 << step))
    return y


def one_hot(write: Rewriter, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = int(static_value(depth).item())
    sizes = list(static_shape(indices))
    axis %= len(sizes) + 1
    sizes.insert(axis, 1)
    classes = np.arange(count).reshape(along_axis(axis, len(sizes)))
    indices = write.reshape(write.cast(indices, _INT64), *sizes)
    # A negative index counts from the end.
    is_hot = write("Or", write("Equal", indices, classes), write("Equal", indices, classes - count))
    return write("Where", is_hot, write.take(values, 1), write.take(values, 0))


def reverse_sequence(write: Rewriter, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    shape = static_shape(x)
    times = np.arange(shape[time_axis]).reshape(along_axis(time_axis, len(shape)))
    lengths = write.reshape(lengths, *along_axis(batch_axis, len(shape)))
    is_in_sequence = write("Greater", lengths, times)
    reversed_times = write("Sub", lengths, times + 1)
    sources = write("Where", is_in_sequence, reversed_times, times)
    sources = write("Expand", sources, np.array(shape, np.int64))
    return write("GatherElements", x, sources, axis=time_axis)


def eye_like(write: Rewriter, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = static_shape(x)
    return write.constant(np.eye(rows, columns, k), ir.DataType(dtype) if dtype else x.dtype)


def gather_nd(write: Rewriter, x: Value, indices: Value, **attributes: Any) -> Value:
    """Cast the indices of a GatherND to int64."""
    if indices.dtype == _INT64:
        raise Declined
    return write("GatherND", x, write.cast(indices, _INT64), **attributes)


def scatter_elements(
    write: Rewriter, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Rewrite a ScatterElements as a ScatterND, with explicit coordinates on every axis."""
    if reduction == "mean":
        raise Declined
    index_shape = static_shape(indices)
    shape = static_shape(x)
    axis %= len(shape)
    indices = write.cast(indices, _INT64)
    indices = write("Where", write("Less", indices, 0), write("Add", indices, shape[axis]), indices)
    coordinates = []
    for grid_axis, grid in enumerate(np.indices(index_shape)):
        coordinates.append(indices if grid_axis == axis else write.constant(grid, _INT64))
    attributes = {} if reduction == "none" else {"reduction": reduction}
    return write("ScatterND", x, write.stack(coordinates, -1), updates, **attributes)


def split(write: Rewriter, x: Value, sizes: Value | None = None, *, axis: int = 0) -> list[Value]:
    """Rewrite a Split into parts of constant sizes as one Slice for each part."""
    lengths = static_value(sizes)
    parts = []
    for length, end in zip(lengths, np.cumsum(lengths), strict=True):
        starts = np.array([end - length], np.int64)
        ends = np.array([end], np.int64)
        parts.append(write("Slice", x, starts, ends, np.array([axis], np.int64)))
    return parts


REWRITES: dict[str, Rewrite] = {
    "CumProd": cum_prod,
    "Expm1": expm1,
    "EyeLike": eye_like,
    "GatherND": gather_nd,
    "InstanceNormalization": instance_normalization,
    "IsInf": is_inf,
    "Log1p": log1p,
    "LpNormalization": lp_normalization,
    "OneHot": one_hot,
    "Pow": power,
    "ReverseSequence": reverse_sequence,
    "ScatterElements": scatter_elements,
    "Split": split,
}
