"""Softmaxes, layer normalization and reductions along the last axis, with a partial result in each vector lane."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from .products import STAGED, Index, compute, sizes_of, terms

LANES = "lanes"
"""The name of a block that `schedules` looks for."""

_Element = Callable[[Sequence[Index], Index], Any]
_REDUCERS = {"sum": (te.sum, tirx.Add), "max": (te.max, tirx.Max), "min": (te.min, tirx.Min)}


def _reduced(kind: str, shape: Sequence[int], lanes: int, element: _Element) -> Callable[[Sequence[Index]], Any]:
    """Gives the expression for a row's result."""
    (reducer, combine), (*outer, length) = _REDUCERS[kind], shape
    whole, parts = length // lanes * lanes, []
    if whole:
        step, lane = terms(length // lanes, "step"), terms(lanes, "lane")
        partial = compute((*outer, lanes), lambda *i: reducer(element(i[:-1], step * lanes + i[-1]), step), LANES)
        parts.append(compute(outer, lambda *row: reducer(partial[(*row, lane)], lane), "total"))
    if whole < length:
        rest = terms(length - whole, "rest")
        parts.append(compute(outer, lambda *row: reducer(element(row, rest + whole), rest), LANES + "_rest"))
    return lambda row: parts[0][tuple(row)] if len(parts) == 1 else combine(parts[0][tuple(row)], parts[1][tuple(row)])


def reduction(x: te.Tensor, kind: str, keeps_axis: bool, lanes: int) -> te.Tensor:
    *outer, length = sizes_of(x)
    result = _reduced("sum" if kind == "mean" else kind, sizes_of(x), lanes, lambda row, n: x[(*row, n)])

    def element(*index: Index) -> Any:
        return (
            result(index[: len(outer)]) / tirx.const(length, x.dtype) if kind == "mean" else result(index[: len(outer)])
        )

    return compute((*outer, 1) if keeps_axis else outer, element, "result")


def softmax(x: te.Tensor, lanes: int) -> te.Tensor:
    shape = sizes_of(x)
    top = _reduced("max", shape, lanes, lambda row, n: x[(*row, n)])
    powers = compute(shape, lambda *i: te.exp(x[i] - top(i[:-1])), STAGED)
    total = _reduced("sum", shape, lanes, lambda row, n: powers[(*row, n)])
    return compute(shape, lambda *i: powers[i] * (tirx.const(1, x.dtype) / total(i[:-1])), "result")


def log_softmax(x: te.Tensor, lanes: int) -> te.Tensor:
    """The largest term is left out of the sum, since beside its 1 a log-probability near 0 would be lost."""
    shape, zero, one = sizes_of(x), tirx.const(0, x.dtype), tirx.const(1, x.dtype)
    top = _reduced("max", shape, lanes, lambda row, n: x[(*row, n)])
    shifted = compute(shape, lambda *i: x[i] - top(i[:-1]), STAGED)
    powers = compute(shape, lambda *i: tirx.Select(shifted[i].equal(zero), zero, te.exp(shifted[i])), STAGED)
    rest = _reduced("sum", shape, lanes, lambda row, n: powers[(*row, n)])
    tops = _reduced("sum", shape, lanes, lambda row, n: tirx.Select(shifted[(*row, n)].equal(zero), one, zero))
    # Were it one expression, TVM might add the two sums before it took the 1 away.
    ties = compute(shape[:-1], lambda *row: tops(row) - one, STAGED)
    logarithm = compute(shape[:-1], lambda *row: tirx.log1p(rest(row) + ties[row]), STAGED)
    return compute(shape, lambda *i: shifted[i] - logarithm[i[:-1]], "result")


def layer_norm(x: te.Tensor, scale: te.Tensor, bias: te.Tensor, epsilon: float, lanes: int) -> te.Tensor:
    """The variance comes from a second pass, since the mean of squares loses it beside a large mean."""
    shape, count = sizes_of(x), tirx.const(sizes_of(x)[-1], x.dtype)
    total = _reduced("sum", shape, lanes, lambda row, n: x[(*row, n)])

    def centred(row: Sequence[Index], n: Index) -> Any:
        return x[(*row, n)] - total(row) / count

    squares = _reduced("sum", shape, lanes, lambda row, n: centred(row, n) * centred(row, n))

    def element(*index: Index) -> Any:
        inverse = tirx.const(1, x.dtype) / te.sqrt(squares(index[:-1]) / count + tirx.const(epsilon, x.dtype))
        return centred(index[:-1], index[-1]) * inverse * scale[index[-1]] + bias[index[-1]]

    return compute(shape, element, "result")
