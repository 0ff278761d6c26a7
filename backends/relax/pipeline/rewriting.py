"""The pass that rebuilds `main` by applying a rule to each call.

A rule takes the `Emitter`, the `Operation` and its operands. It returns the result as a `LazyTensor` (a list of them
for a tuple), or None to leave the call as it is. The first operand is always a `LazyTensor` or a list of them.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import private_tvm
from . import kernel_rules, layout_rules
from .emitter import Emitter
from .processor import Processor
from .values import KERNEL_DTYPES, Labels, LazyTensor, Operation

_RULES: dict[str, Callable[..., Any]] = layout_rules.RULES | kernel_rules.RULES
_FOLDABLE_DTYPES = (*KERNEL_DTYPES, "float16", "bool", "int64", "int32")


def rewrite_main(module: tvm.IRModule, processor: Processor, labels: Labels) -> tuple[tvm.IRModule, Labels]:
    """Fold constants into weights, keep feature maps in NHWC and call our kernels. Also return the new labels.

    No rule is applied to a function with branches or computed shapes.
    """
    module = relax.transform.CanonicalizeBindings()(module)
    module = relax.transform.DeadCodeElimination()(module)
    main = module["main"]
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    if not main.is_pure or not all(map(_is_straight_line, bindings)):
        return module, labels

    builder = relax.BlockBuilder(module)
    emitter = Emitter(builder, processor)
    uses = Counter(argument for binding in bindings for argument in getattr(binding.value, "args", ()))
    rewriter = _Rewriter(emitter, uses)
    builder.begin_scope(main.params)
    private_tvm.begin_dataflow_block(builder)
    for binding in bindings:
        emitter.label = labels.get(binding.var.name, ())
        rewriter.rewrite(binding)
    result = builder.emit_output(emitter.expression(rewriter.value(main.body.body)))
    body = relax.SeqExpr([private_tvm.end_block(builder)], result)
    builder.end_scope()

    new_main = builder.normalize(relax.Function(main.params, body, main.ret_ty, True, main.attrs))
    builder.update_func(module.get_global_var("main"), new_main)
    return relax.transform.DeadCodeElimination()(builder.get()), emitter.labels


class _Rewriter:
    """Rewrites bindings in order, and maps each expression of the old function to its value in the new one."""

    def __init__(self, emitter: Emitter, uses: Counter[Any]) -> None:
        self._emitter = emitter
        self._uses = uses
        self._values: dict[Any, Any] = {}

    def value(self, expression: Any) -> Any:
        """Return a `LazyTensor` for a tensor of static shape, a list for a tuple, and otherwise an expression."""
        if isinstance(expression, relax.Tuple):
            return [self.value(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            items = self.value(expression.tuple_value)
            if isinstance(items, list):
                return items[expression.index]
            return _as_value(self._emitter.emit(items[expression.index]))
        if expression not in self._values:
            self._values[expression] = _as_value(expression)
        return self._values[expression]

    def rewrite(self, binding: relax.VarBinding) -> None:
        if isinstance(binding.value, relax.Call):
            self._values[binding.var] = self._rewrite_call(binding.value, binding.var.ty)
        else:
            self._values[binding.var] = self.value(binding.value)

    def _rewrite_call(self, call: relax.Call, result_type: Any) -> Any:
        name = getattr(call.op, "name", "").removeprefix("relax.")
        operands = [self.value(argument) for argument in call.args]
        if name == "shape_to_tensor":
            result = _constant_shape(call.args[0])
        else:
            result = self._apply_rule(name, call, operands, result_type)
        if result is not None:
            return result
        expressions = [self._emitter.expression(operand) for operand in operands]
        return _as_value(self._emitter.emit_like(call, expressions))

    def _apply_rule(self, name: str, call: relax.Call, operands: list[Any], result_type: Any) -> Any:
        if name not in _RULES:
            return None
        if name == "nn.batch_norm":  # Its other results are the running mean and variance.
            result_type = result_type.fields[0]
        shape = _static_shape(result_type)
        first_tensors = operands[0] if isinstance(operands[0], list) else [operands[0]]
        if shape is None or not all(isinstance(x, LazyTensor) for x in first_tensors):
            return None
        operation = Operation(name, call, shape, str(result_type.dtype), is_only_user=self._uses[call.args[0]] == 1)
        return _RULES[name](self._emitter, operation, *operands)


def _is_straight_line(binding: Any) -> bool:
    return isinstance(binding, relax.VarBinding) and not isinstance(binding.value, relax.If)


def _static_shape(relax_type: Any) -> tuple[int, ...] | None:
    """Return the shape of a tensor type. None for any other type, and for a symbolic or empty shape."""
    if not isinstance(relax_type, relax.TensorType):
        return None
    sizes = getattr(relax_type.shape, "values", None)
    if sizes is None or not all(isinstance(size, tvm.tirx.IntImm) and size.value > 0 for size in sizes):
        return None
    return tuple(size.value for size in sizes)


def _constant_shape(shape_expression: Any) -> LazyTensor | None:
    """Fold `shape_to_tensor` into a constant, if the shape is static."""
    sizes = shape_expression.ty.values
    shape = _static_shape(relax.TensorType(sizes, "int64")) if sizes else None
    if shape is None:
        return None
    return LazyTensor((len(shape),), "int64", array=np.array(shape))


def _as_value(expression: Any) -> Any:
    """Wrap a tensor of static shape in a `LazyTensor`. Return any other expression as it is."""
    shape = _static_shape(expression.ty)
    if shape is None:
        return expression
    dtype = str(expression.ty.dtype)
    is_foldable = isinstance(expression, tvm.ir.GenericConst) and dtype in _FOLDABLE_DTYPES
    array = np.from_dlpack(expression.value) if is_foldable else None
    return LazyTensor(shape, dtype, original=expression, array=array)
