"""Rewrite rules that fold constants and keep feature maps in NHWC, using only Relax's operators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from convcheck.tensors import Array

from .emitter import Emitter
from .sizes import are_equal, is_one, is_static
from .values import KERNEL_DTYPES, LazyTensor, Operation, integers, nhwc_order
from .written.concatenation import concatenate, copy

_ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "where", "clip", "astype", "negative"),
    *("abs", "sqrt", "rsqrt", "exp", "log", "erf", "tanh", "sigmoid", "round", "floor", "ceil", "isnan", "square"),
    *("less", "greater", "equal", "less_equal", "greater_equal", "logical_and", "logical_or", "logical_not"),
    *("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.leakyrelu", "nn.softplus"),
)
# TVM's importers apply these to weights. Its FoldConstant pass would compile a kernel for each call.
_FOLDED_WITH_NUMPY: dict[str, Callable[..., Any]] = {
    "isnan": np.isnan,
    "where": np.where,
    "multiply": np.multiply,
    "add": np.add,
    "less": np.less,
}


def _elementwise(emitter: Emitter, op: Operation, *operands: Any) -> LazyTensor | None:
    """Fold the operator if possible. Otherwise compute it in NHWC if a full-rank operand prefers that."""
    arrays = [x.array if isinstance(x, LazyTensor) else None for x in operands]
    if op.name in _FOLDED_WITH_NUMPY and all(array is not None for array in arrays):
        return op.result(array=np.asarray(_FOLDED_WITH_NUMPY[op.name](*arrays)))
    if op.name in ("add", "multiply"):
        folded = _fold_into_convolution(emitter, op, operands[0], arrays[1])
        if folded is not None:
            return folded

    rank = len(op.shape)
    tensors = [x for x in operands if isinstance(x, LazyTensor)]
    is_nhwc = any(x.prefers_nhwc and len(x.shape) == rank for x in tensors)
    # Only a LazyTensor can change its layout. The bounds of a clip are scalars, which need not.
    if is_nhwc and len(tensors) < len(operands) and op.name != "clip":
        return None
    arguments = []
    for x in operands:
        if is_nhwc and _is_gate(emitter, x, op):
            shape = [x.shape[axis] for axis in nhwc_order(rank)]
            arguments.append(emitter.call_written(copy, [emitter.nhwc(x)], shape, fuses=False))
        elif is_nhwc and isinstance(x, LazyTensor):
            arguments.append(emitter.nhwc(x, rank))
        else:
            arguments.append(emitter.expression(x))

    exponent = _small_exponent(arrays[1]) if op.name == "power" else None
    if exponent is not None and are_equal(operands[0].shape, op.shape):
        y = arguments[0]
        for _ in range(exponent - 1):
            y = emitter.emit(relax.op.multiply(y, arguments[0]))
    else:
        y = emitter.emit_like(op.call, arguments)
    return op.result(nhwc=y) if is_nhwc else op.result(original=y)


def _is_gate(emitter: Emitter, x: Any, op: Operation) -> bool:
    """Tell whether an operand is computed for each channel, and then spread over a feature map.

    Unless it is copied first, TVM fuses its kernel with the operator, and computes its activation for every pixel.
    """
    if not isinstance(x, LazyTensor) or x.array is not None or len(x.shape) != len(op.shape):
        return False
    return emitter.processor.writes_loops and all(map(is_one, x.shape[2:])) and not all(map(is_one, op.shape[2:]))


def _small_exponent(array: Array | None) -> int | None:
    """Return the exponent of a square or a cube, and None for any other power."""
    if array is None or array.size != 1 or array.item() not in (2, 3):
        return None
    return int(array.item())


def _fold_into_convolution(emitter: Emitter, op: Operation, x: LazyTensor, constant: Array | None) -> LazyTensor | None:
    """Fold an addition or a multiplication by a per-channel constant into the convolution that computes `x`."""
    if x.convolution is None or constant is None or not op.is_only_user or not are_equal(x.shape, op.shape):
        return None
    broadcast_shape = (1,) * (len(x.shape) - constant.ndim) + constant.shape
    if constant.size != broadcast_shape[1] or not np.isfinite(constant).all():
        return None
    per_channel = np.broadcast_to(constant.ravel().astype(np.float64), x.shape[1])
    if op.name == "add":
        return op.result(convolution=x.convolution.shifted(per_channel, emitter.label))
    return op.result(convolution=x.convolution.scaled(per_channel, emitter.label))


def _batch_norm(emitter: Emitter, op: Operation, x: LazyTensor, *weights: LazyTensor) -> list[LazyTensor] | None:
    """Fold an inference BatchNorm into the convolution before it, or else emit it as elementwise operators."""
    attrs = op.attrs
    if attrs.training or not (attrs.center and attrs.scale) or attrs.axis != 1 or x.dtype not in KERNEL_DTYPES:
        return None
    if any(weight.array is None for weight in weights):
        return None
    scale, bias, mean, variance = (np.asarray(weight.array, np.float64) for weight in weights)
    running_statistics = weights[2:]
    factor = scale / np.sqrt(variance + attrs.epsilon)

    if x.convolution is not None and op.is_only_user and np.isfinite(factor).all():
        convolution = x.convolution.scaled(factor, emitter.label).shifted(bias - mean * factor)
        return [op.result(convolution=convolution), *running_statistics]

    if x.prefers_nhwc:
        y = emitter.nhwc(x)
        channel_shape = [-1]
    else:
        y = emitter.original(x)
        channel_shape = [-1] + [1] * (len(x.shape) - 2)
    for operator, array in ((relax.op.subtract, mean), (relax.op.multiply, factor), (relax.op.add, bias)):
        constant = emitter.constant(array.astype(x.dtype).reshape(channel_shape))
        y = emitter.emit(operator(y, constant))
    result = op.result(nhwc=y) if x.prefers_nhwc else op.result(original=y)
    return [result, *running_statistics]


def _pad(emitter: Emitter, op: Operation, x: LazyTensor) -> LazyTensor | None:
    """Defer zero padding of the spatial axes, so that a convolution can absorb it."""
    widths = integers(op.attrs.pad_width)
    pads_with_zeros = op.attrs.pad_mode == "constant" and not op.attrs.pad_value
    batch_and_channel_widths = widths[:4]
    spatial_widths = widths[4:]
    if not pads_with_zeros or any(batch_and_channel_widths) or not spatial_widths or min(widths) < 0:
        return None
    return op.result(padding=(x, spatial_widths[0::2] + spatial_widths[1::2]))


def _permute_dims(emitter: Emitter, op: Operation, x: LazyTensor) -> LazyTensor:
    """Defer a transpose, so that it can merge with another one or cancel against a layout change."""
    rank = len(x.shape)
    order = [axis % rank for axis in integers(op.attrs.axes or reversed(range(rank)))]
    if x.array is not None:
        return op.result(array=x.array.transpose(order))
    if x.transpose is not None:
        x, earlier_order = x.transpose
        order = [earlier_order[axis] for axis in order]
    if rank > 3 and not x.prefers_nhwc:
        is_nhwc_to_nchw = [order[axis] for axis in nhwc_order(rank)] == list(range(rank))
        if is_nhwc_to_nchw:
            return op.result(transpose=(x, order), nhwc=emitter.original(x))
    return op.result(transpose=(x, order))


def _reshape(emitter: Emitter, op: Operation, x: LazyTensor, *_: Any) -> LazyTensor | None:
    """Fold a reshape of a constant, and drop one that changes nothing."""
    if x.array is not None and is_static(*op.shape):
        return op.result(array=x.array.reshape(op.shape))
    return x if are_equal(x.shape, op.shape) else None


def _broadcast_to(emitter: Emitter, op: Operation, x: LazyTensor, *_: Any) -> LazyTensor | None:
    """Keep the layout through a broadcast that only gives symbolic sizes other formulas."""
    if is_static(*op.shape) or list(map(is_one, x.shape)) != list(map(is_one, op.shape)):
        return None
    return emitter.retyped(x, op.shape)


def _take(emitter: Emitter, op: Operation, x: LazyTensor, indices: Any) -> LazyTensor | None:
    """Fold a gather from a constant at constant indices."""
    if x.array is None or getattr(indices, "array", None) is None or op.attrs.mode != "wrap":
        return None
    return op.result(array=np.asarray(x.array.take(indices.array, op.attrs.axis, mode="wrap")))


def _concat(emitter: Emitter, op: Operation, tensors: Any) -> LazyTensor | None:
    """Concatenate in NHWC if any operand prefers that."""
    if not isinstance(tensors, list) or op.attrs.axis is None or not any(x.prefers_nhwc for x in tensors):
        return None
    rank = len(op.shape)
    axis = nhwc_order(rank).index(op.attrs.axis % rank)
    operands = [emitter.nhwc(x) for x in tensors]
    if axis == rank - 1 and emitter.processor.writes_loops and is_static(op.shape[1]) and op.dtype in KERNEL_DTYPES:
        shape = [op.shape[axis] for axis in nhwc_order(rank)]
        return op.result(nhwc=emitter.call_written(concatenate, operands, shape, emitter.processor.lanes(op.dtype)))
    return op.result(nhwc=emitter.emit(relax.op.concat(operands, axis)))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    "nn.batch_norm": _batch_norm,
    "nn.pad": _pad,
    "permute_dims": _permute_dims,
    "reshape": _reshape,
    "expand_dims": _reshape,
    "squeeze": _reshape,
    "broadcast_to": _broadcast_to,
    "take": _take,
    "concat": _concat,
}
