"""Operators that are one of torch's own functions, methods or subscripts."""

import functools
import math
from typing import Any

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Node, Value, constant, is_used, spec_of

from ..arrays import DTYPES
from ..binding import Unwrapped
from ..operators import activation, arithmetic, control, convolution, indexing, layout, reduction
from ..writer import TorchWriter, is_floating, rank_of

_TO_THE_END = 2**31 - 1


def binary(symbol: str, write: TorchWriter, node: Node, a: Value, b: Value) -> str | None:
    if symbol in ("/", "**") and not (is_floating(a) and a.dtype == b.dtype):
        return None
    return f" {symbol} ".join(write.operands(a, b))


def where(write: TorchWriter, node: Node, condition: Value, a: Value, b: Value) -> str:
    return call("torch.where", write.text(condition), *write.operands(a, b))


def clip(write: TorchWriter, node: Node, x: Value, min: Any = None, max: Any = None) -> str:
    if (min, max) == (0, 6) and is_floating(x):
        return f"F.relu6({write.text(x)})"
    bounds = [f"{name}={write.argument(bound)}" for name, bound in (("min", min), ("max", max)) if bound is not None]
    return call("torch.clamp", write.text(x), *bounds) if bounds else write.text(x)


def hard_sigmoid(write: TorchWriter, node: Node, x: Value, *, alpha: float) -> str | None:
    return f"F.hardsigmoid({write.text(x)})" if math.isclose(alpha, 1 / 6, rel_tol=1e-7) else None


def gelu(write: TorchWriter, node: Node, x: Value, *, approximate: str | None = None) -> str:
    return call("F.gelu", write.text(x), approximate=approximate)


def dropout(write: TorchWriter, node: Node, x: Value, ratio: Any = 0, training: Any = False) -> list[str] | None:
    return None if training is not False or any(map(is_used, node.outputs[1:])) else [write.text(x)]


def cast(write: TorchWriter, node: Node, x: Value, *, to: Any) -> str:
    return write.text(x) if x.dtype is not None and DTYPES[x.dtype] == to else f"{write.text(x)}.to({to})"


def reshape(write: TorchWriter, node: Node, x: Value, shape: Any, *, allowzero: bool = False) -> str | None:
    if (sizes := write.items(shape)) is None:
        return None
    sizes = [f"{write.text(x)}.shape[{n}]" if size == "0" and not allowzero else size for n, size in enumerate(sizes)]
    return call(f"{write.text(x)}.reshape", *sizes or ["()"])


def flatten(write: TorchWriter, node: Node, x: Value) -> str | None:
    return f"{write.text(x)}.flatten(1)" if rank_of(x) >= 2 else None


def transpose(write: TorchWriter, node: Node, x: Value, *, perm: list[int]) -> str:
    moved = [str(axis) for axis, source in enumerate(perm) if axis != source]
    if len(moved) in (0, 2):
        return call(f"{write.text(x)}.transpose", *moved) if moved else write.text(x)
    return call(f"{write.text(x)}.permute", *map(str, perm))


def squeeze(method: str, write: TorchWriter, node: Node, x: Value, axes: Any) -> str | None:
    if not isinstance(axes, list) or not axes or (len(axes) > 1 and min(axes) < 0):
        return None
    return write.text(x) + "".join(f".{method}({axis})" for axis in sorted(axes, reverse=method == "squeeze"))


def concat(write: TorchWriter, node: Node, *xs: Value, axis: int) -> str:
    return call("torch.cat", f"[{', '.join(map(write.text, xs))}]", dim=axis)


def split(write: TorchWriter, node: Node, x: Value, split: Any, *, axis: int = 0, outputs: int) -> list[str] | None:
    if not isinstance(split, list) or not split:
        return None
    return write.body.unpack(call(f"{write.text(x)}.split", literal(split), dim=axis), [""] * outputs, is_all=True)


def split_to_sequence(write: TorchWriter, node: Node, x: Value, split: Value, *, axis: int = 0) -> str | None:
    sizes = constant(split)
    return None if sizes is None else f"list({call(f'{write.text(x)}.split', literal(sizes.tolist()), dim=axis)})"


def extreme(function: str, write: TorchWriter, node: Node, a: Value, b: Value) -> str:
    return call(function, write.text(a), write.text(b))


def arange(write: TorchWriter, node: Node, start: Value, limit: Value, delta: Value) -> str | None:
    first, step, stop = constant(start), constant(delta), write.items(Unwrapped(limit, int, False))
    is_count = (
        first is not None and step is not None and (first.item(), step.item(), first.dtype.name) == (0, 1, "int64")
    )
    return f"torch.arange({stop[0]})" if is_count and stop and stop[0].isidentifier() else None


def _subscript(x: str, parts: dict[int, str]) -> str | None:
    if max(parts) < 0:
        return f"{x}[..., {', '.join(parts.get(axis, ':') for axis in range(min(parts), 0))}]"
    return None if min(parts) < 0 else f"{x}[{', '.join(parts.get(axis, ':') for axis in range(max(parts) + 1))}]"


def take_slice(
    write: TorchWriter, node: Node, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> str | None:
    firsts, lasts = write.items(starts), write.items(ends)
    if not firsts or not lasts or not all(isinstance(given or [], list) for given in (axes, steps)):
        return None
    if min(steps or [1]) < 1:
        return None
    parts = {}
    for n, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        bounds = ["" if first == "0" else first, "" if last.isdigit() and int(last) >= _TO_THE_END else last]
        parts[axes[n] if axes else n] = ":".join([*bounds, str(steps[n])] if steps and steps[n] > 1 else bounds)
    return write.text(x) if set(parts.values()) == {":"} else _subscript(write.text(x), parts)


def gather(write: TorchWriter, node: Node, x: Value, indices: Value, *, axis: int = 0) -> str | None:
    index = constant(indices)
    return _subscript(
        write.text(x), {axis: str(index) if index is not None and not index.ndim else write.text(indices)}
    )


def pad(write: TorchWriter, node: Node, x: Value, pads: Any, value: Any = None, axes: Any = None) -> str | None:
    if not isinstance(pads, list) or min(pads, default=-1) < 0 or axes is not None:
        return None
    return padded(write.text(x), pads, value and write.argument(value))


def padded(x: str, pads: list[int], value: str | None = None) -> str:
    """`pads` is in ONNX's order, for the last axes."""
    half = len(pads) // 2
    amounts = [amount for pair in reversed(list(zip(pads[:half], pads[half:], strict=True))) for amount in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return call("F.pad", x, literal(tuple(amounts)), *[f"value={value}"] * bool(value)) if amounts else x


def reduce(
    method: str,
    write: TorchWriter,
    node: Node,
    x: Value,
    axes: Any,
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> str | None:
    if not isinstance(axes, list) or not axes or not is_floating(x) or 0 in (spec_of(x).shape or ()):
        return None
    dim = axes[0] if len(axes) == 1 else tuple(axes)
    return call(f"{write.text(x)}.{method}", dim=dim, keepdim=keepdims or None)


def global_average_pool(write: TorchWriter, node: Node, x: Value) -> str | None:
    return f"F.adaptive_avg_pool{rank_of(x) - 2}d({write.text(x)}, 1)" if rank_of(x) in (3, 4, 5) else None


_SYMBOLS = {
    arithmetic.add: "+",
    arithmetic.sub: "-",
    arithmetic.mul: "*",
    arithmetic.div: "/",
    arithmetic.power: "**",
    arithmetic.equal: "==",
    arithmetic.less: "<",
    arithmetic.greater: ">",
    arithmetic.less_or_equal: "<=",
    arithmetic.greater_or_equal: ">=",
}
IDIOMS: dict[Any, Any] = {
    **{function: functools.partial(binary, symbol) for function, symbol in _SYMBOLS.items()},
    arithmetic.where: where,
    arithmetic.clip: clip,
    arithmetic.cast: cast,
    activation.hard_sigmoid: hard_sigmoid,
    activation.gelu: gelu,
    activation.dropout: dropout,
    layout.reshape: reshape,
    layout.flatten: flatten,
    layout.transpose: transpose,
    layout.squeeze: functools.partial(squeeze, "squeeze"),
    layout.unsqueeze: functools.partial(squeeze, "unsqueeze"),
    layout.concat: concat,
    layout.split_up: split,
    layout.take_slice: take_slice,
    layout.pad: pad,
    layout.arange: arange,
    control.split_to_sequence: split_to_sequence,
    arithmetic.maximum: functools.partial(extreme, "torch.maximum"),
    arithmetic.minimum: functools.partial(extreme, "torch.minimum"),
    indexing.gather: gather,
    reduction.reduce_mean: functools.partial(reduce, "mean"),
    reduction.reduce_sum: functools.partial(reduce, "sum"),
    reduction.reduce_max: functools.partial(reduce, "amax"),
    reduction.reduce_min: functools.partial(reduce, "amin"),
    convolution.global_average_pool: global_average_pool,
}
