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
from convcheck.graph.precision import SUMS

E = 2.0**-23
_POOL = 1 << 22
_FLIP_NOISE = 0.2
"""In quantization steps."""

# These copy or choose among values that are already rounded.
_EXACT = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
        *("Split", "Slice", "Pad", "Gather", "GatherElements", "GatherND", "Where", "Relu", "Clip", "Neg", "Abs"),
        *("Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "Dropout", "If", "Loop", "Scan"),
    }
)
# Implementations of these subtract numbers near 1, or fit a polynomial to an absolute error.
_ABSOLUTE = frozenset(
    {
        *("Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "LogSoftmax", "Mish", "Swish", "Elu", "Selu", "Celu"),
        *("HardSigmoid", "HardSwish", "Sin", "Cos", "LSTM", "GRU", "RNN", "ReduceLogSumExp", "AffineGrid"),
    }
)
_SUMS = SUMS | {"Sum", "Mean", "Col2Im", "Det"}
_NARROW = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}


def unsteady_quantizers(graph: Graph) -> set[str]:
    """The ids of the quantizers that may flip anywhere.

    One flip upstream moves later sums by part of a step, and integer kernels rescale in ways of their own. Only the
    first quantizer of float data flips no more than float rounding makes it.
    """
    reached = downstream(graph, lambda node: node.op_type in QUANTIZERS or node.op_type == "DequantizeLinear")
    return {
        name_of(node)
        for node in graph.graph
        if node.op_type.startswith("QLinear") or (node.op_type in QUANTIZERS and reads(node)[0].name in reached)
    }


def count_terms(node: Node, arguments: list[Any], result: Any) -> int:
    """The length of the sums in `node`."""
    if node.op_type not in _SUMS:
        return 1
    x: Tensor = arguments[0]
    match node.op_type:
        case "MatMul" | "Det":
            return x.shape[-1]
        case "Gemm":
            return int(arguments[1].shape[attribute(node, "transB", 0)])
        case "Conv":
            return math.prod(arguments[1].shape[1:])
        case "ConvTranspose":
            return int(x.shape[1] // attribute(node, "group", 1) * math.prod(arguments[1].shape[2:]))
        case "Einsum":
            return _einsum_terms(attribute(node, "equation"), arguments)
        case "LSTM" | "GRU" | "RNN":
            return int(x.shape[-1] + arguments[2].shape[-1])
        case "AveragePool" | "LpPool":
            return math.prod(attribute(node, "kernel_shape"))
        case "Softmax" | "LogSoftmax" | "LpNormalization" if "axis" not in node.attributes:
            return x.shape[-1]
        case "Softmax" | "LogSoftmax" | "LpNormalization":
            return int(x.shape[attribute(node, "axis")])
        case "CumSum":
            return int(x.shape[arguments[1]])
        case "LayerNormalization" | "RMSNormalization":
            return math.prod(x.shape[attribute(node, "axis", -1) :])
        case "InstanceNormalization":
            return math.prod(x.shape[2:])
        case "GroupNormalization":
            return int(math.prod(x.shape[1:]) // attribute(node, "num_groups"))
        case "MeanVarianceNormalization":
            return math.prod(x.shape[axis] for axis in attribute(node, "axes", (0, 2, 3)))
        case "BatchNormalization" if attribute(node, "training_mode"):
            return x.numel() // x.shape[1]
    return x.numel() // max(int(result.numel()), 1)


def _einsum_terms(equation: str, operands: list[Tensor]) -> int:
    left, arrow, right = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(left.split(","), operands, strict=True):
        front, _, back = letters.partition("...")
        sizes |= zip(front, operand.shape, strict=False)
        sizes |= zip(reversed(back), reversed(operand.shape), strict=False)
    return math.prod(
        size for letter, size in sizes.items() if (letter not in right if arrow else left.count(letter) > 1)
    )


class Noise:
    """One seeded run's noise."""

    def __init__(self, seed: int, gain: float, unsteady: set[str]) -> None:
        self._gain, self._unsteady = gain, unsteady
        self._generator = torch.Generator().manual_seed(seed)
        self.overflows: dict[str, float] = {}

    def before(self, node: Node, arguments: list[Any], terms: int, dtype: ir.DataType | None) -> list[Any]:
        """Noise on a sum's terms gives an error that cancellation does not shrink, as real rounding does."""
        if node.op_type in _SUMS and node.op_type != "Softmax" and _is_float(x := arguments[0]):
            return [self._shaken(x, _sum_noise(node, terms, dtype)), *arguments[1:]]
        if node.op_type in QUANTIZERS and _is_float(x := arguments[0]):  # Some multiply by the scale's reciprocal.
            return [self._shaken(x, 4 * E), *arguments[1:]]
        if node.op_type == "GridSample":
            return [arguments[0], arguments[1] + 4 * E * self._gain * self._draw(arguments[1])]
        return arguments

    def after(self, node: Node, arguments: list[Any], y: Any, terms: int, dtype: ir.DataType | None) -> Any:
        if node.name in self._unsteady and not _is_float(y) and y.dim():
            return self._flipped(y)
        if node.op_type in _EXACT or not _is_float(y) or y.numel() == 0:
            return y
        held_as = _NARROW.get(dtype, torch.float32)  # type: ignore[arg-type]
        if node.op_type in _SUMS:
            noisy = self._shaken(y, _sum_noise(node, terms, dtype))
        elif node.op_type == "Cast" and constant(node.inputs[0]) is not None:  # All round a weight alike.
            noisy = y.clone()
        else:
            noisy = self._shaken(y, _unit(dtype))
            torch.where(y.to(held_as) != y, noisy, y, out=noisy)
        if node.op_type in _ABSOLUTE:
            noisy.add_(self._draw(y), alpha=4 * E * self._gain)
        if node.op_type in ("Resize", "Upsample") and attribute(node, "mode", "nearest") != "nearest":
            noisy.addcmul_(_coordinate_error(arguments[0], y), self._draw(y), value=self._gain)
        if node.op_type in ("DFT", "STFT"):
            noisy.addcmul_(_transform_error(node, arguments, y), self._draw(y), value=self._gain)
        rounded = noisy if dtype == ir.DataType.DOUBLE else noisy.to(held_as)
        if math.isfinite(rounded.sum(dtype=torch.promote_types(rounded.dtype, torch.float32))):
            return noisy.copy_(rounded)
        # An overflow must not widen the envelope, so the value goes on as if the range had held it.
        lost = y.isfinite() & ~y.to(held_as).isfinite()
        if dtype != ir.DataType.DOUBLE and lost.any():
            self.overflows[name_of(node)] = float(y[lost].abs().max())
        return torch.where(rounded.isfinite(), rounded.double(), torch.where(noisy.isfinite(), noisy, y))

    def _flipped(self, steps: Tensor) -> Tensor:
        """As if each value had lain anywhere within its step, and had moved a little before it was rounded."""
        place = torch.rand(steps.shape, generator=self._generator) - 0.5
        limits = torch.iinfo(steps.dtype)
        moved = steps.double() + (place + _FLIP_NOISE * self._gain * self._draw(steps)).round()
        return moved.clamp(limits.min, limits.max).to(steps.dtype)

    def _shaken(self, x: Tensor, share: float) -> Tensor:
        return torch.addcmul(x, x, self._draw(x), value=share * self._gain)

    def _draw(self, like: Tensor) -> Tensor:
        """Drawing afresh would take longer than the operators do, so it takes a random stretch of a fixed pool."""
        count = like.numel()
        if count > _POOL // 2:
            return torch.randn(like.shape, generator=self._generator).double()
        start = int(torch.randint(_POOL - count, (), generator=self._generator))
        return _pool()[start : start + count].view(like.shape)


@functools.cache
def _pool() -> Tensor:
    return torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).double()


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _unit(dtype: ir.DataType | None) -> float:
    return max(4 * E, torch.finfo(_NARROW[dtype]).eps / 2) if dtype in _NARROW else 4 * E


def _sum_noise(node: Node, terms: int, dtype: ir.DataType | None) -> float:
    return max(TF32_EPS / 2 if is_tf32(node) else _unit(dtype), E * math.sqrt(terms), E * terms / 32)


def _transform_error(node: Node, arguments: list[Any], y: Tensor) -> Tensor:
    """It is spread evenly over a spectrum. A length that is no power of two needs angles that grow with it."""
    if node.op_type == "STFT":
        step, window, given = (*arguments[1:], None, None)[:3]
        axis, length = 2, given or (step if window is None else len(window))
    else:
        is_old = node.graph is not None and node.graph.opset_imports.get("", 20) < 20
        axis = arguments[2] if len(arguments) > 2 else attribute(node, "axis", 1 if is_old else -2)
        length = (*arguments[1:], None)[0] or max(arguments[0].shape[axis], y.shape[axis])
    count = int(length or 1)
    share = E * (count if count & (count - 1) else count.bit_length())
    return share * y.square().mean((axis, -1), keepdim=True).sqrt()


def _coordinate_error(x: Tensor, y: Tensor) -> Tensor:
    """Runtimes hold a source coordinate in float32, which moves the result by its slope times that error."""
    error = torch.zeros_like(y)
    for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True)):
        if before != after and after > 1:
            steps = y.diff(dim=axis, prepend=y.narrow(axis, 0, 1), append=y.narrow(axis, after - 1, 1)).abs()
            error += E * max(before, after) * steps.narrow(axis, 0, after).maximum(steps.narrow(axis, 1, after))
    return error.nan_to_num_(0, 0, 0)
