"""Operators that move elements without looking at them."""

from collections.abc import Sequence

import numpy as np

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value, constant

from .writer import Last, Operator, TensorFlowWriter, known, require, shape, to_last

_Integers = Value | Sequence[int] | None


def reshape(
    write: TensorFlowWriter,
    x: Value,
    _: Value | None = None,
    *,
    allowzero: int = 0,
    axis: int = 0,
    axes: _Integers = None,
) -> str:
    """Flatten, Squeeze and Unsqueeze too: the shape of the result says all."""
    is_in_order = x in write.lasts and sum(size > 1 for size in shape(x)[1:]) <= 1
    return f"tf.reshape({write.last(x) if is_in_order else write.text(x)}, {list(shape(write.result))})"


def transpose(write: TensorFlowWriter, x: Value, *, perm: Sequence[int] = ()) -> str:
    rank = len(shape(x))
    order = list(perm or reversed(range(rank)))
    if x in write.lasts and x not in write.texts:
        order, text = [to_last(rank).index(axis) for axis in order], write.last(x)
    else:
        text = write.text(x)
    if order == list(range(rank)):
        return text
    return Last(text) if rank == 4 and order == [0, 3, 1, 2] else f"tf.transpose({text}, {order})"


def concat(write: TensorFlowWriter, *xs: Value, axis: int) -> str:
    if any(x in write.lasts for x in xs):
        moved = to_last(rank := len(shape(xs[0]))).index(axis % rank)
        return Last(call("tf.concat", f"[{', '.join(map(write.last, xs))}]", axis=moved))
    return call("tf.concat", f"[{', '.join(map(write.text, xs))}]", axis=axis)


def split(
    write: TensorFlowWriter, x: Value, split: _Integers = None, *, axis: int = 0, num_outputs: int = 0
) -> list[str]:
    sizes = [shape(value)[axis] for value in write.node.outputs]
    return write.body.unpack(call("tf.split", write.text(x), literal(sizes), axis=axis), [""] * len(sizes), is_all=True)


def take_slice(
    write: TensorFlowWriter,
    x: Value,
    starts: _Integers,
    ends: _Integers,
    axes: _Integers = None,
    steps: _Integers = None,
) -> str:
    parts, count = [":"] * len(shape(x)), len(known(starts))
    for start, end, axis, step in zip(
        known(starts), known(ends), known(axes) or range(count), known(steps) or [1] * count, strict=True
    ):
        chosen = range(size := shape(x)[axis])[max(start, -size) : end : step]
        bounds = (
            f"{chosen.start or ''}:{'' if chosen.stop in (-1, size) else chosen.stop}"
            if step > 0
            else f"{chosen.start}:{'' if chosen.stop < 0 else chosen.stop}"
        )
        parts[axis] = bounds + f":{step}" * (step != 1)
    return f"{write.text(x)}[{', '.join(parts)}]"


def _from_front(write: TensorFlowWriter, indices: Value, sizes: Sequence[int]) -> str:
    """TensorFlow takes no negative index. One beyond the end stays an error."""
    array, text = constant(indices), write.text(indices)
    return (
        text
        if array is not None and (array >= 0).all()
        else f"tf.where({text} < 0, {text} + {literal(sizes[0] if len(sizes) == 1 else list(sizes))}, {text})"
    )


def gather(write: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    size, array = shape(x)[axis], constant(indices)
    places = str(array % size) if array is not None and not array.ndim else _from_front(write, indices, [size])
    return call("tf.gather", write.text(x), places, axis=axis or None)


def gather_nd(write: TensorFlowWriter, x: Value, indices: Value, *, batch_dims: int = 0) -> str:
    places = _from_front(write, indices, shape(x)[batch_dims:][: shape(indices)[-1]])
    return call("tf.gather_nd", write.text(x), places, batch_dims=batch_dims or None)


def gather_elements(write: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    require(np.delete(shape(x), axis).tolist() == np.delete(shape(indices), axis).tolist(), "indices of another shape")
    return call("tf.experimental.numpy.take_along_axis", write.text(x), write.text(indices), axis=axis)


def expand(write: TensorFlowWriter, x: Value, _: Value) -> str:
    return f"tf.broadcast_to({write.text(x)}, {list(shape(write.result))})"


def tile(write: TensorFlowWriter, x: Value, repeats: Value) -> str:
    return f"tf.tile({write.text(x)}, {known(repeats)})"


def pad(
    write: TensorFlowWriter,
    x: Value,
    pads: _Integers,
    value: Value | float | None = None,
    axes: _Integers = None,
    *,
    mode: str = "constant",
) -> str:
    amounts, rank = known(pads), len(shape(x))
    pairs = [[0, 0] for _ in range(rank)]
    for n, axis in enumerate(known(axes) or range(rank)):
        pairs[axis] = [amounts[n], amounts[n + len(amounts) // 2]]
    fits = mode == "constant" or (
        mode == "reflect" and all(max(pair) < size for pair, size in zip(pairs, shape(x), strict=True))
    )
    require(min(amounts) >= 0 and fits, "this form of Pad")
    fill = known(value)[0] if isinstance(value, Value) else value
    options = {"mode": "REFLECT"} if mode == "reflect" else {"constant_values": fill or None}
    if x in write.lasts:
        return Last(call("tf.pad", write.last(x), literal([pairs[axis] for axis in to_last(rank)]), **options))
    return call("tf.pad", write.text(x), literal(pairs), **options)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), reshape),
    "Transpose": transpose,
    "Concat": concat,
    "Split": split,
    "Slice": take_slice,
    "Expand": expand,
    "Tile": tile,
    "Gather": gather,
    "GatherND": gather_nd,
    "GatherElements": gather_elements,
    "Pad": pad,
}
