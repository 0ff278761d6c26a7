"""Turning a function's constants into parameters, so that they can be stored apart from its code."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax


def lift_constants(
    module: tvm.IRModule, parameter_name: Callable[[Any], str | None]
) -> tuple[tvm.IRModule, dict[str, tvm.runtime.Tensor]]:
    """Turn constants of `main` into trailing parameters. Return the new module, and the values by parameter name.

    `parameter_name` is called once for each constant. If it returns None, the constant stays.
    """
    main = module["main"]
    lifter = _Lifter(module, parameter_name)
    body = lifter.visit_expr(main).body
    parameters = {constant: variable for constant, variable in lifter.parameters.items() if variable is not None}
    module = module.clone()
    module["main"] = relax.Function([*main.params, *parameters.values()], body, main.ret_ty, main.is_pure, main.attrs)
    return module, {variable.name: constant.value for constant, variable in parameters.items()}


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: tvm.IRModule, parameter_name: Callable[[Any], str | None]) -> None:
        super().__init__(module)
        self._parameter_name = parameter_name
        self.parameters: dict[Any, relax.Var | None] = {}

    def visit_generic_const_(self, constant: tvm.ir.GenericConst) -> relax.Expr:
        if constant not in self.parameters:
            name = self._parameter_name(constant) if isinstance(constant.value, tvm.runtime.Tensor) else None
            self.parameters[constant] = None if name is None else relax.Var(name, constant.ty)
        parameter = self.parameters[constant]
        return constant if parameter is None else parameter
