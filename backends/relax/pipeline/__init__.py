"""The default pipeline: TVM-generated kernels at the speed of a hand-written runtime, from fixed rules.

`rewriting` folds constants into weights and keeps maps channels-last, with the kernels of `products`, `windows` and
`rows`. TVM fuses what works element by element into those. `schedules` then tiles, vectorizes and threads every
kernel, and `functions` gives it exp, erf and tanh that vectorize.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as passes

from . import functions
from .processor import Processor
from .rewriting import rewritten
from .schedules import scheduled
from .values import Labels

# Each operator that uses a value twice doubles the expression that it is fused into.
_MOST_FUSED = 14

Tuned = Callable[[tvm.tirx.PrimFunc], tvm.tirx.PrimFunc | None]
"""Gives a kernel under a schedule that was searched for, if there is one."""


def legalized(module: tvm.IRModule, target: tvm.target.Target, labels: Labels) -> tuple[tvm.IRModule, Labels]:
    """Each operator is a call of a kernel. `labels` follows the variables through that."""
    with target:
        module, labels = rewritten(module, Processor.of(target), labels)
        steps = [relax.transform.LegalizeOps(), relax.transform.AnnotateTIROpPattern(), relax.transform.FoldConstant()]
        return tvm.transform.Sequential([*passes.library_dispatch_passes(target), *steps])(module), labels


def fused(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    with target, tvm.transform.PassContext(config={"relax.FuseOps.max_depth": _MOST_FUSED}):
        return relax.transform.FuseOps()(module)


def kernels_of(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Each group of operators is a call of one kernel that has no schedule yet."""
    groups = fused(legalized(module, target, {})[0], target)
    return relax.transform.DeadCodeElimination()(relax.transform.FuseTIR()(groups))


def compile_kernels(module: tvm.IRModule, target: tvm.target.Target, tuned: Tuned | None = None) -> Any:
    processor, module = Processor.of(target), module.clone()
    for name, kernel in list(module.functions_items()):
        if isinstance(kernel, tvm.tirx.PrimFunc):
            found = tuned(kernel) if tuned else None
            module[name] = scheduled(kernel, processor) if found is None else found
    with target:
        lowering = tvm.transform.Sequential([*passes.dataflow_lower_passes(target), *passes.finalize_passes(target)])
    return tvm.compile(module, target=target, relax_pipeline=lowering, tir_pipeline=functions.PIPELINE)
