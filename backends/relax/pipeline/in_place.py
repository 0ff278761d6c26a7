"""Concatenation in place: the kernels that compute its operands write their channels straight into its result."""

import itertools
from collections import Counter
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .loops import new_buffer, replace_loads
from .sizes import is_static, sizes_of, substituted
from .written import is_written
from .written.concatenation import concatenate

SUFFIX = "_in_place"
"""Follows the name of the kernel from which one is derived."""


def concatenate_in_place(module: tvm.IRModule) -> tvm.IRModule:
    """Take a module of scheduled kernels. A concatenation stays if anything else reads one of its operands."""
    if not any(_is_concatenation(module, name) for name in module.get_global_vars()):
        return module
    builder = relax.BlockBuilder(module)
    main = module["main"]
    blocks = []
    for block in main.body.blocks:
        changes = _changed_bindings(module, builder, list(block.bindings))
        blocks.append(type(block)([changes.get(binding.var, binding) for binding in block.bindings]))
    body = relax.SeqExpr(blocks, main.body.body)
    function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    builder.update_func(module.get_global_var("main"), builder.normalize(function))
    return relax.transform.DeadCodeElimination()(builder.get())


def _is_concatenation(module: tvm.IRModule, name: tvm.ir.GlobalVar) -> bool:
    return str(name.name_hint).startswith(concatenate.__name__) and is_written(module[name])


def _changed_bindings(module: tvm.IRModule, builder: relax.BlockBuilder, bindings: list[Any]) -> dict[Any, Any]:
    calls = {binding.var: binding.value for binding in bindings if _calls_a_kernel(binding.value)}
    positions = {variable: position for position, variable in enumerate(calls)}
    readers = Counter(variable for binding in bindings for variable in relax.analysis.all_vars(binding.value))

    def can_move(operand: Any) -> bool:
        is_private = isinstance(operand, relax.DataflowVar) and readers[operand] == 1
        return is_private and operand in calls and operand not in changes

    changes: dict[Any, Any] = {}
    for result, call in calls.items():
        operands = list(call.args[1].fields)
        if not _is_concatenation(module, call.args[0]) or len(set(operands)) < len(operands):
            continue
        if not all(map(can_move, operands)) or not is_static(*sizes_of(result.ty.shape.values)):
            continue
        widths = [int(operand.ty.shape.values[-1]) for operand in operands]
        starts = dict(zip(operands, itertools.accumulate(widths, initial=0), strict=False))
        kernels = {x: _widened(module[calls[x].args[0]], starts[x], sum(widths)) for x in operands}
        if any(kernel is None for kernel in kernels.values()):
            continue
        filled = None
        for operand in sorted(operands, key=positions.__getitem__):
            name, arguments = calls[operand].args
            kernel = builder.add_func(kernels[operand], name.name_hint + SUFFIX)
            if filled is None:
                value = relax.call_tir(kernel, arguments, result.ty)
            else:
                value = relax.op.call_tir_inplace(kernel, [*arguments.fields, filled], len(arguments), result.ty)
            filled = relax.DataflowVar("filled", result.ty)
            changes[operand] = relax.VarBinding(filled, value)
        changes[result] = relax.VarBinding(result, filled)
    return changes


def _calls_a_kernel(value: Any) -> bool:
    return isinstance(value, relax.Call) and getattr(value.op, "name", "") == "relax.call_tir"


def _widened(kernel: tirx.PrimFunc, start: int, channels: int) -> tirx.PrimFunc | None:
    """Have a kernel write from `start` on, in a result of more channels. None if it passes its result on as a whole."""
    *inputs, narrow = kernel.params
    wide = new_buffer([*narrow.shape[:-1], channels], str(narrow.dtype), "joined")

    def moved(indices: Any) -> list[Any]:
        return [*indices[:-1], indices[-1] + start]

    def in_store(store: Any) -> Any:
        return tirx.BufferStore(wide, store.value, moved(store.indices)) if store.buffer.same_as(narrow) else store

    def in_region(part: Any) -> Any:
        if not part.source.same_as(narrow):
            return part
        *outer, last = part.region
        return tirx.BufferRegion(wide, [*outer, tvm.ir.Range.from_min_extent(last.min + start, last.extent)])

    body = replace_loads(kernel.body, lambda x: wide[tuple(moved(x.indices))] if x.source.same_as(narrow) else x)
    body = tvm_ffi.structural_map(body, [(tirx.BufferStore, in_store), (tvm.ir.TensorRegion, in_region)])
    if not substituted(body, {narrow: wide}).same_as(body):
        return None
    return tirx.PrimFunc([*inputs, wide], body, attrs=kernel.attrs)
