"""The floating-point formats that a node rounds to, and the error of one such rounding."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from convcheck.graph.narrowing import TF32_EPS

_TF32_DROPPED_BITS = 13


@dataclass(frozen=True)
class Format:
    eps: float
    storage: torch.dtype
    """The type that holds it, and so gives its range."""

    def holds(self, x: Tensor) -> Tensor:
        """Mark the elements that are exact in this format."""
        return self._rounded(x.float()) == x

    def error(self, x: Tensor, phase: float) -> Tensor:
        """Return the error of rounding `x` on a grid that is stretched by `phase`, which lies between 0.5 and 1.

        Like real rounding it is bounded, and equal values get equal errors. Unlike it, it changes with `phase`.
        """
        shrunk = x.float() * phase
        error = self._rounded(shrunk).sub_(shrunk).div_(phase)
        return error.nan_to_num_(0, 0, 0)  # An overflow must not widen the envelope.

    def _rounded(self, x: Tensor) -> Tensor:
        if self is TF32:
            return _without_low_bits(x, added=1 << (_TF32_DROPPED_BITS - 1))
        return x.to(self.storage).float()

    def overflows(self, x: Tensor) -> Tensor:
        """Mark the finite elements that become infinite in this format."""
        return x.isfinite() & ~x.to(self.storage).isfinite()


FLOAT32 = Format(2.0**-23, torch.float32)
TF32 = Format(TF32_EPS, torch.float32)
FLOAT16 = Format(2.0**-10, torch.float16)
BFLOAT16 = Format(2.0**-7, torch.bfloat16)

BY_PRECISION = {"tf32": TF32, "fp16": FLOAT16, "bf16": BFLOAT16}


def format_of(dtype: ir.DataType | None) -> Format:
    """Get the format of a type. float64 counts as float32, because ONNX holds attributes in float32."""
    if dtype == ir.DataType.FLOAT16:
        return FLOAT16
    return BFLOAT16 if dtype == ir.DataType.BFLOAT16 else FLOAT32


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def truncated_to_tf32(x: Tensor) -> Tensor:
    """Drop the bits that a tensor core ignores when it is given float32 operands."""
    return _without_low_bits(x.float(), added=0).double()


def _without_low_bits(x: Tensor, added: int) -> Tensor:
    bits = x.contiguous().view(torch.int32)
    return ((bits + added) & (-1 << _TF32_DROPPED_BITS)).view(torch.float32)


def is_round_number(x: Tensor) -> Tensor:
    """Mark whole numbers and simple fractions, such as 2 and 0.75. No port has rounded those."""
    return (x.frac() == 0) | ((x.frexp().mantissa * 16).frac() == 0)
