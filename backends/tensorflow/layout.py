"""Operators that rearrange, select or pad a tensor's elements."""

from collections.abc import Sequence

import numpy as np

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value, constant

from .writer import (
    ChannelsLast,
    Operator,
    TensorFlowWriter,
    channels_last_order,
    constant_list,
    is_same_in_both_layouts,
    require,
    static_shape,
)

_Integers = Value | Sequence[int] | None


def reshape(
    writer: TensorFlowWriter,
    x: Value,
    _: Value | None = None,
    *,
    allowzero: int = 0,
    axis: int = 0,
    axes: _Integers = None,
) -> str:
    """Write Reshape, Flatten, Squeeze or Unsqueeze, all from the shape of the result."""
    can_skip_transpose = x in writer.channels_last and is_same_in_both_layouts(x)
    text = writer.channels_last_text(x) if can_skip_transpose else writer.text(x)
    return f"tf.reshape({text}, {list(static_shape(writer.result))})"


def transpose(writer: TensorFlowWriter, x: Value, *, perm: Sequence[int] = ()) -> str:
    rank = len(static_shape(x))
    order = list(perm or reversed(range(rank)))
    if x in writer.channels_last and x not in writer.texts:
        order = [channels_last_order(rank).index(axis) for axis in order]
        text = writer.channels_last_text(x)
    else:
        text = writer.text(x)
    if order == list(range(rank)):
        return text
    if order == [0, 3, 1, 2] and rank == 4:  # NHWC to NCHW: the input is the result, channels-last.
        return ChannelsLast(text)
    return f"tf.transpose({text}, {order})"


def concat(writer: TensorFlowWriter, *xs: Value, axis: int) -> str:
    if any(x in writer.channels_last for x in xs):
        rank = len(static_shape(xs[0]))
        moved = channels_last_order(rank).index(axis % rank)
        return ChannelsLast(call("tf.concat", f"[{', '.join(map(writer.channels_last_text, xs))}]", axis=moved))
    return call("tf.concat", f"[{', '.join(map(writer.text, xs))}]", axis=axis)


def split(
    writer: TensorFlowWriter, x: Value, split: _Integers = None, *, axis: int = 0, num_outputs: int = 0
) -> list[str]:
    sizes = [static_shape(value)[axis] for value in writer.node.outputs]
    parts = call("tf.split", writer.text(x), literal(sizes), axis=axis)
    return writer.body.unpack(parts, [""] * len(sizes), is_all=True)


def _slice_text(size: int, start: int, end: int, step: int) -> str:
    """Return a Python slice for an axis of `size`, with the bounds clamped and redundant ones left out."""
    selected = range(size)[max(start, -size) : end : step]
    start_text = "" if step > 0 and selected.start == 0 else str(selected.start)
    stop_text = "" if selected.stop in (-1, size) else str(selected.stop)
    if step == 1:
        return f"{start_text}:{stop_text}"
    return f"{start_text}:{stop_text}:{step}"


def take_slice(
    writer: TensorFlowWriter,
    x: Value,
    starts: _Integers,
    ends: _Integers,
    axes: _Integers = None,
    steps: _Integers = None,
) -> str:
    sizes = static_shape(x)
    starts = constant_list(starts)
    ends = constant_list(ends)
    axes = constant_list(axes) or range(len(starts))
    steps = constant_list(steps) or [1] * len(starts)
    parts = [":"] * len(sizes)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        parts[axis] = _slice_text(sizes[axis], start, end, step)
    return f"{writer.text(x)}[{', '.join(parts)}]"


def _wrap_negative(writer: TensorFlowWriter, indices: Value, sizes: Sequence[int]) -> str:
    """Return the expression for `indices` with negative ones counted from the end, since TensorFlow takes none.

    An index beyond the end stays an error.
    """
    text = writer.text(indices)
    array = constant(indices)
    if array is not None and (array >= 0).all():
        return text
    offset = literal(sizes[0] if len(sizes) == 1 else list(sizes))
    return f"tf.where({text} < 0, {text} + {offset}, {text})"


def gather(writer: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    size = static_shape(x)[axis]
    array = constant(indices)
    if array is not None and array.ndim == 0:
        return call("tf.gather", writer.text(x), str(array % size), axis=axis or None)
    index_text = _wrap_negative(writer, indices, [size])
    return call("tf.gather", writer.text(x), index_text, axis=axis or None)


def gather_nd(writer: TensorFlowWriter, x: Value, indices: Value, *, batch_dims: int = 0) -> str:
    indexed_sizes = static_shape(x)[batch_dims:][: static_shape(indices)[-1]]
    index_text = _wrap_negative(writer, indices, indexed_sizes)
    return call("tf.gather_nd", writer.text(x), index_text, batch_dims=batch_dims or None)


def gather_elements(writer: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    other_axes_match = np.array_equal(np.delete(static_shape(x), axis), np.delete(static_shape(indices), axis))
    require(other_axes_match, "indices whose shape differs from the input's outside the gathered axis")
    return call("tf.experimental.numpy.take_along_axis", writer.text(x), writer.text(indices), axis=axis)


def expand(writer: TensorFlowWriter, x: Value, _: Value) -> str:
    return f"tf.broadcast_to({writer.text(x)}, {list(static_shape(writer.result))})"


def tile(writer: TensorFlowWriter, x: Value, repeats: Value) -> str:
    return f"tf.tile({writer.text(x)}, {constant_list(repeats)})"


def pad(
    writer: TensorFlowWriter,
    x: Value,
    pads: _Integers,
    value: Value | float | None = None,
    axes: _Integers = None,
    *,
    mode: str = "constant",
) -> str:
    amounts = constant_list(pads)
    sizes = static_shape(x)
    rank = len(sizes)
    pairs = [[0, 0] for _ in range(rank)]
    for index, axis in enumerate(constant_list(axes) or range(rank)):
        pairs[axis] = [amounts[index], amounts[index + len(amounts) // 2]]
    can_reflect = all(max(pair) < size for pair, size in zip(pairs, sizes, strict=True))
    has_mode = mode == "constant" or (mode == "reflect" and can_reflect)
    require(min(amounts) >= 0 and has_mode, "this form of Pad")
    fill = constant_list(value)[0] if isinstance(value, Value) else value
    options = {"mode": "REFLECT"} if mode == "reflect" else {"constant_values": fill or None}
    if x in writer.channels_last:
        moved_pairs = [pairs[axis] for axis in channels_last_order(rank)]
        return ChannelsLast(call("tf.pad", writer.channels_last_text(x), literal(moved_pairs), **options))
    return call("tf.pad", writer.text(x), literal(pairs), **options)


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
