"""Operators that have no function body, or forms of them that importers refuse."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, known, shape
from convcheck.graph.model import Value, constant

_DOUBLE, _INT64 = ir.DataType.DOUBLE, ir.DataType.INT64


def expm1(write: Rewriter, x: Value) -> Value:
    """Near 0, 2t / (1 - t) with t = tanh(x/2) loses no digits."""
    wide = write.cast(x, _DOUBLE)
    t = write("Tanh", write("Mul", wide, 0.5))
    near = write("Div", write("Mul", t, 2.0), write("Sub", 1.0, t))
    is_near = write("Less", write("Abs", wide), 1.0)
    return write.cast(write("Where", is_near, near, write("Sub", write("Exp", wide), 1.0)), x.dtype)


def log1p(write: Rewriter, x: Value) -> Value:
    """Near 0, the series loses no digits."""
    wide = write.cast(x, _DOUBLE)
    near = write("Mul", wide, write("Add", write("Mul", wide, write("Add", write("Div", wide, 3.0), -0.5)), 1.0))
    is_near = write("Less", write("Abs", wide), 1e-4)
    return write.cast(write("Where", is_near, near, write("Log", write("Add", wide, 1.0))), x.dtype)


def is_inf(write: Rewriter, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return write(
        "Or",
        write("Equal", x, -math.inf if detect_negative else math.nan),
        write("Equal", x, math.inf if detect_positive else math.nan),
    )


def power(write: Rewriter, x: Value, exponent: Value) -> Value:
    """For integers, and for two different types."""
    if x.dtype is None or (x.dtype == exponent.dtype and not x.dtype.is_integer()):
        raise Declined
    y = write("Pow", write.cast(x, _DOUBLE), write.cast(exponent, _DOUBLE))
    return write.cast(y, x.dtype)


def lp_normalization(write: Rewriter, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise Declined
    total = write.reduce("ReduceSum", write("Abs", x) if p == 1 else write("Mul", x, x), [axis])
    norm = total if p == 1 else write("Sqrt", total)
    return write("Div", x, write("Where", write("Equal", norm, 0.0), 1.0, norm))


def instance_normalization(write: Rewriter, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    space = range(2, len(shape(x)))
    centred = write("Sub", x, write.reduce("ReduceMean", x, space))
    spread = write("Sqrt", write("Add", write.reduce("ReduceMean", write("Mul", centred, centred), space), epsilon))
    scale, bias = (write.reshape(values, -1, *[1] * len(space)) for values in (scale, bias))
    return write("Add", write("Mul", write("Div", centred, spread), scale), bias)


def cum_prod(write: Rewriter, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """By doubling the stretch that each element covers."""
    along = known(axis).item() % len(shape(x))
    places = np.arange(shape(x)[along])

    def shifted(y: Value, steps: int) -> Value:
        sources = places + (steps if reverse else -steps)
        is_inside = np.isin(sources, places).reshape(-1, *[1] * (len(shape(x)) - 1 - along))
        return write("Where", is_inside, write.take(y, sources.clip(0, len(places) - 1), along), 1)

    y = shifted(x, 1) if exclusive else x
    for doubling in range((len(places) - 1).bit_length()):
        y = write("Mul", y, shifted(y, 1 << doubling))
    return y


def one_hot(write: Rewriter, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, sizes = int(known(depth).item()), list(shape(indices))
    axis %= len(sizes) + 1
    classes = np.arange(count).reshape(-1, *[1] * (len(sizes) - axis))
    sizes.insert(axis, 1)
    chosen = write.reshape(write.cast(indices, _INT64), *sizes)
    is_hot = write("Or", write("Equal", chosen, classes), write("Equal", chosen, classes - count))
    return write("Where", is_hot, write.take(values, 1), write.take(values, 0))


def reverse_sequence(write: Rewriter, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    sizes = shape(x)
    times = np.arange(sizes[time_axis]).reshape(-1, *[1] * (len(sizes) - 1 - time_axis))
    ends = write.reshape(lengths, -1, *[1] * (len(sizes) - 1 - batch_axis))
    sources = write("Where", write("Greater", ends, times), write("Sub", ends, times + 1), times)
    return write("GatherElements", x, write("Expand", sources, np.array(sizes, np.int64)), axis=time_axis)


def eye_like(write: Rewriter, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = shape(x)
    return write.constant(np.eye(rows, columns, k), ir.DataType(dtype) if dtype else x.dtype)


def gather_nd(write: Rewriter, x: Value, indices: Value, **attributes: Any) -> Value:
    if indices.dtype == _INT64:
        raise Declined
    return write("GatherND", x, write.cast(indices, _INT64), **attributes)


def scatter_elements(
    write: Rewriter, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """As a ScatterND with every coordinate spelled out."""
    if reduction == "mean":
        raise Declined
    sizes, axis = shape(indices), axis % len(shape(x))
    chosen = write.cast(indices, _INT64)
    chosen = write("Where", write("Less", chosen, 0), write("Add", chosen, shape(x)[axis]), chosen)
    places = [chosen if n == axis else write.constant(grid, _INT64) for n, grid in enumerate(np.indices(sizes))]
    how = {} if reduction == "none" else {"reduction": reduction}
    return write("ScatterND", x, write.stack(places, -1), updates, **how)


def split(write: Rewriter, x: Value, sizes: Value | None = None, *, axis: int = 0) -> list[Value]:
    if (lengths := constant(sizes)) is None:
        raise Declined
    ends = np.cumsum(lengths)
    return [
        write("Slice", x, *(np.array([bound], np.int64) for bound in (end - length, end, axis)))
        for length, end in zip(lengths, ends, strict=True)
    ]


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
