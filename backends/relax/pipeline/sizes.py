"""Sizes that are numbers, or TIR expressions of the module's free axes."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx

from convcheck.graph.symbolic.formulas import Formula, compute
from convcheck.graph.symbolic.limits import SizeLimits

Size = Any
"""An integer, or a TIR expression. Comparing an expression gives another expression, so use the functions here."""


def axis_variables(limits: SizeLimits, parameters: Sequence[relax.Var]) -> dict[str, Size]:
    """Find the size of each axis in the shapes of `main`'s parameters."""
    variables: dict[str, Size] = {}
    for (_, dims), parameter in zip(limits.inputs, parameters, strict=False):
        pairs = zip(dims, parameter.ty.shape.values, strict=True)
        variables |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    return variables


def expression_of(formula: Formula, variables: Mapping[str, Size]) -> Any:
    return tirx.convert(as_int64(compute(formula, variables, {"min": tirx.min, "max": tirx.max})))


def substituted(code: Any, values: Mapping[Any, Any]) -> Any:
    """Replace variables in an expression or a statement."""
    return tvm_ffi.structural_map(code, (tvm.ir.Var, lambda variable: values.get(variable, variable)))


def sizes_of(shape: Iterable[Any]) -> tuple[Size, ...]:
    return tuple(size.value if isinstance(size, tirx.IntImm) else size for size in shape)


def simplified(size: Size) -> Size:
    return size if is_static(size) else sizes_of([tvm.sym.Analyzer().simplify(size)])[0]


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_one(size: Size) -> bool:
    return is_static(size) and bool(size == 1)


def number_or_none(size: Size) -> int | None:
    return size if is_static(size) else None


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + (divisor - 1)) // divisor


def as_int64(size: Size) -> Any:
    """Make a size an int64 expression, as Relax has them. A kernel with other extents cannot be fused with its own."""
    return tirx.IntImm("int64", size) if is_static(size) else size


def as_float(size: Size, dtype: str) -> Any:
    return tirx.const(size, dtype) if is_static(size) else size.astype(dtype)


def tensor_of_sizes(sizes: Sequence[Size], shape: Sequence[int], dtype: str) -> te.Tensor:
    """Define a kernel that writes sizes into a tensor. Relax's own operator for that needs Python when it runs."""

    def element(*index: Any) -> Any:
        flat = as_int64(0)
        for position, extent in zip(index, shape, strict=True):
            flat = flat * extent + position
        chosen = as_int64(sizes[-1])
        for position, size in enumerate(sizes[:-1]):
            chosen = tirx.Select(flat.equal(position), as_int64(size), chosen)
        return chosen.astype(dtype)

    return te.compute(list(map(as_int64, shape)), element, "sizes")


def are_equal(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Tell whether two shapes are provably equal."""
    if len(first) != len(second):
        return False
    if is_static(*first, *second):
        return tuple(first) == tuple(second)
    analyzer = tvm.sym.Analyzer()
    return all(analyzer.can_prove_equal(as_int64(a), as_int64(b)) for a, b in zip(first, second, strict=True))


def buffers_of(kernel: tirx.PrimFunc) -> list[Any]:
    """List a kernel's parameters that are tensors. The others are sizes."""
    return [parameter for parameter in kernel.params if isinstance(parameter.ty, tirx.BufferType)]


def with_plain_sizes(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace each formula in the shapes of a kernel's arguments by a variable, which the argument then gives.

    TVM simplifies every index many times over, and takes several times as long with formulas in them.
    """
    shapes = (buffer.shape for buffer in buffers_of(kernel))
    formulas = [size for shape in shapes for size in shape if not isinstance(size, tirx.IntImm | tvm.ir.Var)]
    variables = {tvm_ffi.structural_hash(formula): (formula, tirx.Var("size", "int64")) for formula in formulas}

    def plain(expression: Any) -> Any:
        formula, variable = variables.get(tvm_ffi.structural_hash(expression), (None, None))
        return variable if formula is not None and tvm_ffi.structural_equal(formula, expression) else expression

    kinds = tuple({type(formula) for formula in formulas})
    return tvm_ffi.structural_map(kernel, (kinds, plain), order="pre") if formulas else kernel
