"""The values that a quantized tensor can take."""

import dataclasses
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from convcheck.errors import Unsupported
from convcheck.graph.model import Node, Value, attribute, constant
from convcheck.tensors import Array

_LIMITS_OF_SEVEN_BITS = (63, 64, 127)


@dataclass(frozen=True, eq=False)
class Grid:
    """The values `(step - zero) * scale`, for each step from `low` to `high`. The arrays broadcast to the tensor."""

    scale: Array
    zero: Array
    low: int
    high: int

    @classmethod
    def of(cls, scale: Array, zero: Array | None, dtype: np.dtype[np.generic]) -> "Grid":
        """Raise `Unsupported` if `dtype` is no integer type."""
        if "int" not in dtype.name:
            raise Unsupported(f"it quantizes to {dtype.name}, and only whole numbers are understood")
        limits = ml_dtypes.iinfo(dtype)
        zero = np.zeros(()) if zero is None else zero.astype(np.float64)
        return cls(scale.astype(np.float64), zero, int(limits.min), int(limits.max))

    @property
    def bottom(self) -> Array:
        return np.asarray(np.minimum(self.real(np.array(self.low)), self.real(np.array(self.high))))

    @property
    def top(self) -> Array:
        return np.asarray(np.maximum(self.real(np.array(self.low)), self.real(np.array(self.high))))

    @property
    def is_symmetric(self) -> bool:
        return bool((np.abs(self.zero - (self.low + self.high) / 2) < 1).all())

    def real(self, steps: Array) -> Array:
        return np.asarray((steps.astype(np.float64) - self.zero) * self.scale)

    def steps(self, values: Array) -> Array:
        """Quantize. The result holds whole numbers, as floats."""
        shape = np.broadcast_shapes(values.shape, self.scale.shape)
        ratios = np.divide(values, self.scale, out=np.zeros(shape), where=self.scale != 0)
        return np.asarray(np.clip(np.rint(ratios + self.zero), self.low, self.high))

    def rounded(self, values: Array) -> Array:
        return self.real(self.steps(values))

    def covering(self, bottom: Array, top: Array) -> "Grid":
        """Make the finest grid of this type and symmetry that holds the range, and 0."""
        bottom, top = np.minimum(bottom, 0), np.maximum(top, 0)
        if self.is_symmetric:
            scale = np.maximum(-bottom, top) / ((self.high - self.low) // 2)
            return dataclasses.replace(self, scale=np.where(scale > 0, scale, 1.0))
        scale = np.where(top > bottom, (top - bottom) / (self.high - self.low), 1.0)
        return dataclasses.replace(self, scale=scale, zero=np.asarray(self.low - np.rint(bottom / scale)))

    def shared_axes(self, rank: int) -> tuple[int, ...]:
        """List the axes of a tensor along which its scale stays the same."""
        shape = (1,) * (rank - self.scale.ndim) + self.scale.shape
        return tuple(axis for axis, size in enumerate(shape) if size == 1)

    def as_used_by(self, steps: Array) -> "Grid":
        """Quantizers give a channel of zeros the scale 1, which is no step that anything was rounded by."""
        grid = self._with_limits_of(steps)
        if not (self.scale == 1).any():
            return grid
        is_empty = (self.real(steps) == 0).all(self.shared_axes(steps.ndim), keepdims=True)
        return dataclasses.replace(grid, scale=np.where((self.scale == 1) & is_empty, 0, self.scale))

    def _with_limits_of(self, steps: Array) -> "Grid":
        """Narrow the limits to those of a quantizer that leaves out the lowest step, or the highest bit."""
        lowest, highest = (int(function(steps.astype(np.int64), initial=0)) for function in (np.min, np.max))
        largest = max(-lowest, highest)
        if self.high - self.low == 255 and largest in _LIMITS_OF_SEVEN_BITS:
            return dataclasses.replace(self, low=max(self.low, -largest), high=largest)
        return dataclasses.replace(self, low=lowest) if lowest == self.low + 1 else self


def along(values: Array, shape: tuple[int, ...], axis: int, block_size: int = 0) -> Array:
    """Shape the scales or zero points of a tensor, an axis or its blocks so that they broadcast to `shape`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return np.repeat(values, block_size, axis).take(range(shape[axis]), axis)
    if values.ndim == 1:
        return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return values


def zero_point_of(node: Node) -> Value | None:
    """Get the zero point of a QuantizeLinear or a DequantizeLinear."""
    return node.inputs[2] if len(node.inputs) > 2 else None


def grid_of(node: Node) -> Grid | None:
    """Read the grid of a QuantizeLinear or a DequantizeLinear. Return None if it is computed as the graph runs."""
    scale, zero = constant(node.inputs[1]), constant(zero_point_of(node))
    steps = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    data = node.inputs[0]
    if scale is None or steps is None or data is None or (zero is None and zero_point_of(node) is not None):
        return None
    if scale.size > 1 and data.shape is None:
        raise Unsupported(f"the rank of '{data.name}', which has a scale for each channel, is not known")
    shape = tuple(size if isinstance(size, int) else 1 for size in data.shape or ())
    placing = (shape, attribute(node, "axis", 1), attribute(node, "block_size", 0))
    dtype = np.dtype(np.uint8) if steps.dtype is None else steps.dtype.numpy()
    if zero is None:
        return Grid.of(along(scale, *placing), None, dtype)
    return Grid.of(along(scale, *placing), along(zero, *placing), zero.dtype)
