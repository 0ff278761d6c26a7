"""exp, erf, tanh and sigmoid in float32 as plain arithmetic. LLVM would call the C library once for each lane.

They are put in after all of TVM's simplifications, which treat floats as real numbers. The coefficients are minimax
fits of the relative error, which is below 4e-7 as computed in float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

PIPELINE = "convcheck"

_EXP = (0.001394641, 0.008369168, 0.04166626, 0.16666515, 0.5, 1.0, 1.0)
_LN2 = (0.693359375, math.log(2) - 0.693359375)
"""Its first part has so few bits that a product with it is exact."""
_ROUNDER = 1.5 * 2**23
"""Adding it rounds to a whole number, which then stands in the lowest bits."""
_LOWEST, _HIGHEST = -87.33, 89.0
_ERF = (
    (2.0500854e-06, 0.00028488343, 0.0037656405, 0.052748796, 0.190407, 1.1283791),
    (3.8091734e-05, 0.0011625416, 0.014969264, 0.11410934, 0.50207657, 1.0),
)
_TANH = (
    (1.335469e-08, 2.0609104e-05, 0.0034955896, 0.13381027, 1.0),
    (7.776571e-07, 0.0003285637, 0.025876988, 0.46714342, 1.0),
)


def _number(value: float, like: Any) -> Any:
    dtype = tvm.DataType(str(like.ty.dtype))
    number = tirx.const(value, str(dtype).partition("x")[0])
    return number if dtype.lanes == 1 else tirx.Broadcast(number, dtype.lanes)


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    variable = tirx.Var("shared", value.ty)
    return tirx.Let(variable, value, body(variable))


def _held(x: Any, low: float, high: float) -> Any:
    """A NaN stays one."""
    least, most = _number(low, x), _number(high, x)
    return tirx.Select(x < least, least, tirx.Select(x > most, most, x))


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + _number(c, x), coefficients[1:], _number(coefficients[0], x))


def _exp(x: Any) -> Any:
    """2ⁿ · exp(r). The power comes in two factors, since 2¹²⁸ is no float32. A result below the normal range is 0."""
    floats = str(x.ty.dtype)

    def from_rounded(held: Any, rounded: Any) -> Any:
        bits = tirx.reinterpret(floats.replace("float", "int"), rounded)
        count = bits - _number(0x4B400000, bits)
        half = count >> _number(1, bits)
        first, second = (
            tirx.reinterpret(floats, (n + _number(127, bits)) << _number(23, bits)) for n in (half, count - half)
        )
        rest = _let(
            rounded - _number(_ROUNDER, x), lambda n: n * _number(-_LN2[1], x) + (n * _number(-_LN2[0], x) + held)
        )
        return _let(rest, functools.partial(_polynomial, _EXP)) * first * second

    def from_held(held: Any) -> Any:
        return _let(held * _number(math.log2(math.e), x) + _number(_ROUNDER, x), functools.partial(from_rounded, held))

    return tirx.Select(x < _number(_LOWEST, x), _number(0, x), _let(_held(x, _LOWEST, _HIGHEST), from_held))


def _odd_ratio(fit: tuple[Sequence[float], Sequence[float]], end: float, x: Any) -> Any:
    """Beyond `end` it is ±1 exactly, as the true function is in float32."""
    ratio = _let(x * x, lambda square: x * _polynomial(fit[0], square) / _polynomial(fit[1], square))
    inner = _let(ratio, lambda y: _held(y, -1, 1))
    return tirx.Select(x < _number(-end, x), _number(-1, x), tirx.Select(x > _number(end, x), _number(1, x), inner))


_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "tirx.exp": _exp,
    "tirx.sigmoid": lambda x: _number(1, x) / (_number(1, x) + _let(x * _number(-1, x), _exp)),
    "tirx.erf": functools.partial(_odd_ratio, _ERF, 3.92),
    "tirx.tanh": functools.partial(_odd_ratio, _TANH, 9.0),
}


def _replaced(call: tvm.ir.Call) -> Any:
    function = _FUNCTIONS.get(getattr(call.op, "name", ""))
    return _let(call.args[0], function) if function and str(call.ty.dtype).startswith("float32") else call


def _replace(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tvm.ir.Call, _replaced)))


def _pipeline() -> tuple[Any, Any, Any]:
    lowering, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    return (
        tvm.transform.Sequential([lowering, tirx.transform.prim_func_pass(_replace, opt_level=0)]),
        for_host,
        for_device,
    )


tirx.register_tir_pipeline(PIPELINE, _pipeline)
# One call without this mark makes TVM give up vectorizing the whole statement.
for _name in ("erf", "rsqrt", "isnan"):
    tvm.ir.register_op_attr(f"tirx.{_name}", "TVectorizable", True)
