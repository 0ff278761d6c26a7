"""Operators that rearrange, select or pad a tensor's elements."""

from collections.abc import Sequence

import onnx_ir as ir

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value, constant, spec_of
from convcheck.graph.symbolic.formulas import Formula
from convcheck.graph.symbolic.sizes import holds_sizes

from .writer import (
    ChannelsLast,
    Operator,
    TensorFlowWriter,
    channels_last_order,
    constant_list,
    formula_list,
    is_same_in_both_layouts,
    require,
    size_text,
    sizes_text,
)

_Integers = Value | Sequence[int] | None
_ENDLESS = 2**31 - 1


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
    return f"tf.reshape({text}, {sizes_text(writer.shape(writer.result))})"


def transpose(writer: TensorFlowWriter, x: Value, *, perm: Sequence[int] = ()) -> str:
    rank = writer.rank(x)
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
        rank = writer.rank(xs[0])
        moved = channels_last_order(rank).index(axis % rank)
        return ChannelsLast(call("tf.concat", f"[{', '.join(map(writer.channels_last_text, xs))}]", axis=moved))
    return call("tf.concat", f"[{', '.join(map(writer.text, xs))}]", axis=axis)


def split(
    writer: TensorFlowWriter, x: Value, split: _Integers = None, *, axis: int = 0, num_outputs: int = 0
) -> list[str]:
    sizes = [writer.shape(value)[axis] for value in writer.node.outputs]
    parts = call("tf.split", writer.text(x), sizes_text(sizes), axis=axis)
    return writer.body.unpack(parts, [""] * len(sizes), is_all=True)


def _slice_text(size: Formula, start: Formula, end: Formula, step: int) -> str:
    """Return a Python slice for an axis of `size`, with the bounds clamped and redundant ones left out."""
    if isinstance(size, str) or isinstance(start, str) or isinstance(end, str):
        bounds = [
            "" if isinstance(bound, int) and abs(bound) >= _ENDLESS else size_text(bound) for bound in (start, end)
        ]
        return ":".join(bounds if step == 1 else [*bounds, str(step)])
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
    sizes = writer.shape(x)
    firsts = formula_list(starts)
    axes = constant_list(axes) or range(len(firsts))
    steps = constant_list(steps) or [1] * len(firsts)
    parts = [":"] * len(sizes)
    for start, end, axis, step in zip(firsts, formula_list(ends), axes, steps, strict=True):
        parts[axis] = _slice_text(sizes[axis], start, end, step)
    return f"{writer.text(x)}[{', '.join(parts)}]"


def _wrap_negative(writer: TensorFlowWriter, indices: Value, sizes: Sequence[Formula]) -> str:
    """Return the expression for `indices` with negative ones counted from the end, since TensorFlow takes none.

    An index beyond the end stays an error.
    """
    text = writer.text(indices)
    array = constant(indices)
    if array is not None and (array >= 0).all():
        return text
    offset = size_text(sizes[0]) if len(sizes) == 1 else sizes_text(sizes)
    if not all(isinstance(size, int) for size in sizes):
        offset = f"tf.cast({offset}, tf.{spec_of(indices).dtype})"
    return f"tf.where({text} < 0, {text} + {offset}, {text})"


def gather(writer: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    size = writer.shape(x)[axis]
    array = constant(indices)
    if array is None or array.ndim:
        index = _wrap_negative(writer, indices, [size])
    elif isinstance(size, int):
        index = str(array % size)
    else:
        index = f"{size_text(size)} - {-array}" if array < 0 else str(array)
    return call("tf.gather", writer.text(x), index, axis=axis or None)


def gather_nd(writer: TensorFlowWriter, x: Value, indices: Value, *, batch_dims: int = 0) -> str:
    indexed_sizes = writer.shape(x)[batch_dims:][: int(writer.shape(indices)[-1])]
    index_text = _wrap_negative(writer, indices, indexed_sizes)
    return call("tf.gather_nd", writer.text(x), index_text, batch_dims=batch_dims or None)


def gather_elements(writer: TensorFlowWriter, x: Value, indices: Value, *, axis: int = 0) -> str:
    pairs = enumerate(zip(writer.shape(x), writer.shape(indices), strict=True))
    other_axes_match = all(a == b for position, (a, b) in pairs if position != axis % writer.rank(x))
    require(other_axes_match, "indices whose shape differs from the input's outside the gathered axis")
    return call("tf.experimental.numpy.take_along_axis", writer.text(x), writer.text(indices), axis=axis)


def expand(writer: TensorFlowWriter, x: Value, _: Value) -> str:
    return f"tf.broadcast_to({writer.text(x)}, {sizes_text(writer.shape(writer.result))})"


def tile(writer: TensorFlowWriter, x: Value, repeats: Value) -> str:
    return f"tf.tile({writer.text(x)}, {sizes_text(formula_list(repeats))})"


def constant_of_shape(writer: TensorFlowWriter, shape: Value, *, value: ir.TensorProtocol | None = None) -> str:
    fill = 0 if value is None else value.numpy().item()
    dtype = spec_of(writer.result).dtype
    return f"tf.fill({sizes_text(formula_list(shape))}, tf.constant({literal(fill)}, tf.{dtype}))"


def arange(writer: TensorFlowWriter, start: Value, limit: Value, step: Value) -> str:
    require(
        all(holds_sizes(x) or x.const_value is not None for x in (start, limit, step)), "a Range that depends on data"
    )
    counts = f"tf.range({size_text(writer.shape(writer.result)[0])})"
    return f"tf.cast({counts}, tf.{spec_of(writer.result).dtype}) * {writer.text(step)} + {writer.text(start)}"


def trilu(writer: TensorFlowWriter, x: Value, k: Value | None = None, *, upper: int = 1) -> str:
    rows, columns = map(size_text, writer.shape(x)[-2:])
    diagonal = "0" if k is None else f"tf.cast({writer.text(k)}, tf.int32)"
    is_kept = f"tf.range({columns}) - tf.range({rows})[:, None] {'>=' if upper else '<='} {diagonal}"
    return f"tf.where({is_kept}, {writer.text(x)}, tf.zeros([], tf.{spec_of(x).dtype}))"


def pad(
    writer: TensorFlowWriter,
    x: Value,
    pads: _Integers,
    value: Value | float | None = None,
    axes: _Integers = None,
    *,
    mode: str = "constant",
) -> str:
    amounts = formula_list(pads)
    sizes = writer.shape(x)
    rank = len(sizes)
    pairs: list[list[Formula]] = [[0, 0] for _ in range(rank)]
    for index, axis in enumerate(constant_list(axes) or range(rank)):
        pairs[axis] = [amounts[index], amounts[index + len(amounts) // 2]]
    # The symbolic analysis has made it a condition that a reflection fits.
    can_reflect = writer.limits or all(
        int(width) < int(size) for pair, size in zip(pairs, sizes, strict=True) for width in pair
    )
    has_mode = mode == "constant" or (mode == "reflect" and can_reflect)
    require(all(isinstance(amount, str) or amount >= 0 for amount in amounts) and has_mode, "this form of Pad")
    fill = constant_list(value)[0] if isinstance(value, Value) else value
    options = {"mode": "REFLECT"} if mode == "reflect" else {"constant_values": fill or None}
    if x in writer.channels_last:
        moved_pairs = [pairs[axis] for axis in channels_last_order(rank)]
        return ChannelsLast(
            call("tf.pad", writer.channels_last_text(x), sizes_text(map(sizes_text, moved_pairs)), **options)
        )
    return call("tf.pad", writer.text(x), sizes_text(map(sizes_text, pairs)), **options)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), reshape),
    "Transpose": transpose,
    "Concat": concat,
    "Split": split,
    "Slice": take_slice,
    "Expand": expand,
    "Tile": tile,
    "ConstantOfShape": constant_of_shape,
    "Range": arange,
    "Trilu": trilu,
    "Gather": gather,
    "GatherND": gather_nd,
    "GatherElements": gather_elements,
    "Pad": pad,
}
