"""Recognising attention, from the product of queries and keys to that with the values.

The operators in between are still emitted, and are dead if nothing else reads them.
"""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from tvm import relax

from .emitter import Emitter
from .processor import Tile
from .sizes import are_equal, is_one, is_static, number_or_none, product
from .values import Label, LazyTensor, Operation, Scores, StridedView, integers
from .written.attention import Attention, Axes, Strides, attention

_RESHAPES = ("reshape", "expand_dims", "squeeze")
_VECTORS_IN_A_TILE = 2


def follow(name: str, attrs: Any, operands: list[Any], result: LazyTensor, label: Label) -> None:
    """Record what an operator's result is, as far as attention can use that."""
    if result.dtype not in ("float32", "bool") or not operands:
        return
    tensors = [x for x in operands if isinstance(x, LazyTensor)]
    if scores := _scores(name, attrs, operands, result):
        result.scores = replace(scores, label=scores.label + label)
    is_fixed = is_static(*result.shape, *(size for x in tensors for size in x.shape))
    if is_fixed and isinstance(operands[0], LazyTensor) and result.array is None:
        result.strided = _strided(name, attrs, operands, result.shape)


def fused(emitter: Emitter, op: Operation, weights: LazyTensor, values: LazyTensor) -> LazyTensor | None:
    """Emit the kernel, if the first operand of this product is the softmax of another."""
    scores = weights.scores
    if scores is None or scores.stage not in ("weights", "guarded") or not are_equal(weights.shape, scores.shape):
        return None
    if not are_equal(op.shape[:-1], scores.shape[:-1]):
        return None
    lanes = emitter.processor.lanes(op.dtype)
    width = _VECTORS_IN_A_TILE * lanes
    queries, keys = scores.shape[-2:]
    depth = scores.keys.shape[-2]
    parts = [scores.queries, scores.keys, values, *([scores.mask] if scores.mask else [])]
    # Queries and keys of different symbolic numbers are a step of decoding, whose one query would leave the lanes idle.
    fills_lanes = queries >= width if is_static(queries) else are_equal([queries], [keys])
    if not fills_lanes or not is_static(depth, op.shape[-1]) or is_static(queries) != is_static(keys):
        return None

    layouts: list[Strides | Axes]
    scale = scores.scale
    if is_static(*op.shape):
        views = [_view_of(x, keeps_scale=number < 2) for number, x in enumerate(parts)]
        shapes = [(*op.shape[:-2], *x.shape[-2:]) for x in parts[:3]] + [scores.shape]
        layouts = [Strides(_broadcast(view, shape), view.offset) for view, shape in zip(views, shapes, strict=False)]
        scale *= views[0].scale * views[1].scale
        operands = [emitter.emit(relax.op.reshape(emitter.original(view.source), [-1])) for view in views]
    else:
        sources = [x.transpose or (x, list(range(len(x.shape)))) for x in parts]
        layouts = [_axes(*source, len(op.shape)) for source in sources]
        operands = [emitter.original(source) for source, _ in sources]
    tile = Tile(emitter.processor.tallest_tile(width, op.dtype), width, 1)
    plan = Attention(tuple(layouts), depth, number_or_none(keys), scale, scores.stage == "guarded", tile, lanes)
    emitter.label = scores.label + emitter.label
    return op.result(original=emitter.call_written(attention, operands, op.shape, plan))


def _axes(source: LazyTensor, order: list[int], rank: int) -> Axes:
    added = rank - len(order)
    return Axes(tuple(None if is_one(size) else added + order.index(axis) for axis, size in enumerate(source.shape)))


def _scores(name: str, attrs: Any, operands: list[Any], result: LazyTensor) -> Scores | None:
    if name == "matmul":
        is_of_activations = all(
            isinstance(x, LazyTensor) and x.array is None and len(x.shape) > 1 and x.dtype == result.dtype
            for x in operands
        )
        return Scores(operands[0], operands[1], result.shape) if is_of_activations else None
    known = [x for x in operands if isinstance(x, LazyTensor) and x.scores is not None]
    if not known or (scores := known[0].scores) is None:
        return None
    others = [x for x in operands if x is not known[0]]
    keeps_rows = are_equal([product(result.shape), *result.shape[-1:]], [product(scores.shape), scores.shape[-1]])
    if not keeps_rows or (name == "astype" and result.dtype != known[0].dtype):
        return None
    if name in (*_RESHAPES, "astype"):
        return scores
    if scores.stage == "raw" and name == "nn.softmax" and attrs.axis in (-1, len(result.shape) - 1):
        return replace(scores, stage="weights")
    if scores.stage == "weights" and name == "isnan":
        return replace(scores, stage="nan", tested=known[0])
    if scores.stage == "nan" and name == "where":
        is_guard = operands[0] is known[0] and operands[2] is scores.tested and _number(operands[1]) == 0
        return replace(scores, stage="guarded") if is_guard else None
    if (
        scores.stage != "raw"
        or scores.mask is not None
        or len(others) != 1
        or not are_equal(result.shape, scores.shape)
    ):
        return None
    if factor := _factor(name, operands, known[0]):
        return replace(scores, scale=scores.scale * factor)
    return replace(scores, mask=others[0]) if name == "add" and isinstance(others[0], LazyTensor) else None


def _number(x: Any) -> float | None:
    array = getattr(x, "array", None)
    return float(array.item()) if array is not None and array.size == 1 else None


def _factor(name: str, operands: list[Any], x: LazyTensor) -> float | None:
    """Get the constant by which an operator scales `x`. An extreme one is left where it is, as it may overflow."""
    if name not in ("multiply", "divide") or (name == "divide" and operands[0] is not x):
        return None
    number = _number(operands[1] if operands[0] is x else operands[0])
    if number is None or not 1e-4 < abs(number) < 1e4:
        return None
    return number if name == "multiply" else 1 / number


def _strided(name: str, attrs: Any, operands: list[Any], shape: tuple[int, ...]) -> StridedView | None:
    x = operands[0]
    view = x.strided or _contiguous(x)
    if (factor := _factor(name, operands, x)) and shape == x.shape:
        return replace(view, scale=view.scale * factor)
    if name == "permute_dims":
        order = integers(attrs.axes or reversed(range(len(shape))))
        return replace(view, shape=shape, steps=tuple(view.steps[axis] for axis in order))
    if name == "broadcast_to":
        return replace(view, shape=shape, steps=_broadcast(view, shape))
    if name == "take" and attrs.axis is not None and len(shape) < len(x.shape):
        axis, position = attrs.axis % len(x.shape), _number(operands[1])
        if position is not None and 0 <= position < x.shape[axis]:
            steps = view.steps[:axis] + view.steps[axis + 1 :]
            return replace(view, shape=shape, steps=steps, offset=view.offset + int(position) * view.steps[axis])
    if name in _RESHAPES:
        for candidate in (view, _contiguous(x)):
            with contextlib.suppress(ValueError):  # NumPy knows which reshapes need no copy. It reads no element.
                steps = as_strided(np.zeros(1, np.int8), x.shape, candidate.steps).reshape(shape, copy=False).strides
                return replace(candidate, shape=shape, steps=steps)
    return None


def _contiguous(x: LazyTensor) -> StridedView:
    return StridedView(x, x.shape, tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))))


def _view_of(x: LazyTensor, keeps_scale: bool) -> StridedView:
    return x.strided if x.strided is not None and (keeps_scale or x.strided.scale == 1) else _contiguous(x)


def _broadcast(view: StridedView, shape: tuple[int, ...]) -> tuple[int, ...]:
    own = tuple(step if size > 1 else 0 for size, step in zip(view.shape, view.steps, strict=True))
    return (0,) * (len(shape) - len(own)) + own
