"""How much noise rounding can add at each operator. docs/verdicts.md states these rules."""

import functools
import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from convcheck.graph.decisions import QUANTIZERS, downstream
from convcheck.graph.model import Graph, Node, attribute, constant, name_of, reads
from convcheck.graph.narrowing import TF32_EPS, is_tf32

from .sums import SUM_OPERATORS

_FLOAT32_EPS = 2.0**-23
_BASE_NOISE = 4 * _FLOAT32_EPS
_FLIP_NOISE = 0.2
"""The noise on a requantized value, in quantization steps."""
_POOL_SIZE = 1 << 22

# These copy or choose among values that are already rounded.
_EXACT_OPERATORS = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
        *("Split", "Slice", "Pad", "Gather", "GatherElements", "GatherND", "Where", "Relu", "Clip", "Neg", "Abs"),
        *("Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "Dropout", "If", "Loop", "Scan"),
    }
)
# Implementations of these subtract numbers near 1, or fit a polynomial to an absolute error.
_ABSOLUTE_ERROR_OPERATORS = frozenset(
    {
        *("Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "LogSoftmax", "Mish", "Swish", "Elu", "Selu", "Celu"),
        *("HardSigmoid", "HardSwish", "Sin", "Cos", "LSTM", "GRU", "RNN", "ReduceLogSumExp", "AffineGrid"),
    }
)
_HALF_DTYPES = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}


def find_requantizers(graph: Graph) -> set[str]:
    """Return the ids of the integer kernels, and of the quantizers that read already quantized data.

    Any of their results may flip to the next step: one flip upstream moves later sums by part of a step, and integer
    kernels differ in how they rescale. The first quantizer of float data flips only where float rounding makes it.
    """
    quantized = downstream(graph, lambda node: node.op_type in QUANTIZERS or node.op_type == "DequantizeLinear")
    return {
        name_of(node)
        for node in graph.graph
        if node.op_type.startswith("QLinear") or (node.op_type in QUANTIZERS and reads(node)[0].name in quantized)
    }


class Noise:
    """The noise of one seeded run. Changing the order or the sizes of its random draws changes every envelope."""

    def __init__(self, seed: int, gain: float, requantizers: set[str]) -> None:
        self._gain = gain
        self._requantizers = requantizers
        self._generator = torch.Generator().manual_seed(seed)
        self.overflows: dict[str, float] = {}
        """The ids of the nodes whose results overflowed their type, with the largest magnitude of each."""

    def perturb_inputs(self, node: Node, arguments: list[Any], terms: int, dtype: ir.DataType | None) -> list[Any]:
        """Return the node's arguments with noise. `terms` is the length of its sums, and `dtype` its result's type."""
        # Noise on a sum's terms gives an error that cancellation does not shrink, as real rounding does.
        if node.op_type in SUM_OPERATORS and node.op_type != "Softmax" and _is_float(arguments[0]):
            return [self._with_relative_noise(arguments[0], _sum_noise(node, terms, dtype)), *arguments[1:]]
        # Some quantizers multiply by the scale's reciprocal.
        if node.op_type in QUANTIZERS and _is_float(arguments[0]):
            return [self._with_relative_noise(arguments[0], _BASE_NOISE), *arguments[1:]]
        if node.op_type == "GridSample":
            grid = arguments[1]
            return [arguments[0], grid + _BASE_NOISE * self._gain * self._gaussian_like(grid)]
        return arguments

    def perturb_output(self, node: Node, arguments: list[Any], y: Any, terms: int, dtype: ir.DataType | None) -> Any:
        """Return the node's result `y` with noise added, and rounded to `dtype`."""
        if node.name in self._requantizers and not _is_float(y) and y.dim():
            return self._with_flips(y)
        if node.op_type in _EXACT_OPERATORS or not _is_float(y) or y.numel() == 0:
            return y
        noisy = self._with_rounding_noise(node, y, terms, dtype)
        self._add_algorithm_noise(node, arguments, y, noisy)
        return self._round(node, y, noisy, dtype)

    def _with_rounding_noise(self, node: Node, y: Tensor, terms: int, dtype: ir.DataType | None) -> Tensor:
        """Return a copy of `y` with the relative noise of a sum, or else of a single rounding."""
        if node.op_type in SUM_OPERATORS:
            return self._with_relative_noise(y, _sum_noise(node, terms, dtype))
        # Every backend rounds a weight in the same way.
        if node.op_type == "Cast" and constant(node.inputs[0]) is not None:
            return y.clone()
        noisy = self._with_relative_noise(y, _unit_noise(dtype))
        is_inexact = y.to(_storage_dtype(dtype)) != y
        return torch.where(is_inexact, noisy, y, out=noisy)

    def _add_algorithm_noise(self, node: Node, arguments: list[Any], y: Tensor, noisy: Tensor) -> None:
        """Add to `noisy`, in place, the errors that are not relative to each element of `y`."""
        if node.op_type in _ABSOLUTE_ERROR_OPERATORS:
            noisy.add_(self._gaussian_like(y), alpha=_BASE_NOISE * self._gain)
        if node.op_type in ("Resize", "Upsample") and attribute(node, "mode", "nearest") != "nearest":
            noisy.addcmul_(_coordinate_error(arguments[0], y), self._gaussian_like(y), value=self._gain)
        if node.op_type in ("DFT", "STFT"):
            noisy.addcmul_(_fft_error(node, arguments, y), self._gaussian_like(y), value=self._gain)

    def _round(self, node: Node, y: Tensor, noisy: Tensor, dtype: ir.DataType | None) -> Tensor:
        """Round `noisy` to `dtype`, keeping it in float64. Record the node if its exact result `y` overflows."""
        storage_dtype = _storage_dtype(dtype)
        rounded = noisy if dtype == ir.DataType.DOUBLE else noisy.to(storage_dtype)
        total = rounded.sum(dtype=torch.promote_types(rounded.dtype, torch.float32))
        if math.isfinite(total):
            return noisy.copy_(rounded)
        overflowed = y.isfinite() & ~y.to(storage_dtype).isfinite()
        if dtype != ir.DataType.DOUBLE and overflowed.any():
            self.overflows[name_of(node)] = float(y[overflowed].abs().max())
        # An overflow must not widen the envelope, so such a value continues unrounded.
        unrounded = torch.where(noisy.isfinite(), noisy, y)
        return torch.where(rounded.isfinite(), rounded.double(), unrounded)

    def _with_flips(self, steps: Tensor) -> Tensor:
        """Round quantized values again, as if each had been anywhere within its step and had then moved a little."""
        offset = torch.rand(steps.shape, generator=self._generator) - 0.5
        flips = (offset + _FLIP_NOISE * self._gain * self._gaussian_like(steps)).round()
        limits = torch.iinfo(steps.dtype)
        return (steps.double() + flips).clamp(limits.min, limits.max).to(steps.dtype)

    def _with_relative_noise(self, x: Tensor, deviation: float) -> Tensor:
        return torch.addcmul(x, x, self._gaussian_like(x), value=deviation * self._gain)

    def _gaussian_like(self, like: Tensor) -> Tensor:
        """Return standard normal numbers in the shape of `like`.

        Generating them would take longer than the operators do, so they are a random slice of a fixed pool if they fit.
        """
        count = like.numel()
        if count > _POOL_SIZE // 2:
            return torch.randn(like.shape, generator=self._generator).double()
        start = int(torch.randint(_POOL_SIZE - count, (), generator=self._generator))
        return _gaussian_pool()[start : start + count].view(like.shape)


@functools.cache
def _gaussian_pool() -> Tensor:
    return torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0)).double()


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _storage_dtype(dtype: ir.DataType | None) -> torch.dtype:
    """Return the type that a result is rounded to. float64 counts as float32."""
    if dtype is None:
        return torch.float32
    return _HALF_DTYPES.get(dtype, torch.float32)


def _unit_noise(dtype: ir.DataType | None) -> float:
    """Return the relative noise of one rounding to `dtype`."""
    if dtype in _HALF_DTYPES:
        return max(_BASE_NOISE, torch.finfo(_HALF_DTYPES[dtype]).eps / 2)
    return _BASE_NOISE


def _sum_noise(node: Node, terms: int, dtype: ir.DataType | None) -> float:
    """Return the relative noise of a sum of so many terms."""
    unit = TF32_EPS / 2 if is_tf32(node) else _unit_noise(dtype)
    return max(unit, _FLOAT32_EPS * math.sqrt(terms), _FLOAT32_EPS * terms / 32)


def _fft_error(node: Node, arguments: list[Any], y: Tensor) -> Tensor:
    """Return a Fourier transform's error, which is spread evenly over each spectrum in `y`."""
    axis, length = _fft_axis_and_length(node, arguments, y)
    is_power_of_two = length & (length - 1) == 0
    # Other lengths need angles that grow with the length.
    growth = length.bit_length() if is_power_of_two else length
    rms = y.square().mean((axis, -1), keepdim=True).sqrt()
    return _FLOAT32_EPS * growth * rms


def _fft_axis_and_length(node: Node, arguments: list[Any], y: Tensor) -> tuple[int, int]:
    """Return the frequency axis of `y`, and the length of the transform."""
    # Absent optional inputs are None.
    padded = [*arguments, None, None]
    if node.op_type == "STFT":
        step, window, length = padded[1:4]
        if not length:
            length = step if window is None else len(window)
        return 2, int(length or 1)
    if len(arguments) > 2:
        axis = arguments[2]
    else:
        is_before_opset_20 = node.graph is not None and node.graph.opset_imports.get("", 20) < 20
        axis = attribute(node, "axis", 1 if is_before_opset_20 else -2)
    length = padded[1] or max(arguments[0].shape[axis], y.shape[axis])
    return axis, int(length or 1)


def _coordinate_error(x: Tensor, y: Tensor) -> Tensor:
    """Return the error of resizing `x` to `y`: the slope of `y` times the error of a float32 source coordinate."""
    error = torch.zeros_like(y)
    for axis, (old_size, new_size) in enumerate(zip(x.shape, y.shape, strict=True)):
        if old_size != new_size and new_size > 1:
            first = y.narrow(axis, 0, 1)
            last = y.narrow(axis, new_size - 1, 1)
            differences = y.diff(dim=axis, prepend=first, append=last).abs()
            slope = differences.narrow(axis, 0, new_size).maximum(differences.narrow(axis, 1, new_size))
            error += _FLOAT32_EPS * max(old_size, new_size) * slope
    return error.nan_to_num_(0, 0, 0)
