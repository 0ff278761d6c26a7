"""Rewrites of the forward DFT and STFT into a product with the DFT matrix.

ONNX stores a complex number as a last axis of size 2.
"""

import numpy as np
import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_shape, static_value
from convcheck.graph.model import Value
from convcheck.tensors import Array

_LONGEST_TRANSFORM = 4096
_FIRST_OPSET_WITH_AXIS_INPUT = 20


def dft(
    write: Rewriter,
    x: Value,
    length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """Rewrite a forward DFT. The axis is an attribute before opset 20, and an input from then on."""
    if inverse:
        raise Declined
    if axis is None and axis_input is not None:
        axis = int(static_value(axis_input).item())
    if axis is None:
        axis = -2 if write.opset >= _FIRST_OPSET_WITH_AXIS_INPUT else 1
    shape = static_shape(x)
    axis %= len(shape)
    dft_length = shape[axis] if length is None else static_value(length).item()
    return _transform(write, x, axis, dft_length, onesided)


def stft(
    write: Rewriter,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    """Rewrite an STFT: gather the frames, apply the window, and transform each frame."""
    batch, duration, *components = static_shape(x)
    stride = static_value(step).item()
    if length is not None:
        frame_length = static_value(length).item()
    elif window is not None:
        frame_length = static_shape(window)[0]
    else:
        frame_length = stride
    starts = np.arange(0, duration - frame_length + 1, stride)
    signal = write.reshape(x, batch, duration, *(components or [1]))
    frames = write.take(signal, starts[:, None] + np.arange(frame_length), 1)
    if window is not None:
        frames = write("Mul", frames, write.reshape(window, frame_length, 1))
    return _transform(write, frames, 2, frame_length, onesided)


def _transform(write: Rewriter, x: Value, axis: int, length: int, onesided: int) -> Value:
    """Multiply `x` by the DFT matrix along `axis`, in float64, because one long sum rounds worse than an FFT does."""
    if length > _LONGEST_TRANSFORM:
        raise Declined
    shape = static_shape(x)
    points = min(length, shape[axis])
    components = shape[-1]
    bins = length // 2 + 1 if onesided else length
    matrix = _dft_matrix(length, points, bins, components)

    if points < shape[axis]:
        x = write.take(x, np.arange(points), axis)
    batch_axes = [other for other in range(len(shape) - 1) if other != axis]
    order = [*batch_axes, axis, len(shape) - 1]
    rows = write.reshape(write("Transpose", x, perm=order), -1, points * components)
    y = write("MatMul", write.cast(rows, ir.DataType.DOUBLE), matrix)
    batch_shape = [shape[other] for other in batch_axes]
    y = write.reshape(write.cast(y, x.dtype), *batch_shape, bins, 2)
    return write("Transpose", y, perm=np.argsort(order).tolist())


def _dft_matrix(length: int, points: int, bins: int, components: int) -> Array:
    """Build the real matrix that maps `points` numbers to `bins` complex ones. Real input has 1 component, not 2."""
    angles = -2 * np.pi / length * (np.outer(np.arange(points), np.arange(bins)) % length)
    rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]])[:components]
    return rotations.transpose(2, 0, 3, 1).reshape(points * components, bins * 2)


REWRITES: dict[str, Rewrite] = {"DFT": dft, "STFT": stft}
