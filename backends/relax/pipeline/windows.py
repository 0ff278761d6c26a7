"""Depthwise convolution and pooling on channels-last maps. Each element spells out its window, so no pad is copied."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import te, tirx

from .products import Index, Window, compute, sizes_of

MOST_TAPS = 81


def _taps(x: te.Tensor, window: Window, at: Sequence[Index]) -> Iterator[tuple[tuple[int, ...], list[Index], Any]]:
    """Each tap, its place held within the input, and whether it lies there; None if it always does."""
    for tap in itertools.product(*map(range, window.size)):
        places, tests = list[Index](), list[Any]()
        first, last = window.place([0] * len(tap), tap), window.place([size - 1 for size in window.result], tap)
        for axis, (place, size) in enumerate(zip(window.place(at, tap), sizes_of(x)[1:-1], strict=True)):
            held = place = place - window.pads[axis]
            if first[axis] < window.pads[axis]:
                held, tests = tirx.max(held, 0), [*tests, place >= 0]
            if last[axis] - window.pads[axis] >= size:
                held, tests = tirx.min(held, size - 1), [*tests, place < size]
            places.append(held)
        yield tap, places, tirx.all(*tests) if tests else None


def _or_else(is_inside: Any, value: Any, other: float) -> Any:
    value = tirx.convert(value)
    return value if is_inside is None else tirx.Select(is_inside, value, tirx.const(other, value.ty.dtype))


def _in_pairs(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    """A tree has a shorter chain of dependent steps than a line."""
    half = len(values) // 2
    return (
        functools.reduce(combine, values)
        if half < 3
        else combine(_in_pairs(combine, values[:half]), _in_pairs(combine, values[half:]))
    )


def _windowed(x: te.Tensor, window: Window, channels: int, element: Callable[..., Any]) -> te.Tensor:
    return compute(
        (sizes_of(x)[0], *window.result, channels), lambda *i: element(i[0], _taps(x, window, i[1:-1]), i[-1]), "window"
    )


def depthwise(x: te.Tensor, weights: te.Tensor, window: Window) -> te.Tensor:
    """`weights` has the window's axes, and then the channels."""

    def element(n: Index, taps: Any, c: Index) -> Any:
        return _in_pairs(
            operator.add, [_or_else(inside, x[(n, *at, c)], 0) * weights[(*tap, c)] for tap, at, inside in taps]
        )

    return _windowed(x, window, sizes_of(x)[-1], element)


def max_pool(x: te.Tensor, window: Window) -> te.Tensor:
    """Without dilation, a tap that is held within the input repeats another one of its window."""
    return _windowed(
        x, window, sizes_of(x)[-1], lambda n, taps, c: _in_pairs(tirx.max, [x[(n, *at, c)] for _, at, _ in taps])
    )


def average_pool(x: te.Tensor, window: Window, counts_padding: bool) -> te.Tensor:
    def element(n: Index, found: Any, c: Index) -> Any:
        taps, one = list(found), tirx.const(1, x.dtype)
        total = _in_pairs(operator.add, [_or_else(inside, x[(n, *at, c)], 0) for _, at, inside in taps])
        return total / _in_pairs(
            operator.add, [one if counts_padding else _or_else(inside, one, 0) for *_, inside in taps]
        )

    return _windowed(x, window, sizes_of(x)[-1], element)
