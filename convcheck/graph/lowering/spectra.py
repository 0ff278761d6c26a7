"""Forward Fourier transforms as a product with a matrix. A last axis of two holds a complex number."""

import numpy as np
import onnx_ir as ir

from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, known, shape
from convcheck.graph.model import Value

_LONGEST = 4096


def dft(
    write: Rewriter,
    x: Value,
    length: Value | None = None,
    along: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """The axis is an attribute before opset 20, and an input from then on."""
    if inverse:
        raise Declined
    if axis is None:
        axis = known(along).item() if along is not None else -2 if write.opset >= 20 else 1
    axis %= len(shape(x))
    count = shape(x)[axis] if length is None else known(length).item()
    return _transformed(write, x, axis, count, onesided)


def stft(
    write: Rewriter,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    (batch, duration, *parts), stride = shape(x), known(step).item()
    count = known(length).item() if length is not None else stride if window is None else shape(window)[0]
    places = np.arange(0, duration - count + 1, stride)[:, None] + np.arange(count)
    frames = write.take(write.reshape(x, batch, duration, *(parts or [1])), places, 1)
    if window is not None:
        frames = write("Mul", frames, write.reshape(window, count, 1))
    return _transformed(write, frames, 2, count, onesided)


def _transformed(write: Rewriter, x: Value, axis: int, count: int, onesided: int) -> Value:
    """In float64, since the rounding of one long sum is beyond that of a fast transform."""
    if count > _LONGEST:
        raise Declined
    sizes = shape(x)
    used, bins, parts = min(count, sizes[axis]), count // 2 + 1 if onesided else count, sizes[-1]
    angles = -2 * np.pi / count * (np.outer(np.arange(used), np.arange(bins)) % count)
    rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]])[:parts]
    matrix = rotations.transpose(2, 0, 3, 1).reshape(used * parts, bins * 2)

    others = [other for other in range(len(sizes) - 1) if other != axis]
    order = [*others, axis, len(sizes) - 1]
    rows = write("Transpose", x if used == sizes[axis] else write.take(x, np.arange(used), axis), perm=order)
    y = write("MatMul", write.cast(write.reshape(rows, -1, used * parts), ir.DataType.DOUBLE), matrix)
    y = write.reshape(write.cast(y, x.dtype), *(sizes[other] for other in others), bins, 2)
    return write("Transpose", y, perm=np.argsort(order).tolist())


REWRITES: dict[str, Rewrite] = {"DFT": dft, "STFT": stft}
