"""The default pipeline: TVM-generated kernels at the speed of a hand-written runtime, from fixed rules.

1. `rewriting` applies `layout_rules`, which fold constants into weights and keep feature maps in NHWC, and
   `kernel_rules`, which replace operators with the kernels of `gemm`, `windows`, `reductions` and `written`.
2. TVM fuses the elementwise operators that follow a kernel into it.
3. `schedules` tiles, vectorizes and parallelizes every kernel. `tile_loops` does so for a product.
4. `in_place` has kernels write into the concatenation that follows them.
5. In `lowering`, `vector_math` replaces exp, erf, tanh and sigmoid with arithmetic that vectorizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as passes

from convcheck.graph.symbolic.limits import SizeLimits
from convcheck.tensors import Array

from .in_place import concatenate_in_place
from .lowering import TIR_PIPELINE
from .processor import Processor
from .rewriting import rewrite_main
from .schedules import schedule_kernel
from .size_checks import with_size_checks
from .sizes import is_static, sizes_of, with_plain_sizes
from .values import Labels

# Each operator that uses a value twice doubles the size of the expression that it is fused into.
_MAX_FUSED_OPERATORS = 14

ScheduleLookup = Callable[[tvm.tirx.PrimFunc], tvm.tirx.PrimFunc | None]
"""A function that returns a kernel with its tuned schedule applied, or None if the kernel has none."""


def legalize(
    module: tvm.IRModule,
    target: tvm.target.Target,
    labels: Labels,
    matrices: Sequence[Array] = (),
    writes_loops: bool = True,
) -> tuple[tvm.IRModule, Labels]:
    """Turn each operator into a call of a kernel. Return the new module, and `labels` updated for its variables."""
    # The virtual machine reshapes without a copy. TVM could not tell that a kernel of symbolic sizes only reshapes.
    is_symbolic = any(not is_static(*sizes_of(getattr(x.ty.shape, "values", ()))) for x in module["main"].params)
    with target:
        module, labels = rewrite_main(module, Processor.of(target, writes_loops), labels, matrices)
        steps = [
            *passes.library_dispatch_passes(target),
            relax.transform.LegalizeOps(skip_ops=["relax.reshape"] if is_symbolic else None),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FoldConstant(),
        ]
        return tvm.transform.Sequential(steps)(module), labels


def fuse(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Group the calls of a legalized module. Each group will become one kernel."""
    with target, tvm.transform.PassContext(config={"relax.FuseOps.max_depth": _MAX_FUSED_OPERATORS}):
        return relax.transform.FuseOps()(module)


def kernels_of(
    module: tvm.IRModule, target: tvm.target.Target, matrices: Sequence[Array] = (), writes_loops: bool = True
) -> tvm.IRModule:
    """Lower an imported module to calls of fused kernels, which have no schedules yet."""
    legalized, _ = legalize(module, target, {}, matrices, writes_loops)
    fused = relax.transform.FuseTIR()(fuse(legalized, target))
    return relax.transform.DeadCodeElimination()(fused)


def compile_kernels(
    module: tvm.IRModule,
    target: tvm.target.Target,
    find_tuned: ScheduleLookup | None = None,
    limits: SizeLimits | None = None,
) -> Any:
    """Schedule each kernel of a module from `kernels_of`, and compile the module to an executable."""
    processor = Processor.of(target)
    module = module.clone()
    for name, kernel in list(module.functions_items()):
        if isinstance(kernel, tvm.tirx.PrimFunc):
            tuned = find_tuned(kernel) if find_tuned else None
            module[name] = schedule_kernel(with_plain_sizes(kernel), processor) if tuned is None else tuned
    module = concatenate_in_place(module)
    with target:
        module = tvm.transform.Sequential(passes.dataflow_lower_passes(target))(module)
        module = _without_empty_constants(module)
        if limits is not None:
            module = with_size_checks(module, limits)
        lowering = tvm.transform.Sequential(passes.finalize_passes(target))
    # TVM would put a tile's sums into a free buffer on the heap, and LLVM could then not keep them in registers.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        return tvm.compile(module, target=target, relax_pipeline=lowering, tir_pipeline=TIR_PIPELINE)


def _without_empty_constants(module: tvm.IRModule) -> tvm.IRModule:
    """Allocate each constant that has no elements on every call. TVM cannot load a library that holds one."""

    def allocated(constant: Any) -> Any:
        if not isinstance(constant.value, tvm.runtime.Tensor) or all(constant.value.shape):
            return constant
        return relax.op.builtin.alloc_tensor(constant.ty.shape, str(constant.ty.dtype), 0)

    main = tvm_ffi.structural_map(module["main"], (tvm.ir.GenericConst, allocated))
    if main.same_as(module["main"]):
        return module
    module["main"] = main
    return relax.transform.Normalize()(module)
