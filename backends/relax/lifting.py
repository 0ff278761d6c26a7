"""Turning a function's constants into parameters, so that they can be stored apart from its code."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax


def lifted(
    module: tvm.IRModule, name_of: Callable[[Any], str | None]
) -> tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]:
    """`name_of` is asked once for each constant. One that it gives no name stays."""
    lifter, main = _Lifter(module, name_of), module["main"]
    body = lifter.visit_expr(main).body
    parameters = {constant: variable for constant, variable in lifter.parameters.items() if variable is not None}
    module = module.clone()
    module["main"] = relax.Function([*main.params, *parameters.values()], body, main.ret_ty, main.is_pure, main.attrs)
    return module, {variable.name: constant.value for constant, variable in parameters.items()}


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: tvm.IRModule, name_of: Callable[[Any], str | None]) -> None:
        super().__init__(module)
        self._name_of = name_of
        self.parameters: dict[Any, relax.Var | None] = {}

    def visit_generic_const_(self, constant: tvm.ir.GenericConst) -> relax.Expr:
        if constant not in self.parameters:
            name = self._name_of(constant) if isinstance(constant.value, tvm.runtime.Tensor) else None
            self.parameters[constant] = None if name is None else relax.Var(name, constant.ty)
        return constant if self.parameters[constant] is None else self.parameters[constant]
