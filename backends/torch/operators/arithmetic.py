"""Arithmetic, comparisons and logic, element by element."""

import functools
import math
from typing import Literal

import torch
from torch import Tensor

from .table import operator


@operator("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@operator("Sub")
def sub(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@operator("Mul")
def mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operator("Equal")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return a == b


@operator("Less")
def less(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@operator("LessOrEqual")
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a <= b


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("And", "BitwiseAnd")
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@operator("Or", "BitwiseOr")
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a | b


@operator("Xor", "BitwiseXor")
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


@operator("Not", "BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@operator("Neg")
def neg(x: Tensor) -> Tensor:
    return -x


@operator("Abs")
def absolute(x: Tensor) -> Tensor:
    return torch.abs(x)


@operator("Round")
def round_to_even(x: Tensor) -> Tensor:
    return torch.round(x)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return torch.sign(x)


@operator("Floor")
def floor(x: Tensor) -> Tensor:
    return torch.floor(x)


@operator("Ceil")
def ceil(x: Tensor) -> Tensor:
    return torch.ceil(x)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


@operator("Sqrt")
def sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


@operator("Exp")
def exp(x: Tensor) -> Tensor:
    return torch.exp(x)


@operator("Expm1")
def expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


@operator("Log")
def log(x: Tensor) -> Tensor:
    return torch.log(x)


@operator("Log1p")
def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return torch.erf(x)


@operator("IsNaN")
def isnan(x: Tensor) -> Tensor:
    return torch.isnan(x)


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(x, exponent).to(x.dtype)


@operator("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return a << b if direction == "LEFT" else a >> b


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    return ((x == -math.inf) & detect_negative) | ((x == math.inf) & detect_positive)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Clip")
def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, min, max)


@operator("Max")
def maximum(*xs: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, xs)


@operator("Min")
def minimum(*xs: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, xs)


@operator("Sum")
def sum_tensors(*xs: Tensor) -> Tensor:
    return functools.reduce(torch.add, xs)


@operator("Mean")
def mean_tensors(*xs: Tensor) -> Tensor:
    return sum_tensors(*xs) / len(xs)


@operator("Cast", since=6)
def cast(x: Tensor, *, to: torch.dtype, saturate: bool = True, round_mode: str = "up") -> Tensor:
    # `saturate` and `round_mode` concern only 8-bit floats, which this backend lacks.
    return x.to(to)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@operator("Sin")
def sin(x: Tensor) -> Tensor:
    return torch.sin(x)


@operator("Cos")
def cos(x: Tensor) -> Tensor:
    return torch.cos(x)


@operator("Tan")
def tan(x: Tensor) -> Tensor:
    return torch.tan(x)


@operator("Asin")
def asin(x: Tensor) -> Tensor:
    return torch.asin(x)


@operator("Acos")
def acos(x: Tensor) -> Tensor:
    return torch.acos(x)


@operator("Atan")
def atan(x: Tensor) -> Tensor:
    return torch.atan(x)


@operator("Sinh")
def sinh(x: Tensor) -> Tensor:
    return torch.sinh(x)


@operator("Cosh")
def cosh(x: Tensor) -> Tensor:
    return torch.cosh(x)


@operator("Asinh")
def asinh(x: Tensor) -> Tensor:
    return torch.asinh(x)


@operator("Acosh")
def acosh(x: Tensor) -> Tensor:
    return torch.acosh(x)


@operator("Atanh")
def atanh(x: Tensor) -> Tensor:
    return torch.atanh(x)
