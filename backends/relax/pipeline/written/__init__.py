"""Kernels whose loops are written out as TIR, since no schedule of a formula gives them.

Such a kernel is one opaque block. TVM appends the elementwise operators that follow it, and `with_epilogue` moves
those to where the block stores its results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, te, tirx

from ..gemm import compute
from ..loops import Buffer, Statement, replace_loads, root, whole
from ..sizes import Size, buffers_of, sizes_of, substituted

WRITTEN_BLOCK = "written"

Writer = Callable[..., Statement]
"""Takes the buffers of the inputs and of the result, and then its options."""


def signature(*arguments: Any) -> te.Tensor:
    """Take the inputs and the result's shape. From this, TVM makes the parameters that a kernel's sizes need."""
    first, *_, shape = arguments
    return compute(shape, lambda *_: tirx.const(0, first.dtype), "result")


def kernel_from(write: Writer, signature: tirx.PrimFunc, options: Sequence[Any]) -> tirx.PrimFunc:
    """Give a kernel the body that `write` writes."""
    buffers = buffers_of(signature)
    return signature.with_body(_as_only_block(write(*buffers, *options), buffers))


def is_written(kernel: tirx.PrimFunc) -> bool:
    return isinstance(kernel.body, s_tir.SBlockRealize) and any(map(_is_written_block, _statements(kernel)))


def epilogue_of(kernel: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """Make a kernel of the other blocks, which takes the written block's result as a parameter."""
    others = [statement for statement in _statements(kernel) if not _is_written_block(statement)]
    if not others:
        return None
    sums = _result_of(kernel)
    buffers = [buffer for buffer in kernel.body.block.alloc_buffers if not buffer.same_as(sums)]
    return tirx.PrimFunc([*kernel.params, sums], root(others, buffers), attrs=kernel.attrs)


def with_epilogue(kernel: tirx.PrimFunc, epilogue: s_tir.SBlock) -> tirx.PrimFunc:
    """Have each result pass through `epilogue`, which is the other blocks inlined into one of the same shape."""
    written = _written_block(kernel)
    sums = _result_of(kernel)

    def finished(store: Any) -> Statement:
        if not store.buffer.same_as(sums):
            return store
        axes = (axis.var for axis in epilogue.iter_vars)
        placed = substituted(epilogue.body, dict(zip(axes, store.indices, strict=True)))
        return replace_loads(placed, lambda load: store.value if load.source.same_as(sums) else load)

    body = tvm_ffi.structural_map(written.body, (tirx.BufferStore, finished))
    return kernel.with_body(_as_only_block(body, buffers_of(kernel)))


def followed_by(kernel: tirx.PrimFunc, scheduled_epilogue: tirx.PrimFunc) -> tirx.PrimFunc:
    """Run the other blocks after the written one, as they must if a broadcast enlarges its result."""
    written = s_tir.SBlockRealize([], True, _written_block(kernel))
    buffers = [_result_of(kernel), *scheduled_epilogue.body.block.alloc_buffers]
    return kernel.with_body(root([written, *_statements(scheduled_epilogue)], buffers))


def result_shape(kernel: tirx.PrimFunc) -> tuple[Size, ...]:
    return sizes_of(_result_of(kernel).shape)


def _result_of(kernel: tirx.PrimFunc) -> Buffer:
    return _written_block(kernel).writes[0].source


def _written_block(kernel: tirx.PrimFunc) -> s_tir.SBlock:
    return next(filter(_is_written_block, _statements(kernel))).block


def _is_written_block(statement: Statement) -> bool:
    return isinstance(statement, s_tir.SBlockRealize) and str(statement.block.name_hint).startswith(WRITTEN_BLOCK)


def _statements(kernel: tirx.PrimFunc) -> list[Statement]:
    body = kernel.body.block.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _as_only_block(body: Statement, parameters: Sequence[Buffer]) -> Statement:
    """Make a kernel's root, with one written block that reads all of the inputs and writes the last parameter."""
    *inputs, result = parameters
    annotations = {"explicit_read_region": list(range(len(inputs))), "explicit_write_region": [0]}
    block = s_tir.SBlock([], list(map(whole, inputs)), [whole(result)], WRITTEN_BLOCK, body, annotations=annotations)
    return root([s_tir.SBlockRealize([], True, block)], [])
