"""The usual suspects at the two ends of a port whose insides cannot be seen."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from convcheck.diagnose.mistakes import Mistake
from convcheck.layouts import distance
from convcheck.tensors import Array, Tensors, is_float

Model = Callable[[Tensors], Tensors | None]
"""Runs a model on the source's inputs, and gives the source's outputs. It gives None if the model raises."""
_Change = tuple[str, Callable[[Array], Array]]

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])
_MIN_FITTED = 6
"""Any two numbers are a scale and an offset apart, so a fit needs more."""
_MARGIN = 0.01
"""A suspect must leave at most this share of the error."""


def suspects_at_the_ends(source: Model, port: Model, inputs: Tensors, tolerance: float) -> list[Mistake]:
    """Try each suspect on the inputs, with each on the outputs, until the two models agree."""
    expected, got = source(inputs), port(inputs)
    if expected is None or got is None:
        return []
    error = max((distance(got[name], array) for name, array in expected.items() if name in got), default=0.0)
    limit = min(tolerance, _MARGIN * error)
    for input_hints, changed_expected, changed_got in _with_changed_inputs(source, port, inputs, expected, got):
        output_hints = _explain_outputs(changed_got, changed_expected, limit)
        if output_hints is not None:
            return [Mistake(hint, "ends", ()) for hint in (*input_hints, *output_hints)]
    return []


def _with_changed_inputs(
    source: Model, port: Model, inputs: Tensors, expected: Tensors, got: Tensors
) -> Iterator[tuple[list[str], Tensors, Tensors]]:
    yield [], expected, got
    for name, array in inputs.items():
        for words, change in _input_changes(array):
            changed = inputs | {name: np.ascontiguousarray(change(array), array.dtype)}
            if (outputs := source(changed)) is not None:
                yield [f"it computes what the source does on input '{name}' {words}"], outputs, got
            if (outputs := port(changed)) is not None:
                yield [f"it is right only if it gets input '{name}' {words}"], expected, outputs


def _input_changes(x: Array) -> Iterator[_Change]:
    if not is_float(x.dtype):
        if x.dtype.kind in "iu" and x.size and x.max() > 1:
            yield "plus 1", lambda ids: ids + 1
        yield from _shifts(x)
        return
    scalings: list[_Change] = [
        ("scaled by 1/255", lambda a: a / 255),
        ("scaled from 0..1 to -1..1", lambda a: a * 2 - 1),
        ("scaled from 0..255 to -1..1", lambda a: a / 127.5 - 1),
        ("with an offset of -0.5", lambda a: a - 0.5),
        ("with an offset of -1", lambda a: a - 1),
        ("scaled by 2", lambda a: a * 2),
    ]
    swaps: list[_Change] = []
    for axis in {1, x.ndim - 1} if x.ndim >= 2 else ():
        if x.shape[axis] == 3:
            along = (3,) + (1,) * (x.ndim - 1 - axis)
            mean, std = _IMAGENET_MEAN.reshape(along), _IMAGENET_STD.reshape(along)
            swaps.append(("with its channels swapped, as from RGB to BGR", functools.partial(np.flip, axis=axis)))
            scalings.append(
                ("normalized by ImageNet's mean and deviation", functools.partial(_normalized, mean=mean, std=std))
            )
    yield from swaps
    yield from scalings
    for (swap_words, swap), (words, scale) in itertools.product(swaps, scalings):
        yield f"{swap_words}, and {words}", functools.partial(_chained, first=swap, second=scale)
    for axis in range(1, x.ndim - 1):
        if x.shape[axis] == x.shape[axis + 1] > 1:
            yield (
                f"with axes {axis} and {axis + 1} transposed",
                functools.partial(np.swapaxes, axis1=axis, axis2=axis + 1),
            )
    yield from _shifts(x)


def _explain_outputs(got: Tensors, expected: Tensors, limit: float) -> list[str] | None:
    """Give a hint for each output that differs. Return None if one cannot be explained."""
    hints = []
    for name, wanted in expected.items():
        if name not in got or got[name].shape != wanted.shape:
            return None
        theirs, ours = got[name].astype(np.float64), wanted.astype(np.float64)
        if distance(theirs, ours) > limit:
            with np.errstate(all="ignore"):
                relations = (words for words, a, b in _relations(theirs, ours) if _agree(a, b, limit))
                relation = next(relations, None)
            if relation is None:
                return None
            hints.append(f"its output '{name}' {relation}")
    return hints


def _agree(got: Array, expected: Array, limit: float) -> bool:
    """Compare the variation of two arrays, since flat ones would agree with any suspect."""
    variation = float(np.linalg.norm(expected - expected.mean())) if expected.size > 1 else float(abs(expected).sum())
    return expected.size > 0 and variation > 0 and float(np.linalg.norm(got - expected)) <= limit * variation


def _relations(got: Array, expected: Array) -> Iterator[tuple[str, Array, Array]]:
    """Yield each suspect in words, with two arrays that are equal if it holds."""
    axes = [axis for axis in reversed(range(got.ndim)) if got.shape[axis] > 1]
    functions: list[_Change] = [("a sigmoid", special.expit), ("a logarithm", np.log), ("a tanh", np.tanh)]
    functions.append(("a ReLU", lambda a: np.maximum(a, 0)))
    for axis in axes:
        where = "" if axis == got.ndim - 1 else f" over axis {axis}"
        functions.insert(0, (f"a softmax{where}", functools.partial(special.softmax, axis=axis)))
        functions.append((f"a log-softmax{where}", functools.partial(special.log_softmax, axis=axis)))
    for words, function in functions:
        yield f"has {words} too many", got, function(expected)
        yield f"lacks {words}, which the source ends with", function(got), expected
    for axis in axes:
        yield f"has its channels swapped: axis {axis} is reversed", np.flip(got, axis), expected
        late, early = (np.take(array, range(1, got.shape[axis]), axis) for array in (got, expected))
        before, after = (np.take(array, range(got.shape[axis] - 1), axis) for array in (expected, got))
        if got.shape[axis] > 2:
            yield f"is shifted by one along axis {axis}: element i holds the source's i - 1", late, before
            yield f"is shifted by one along axis {axis}: element i holds the source's i + 1", after, early
    for first, second in itertools.combinations(axes, 2):
        if got.shape[first] == got.shape[second]:
            yield f"has axes {second} and {first} transposed", got.swapaxes(first, second), expected
    for axis in axes:
        if got.size >= 2 * got.shape[axis] and (order := _channel_order(got, expected, axis)):
            yield f"has its channels swapped: axis {axis} has the source's {order}", got, expected.take(order, axis)
    if got.size >= _MIN_FITTED // 2 and np.isfinite(got).all() and np.isfinite(expected).all() and np.ptp(expected):
        factor = float(np.vdot(got, expected) / np.vdot(expected, expected))
        offset = float((got - expected).mean())
        yield f"is the source's with a scale of {_rounded(factor)}", got, factor * expected
        yield f"is the source's with an offset of {_rounded(offset)}", got - offset, expected
        if got.size >= _MIN_FITTED:
            factor, offset = np.polyfit(expected.ravel(), got.ravel(), 1)
            words = f"is the source's with a scale of {_rounded(factor)} and an offset of {_rounded(offset)}"
            yield words, got, factor * expected + offset


def _channel_order(got: Array, expected: Array, axis: int) -> list[int]:
    """Find the source's channel that each of the port's is nearest to. Empty if that is no permutation."""
    theirs, ours = (np.moveaxis(array, axis, 0).reshape(got.shape[axis], -1)[:, :64] for array in (got, expected))
    if len(theirs) > 64:
        return []
    order = [int(np.linalg.norm(ours - channel, axis=1).argmin()) for channel in theirs]
    return order if len(set(order)) == len(order) else []


def _shifts(x: Array) -> Iterator[_Change]:
    for axis, step in itertools.product(range(1, x.ndim), (1, -1)):
        if x.shape[axis] > 3:
            yield f"shifted by {step} along axis {axis}", functools.partial(np.roll, shift=step, axis=axis)


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")


def _normalized(x: Array, mean: Array, std: Array) -> Array:
    return np.asarray((x - mean) / std)


def _chained(x: Array, first: Callable[[Array], Array], second: Callable[[Array], Array]) -> Array:
    return second(first(x))
