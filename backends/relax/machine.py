"""Compiling a Relax module, and running it on the virtual machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from convcheck.plugins import Runner
from convcheck.tensors import Array, Tensors

from .pipeline import compile_kernels, kernels_of


def compile_module(module: tvm.IRModule, stock: bool) -> Any:
    """Stock is plain `tvm.compile`. Otherwise operators are fused, for the instructions of this CPU."""
    if stock:
        return tvm.compile(module, target="llvm")
    target = tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())})
    return compile_kernels(kernels_of(module, target), target)


def start(executable: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Runner:
    """`executable` may be the path of a library."""
    executable = tvm.runtime.load_module(str(executable.resolve())) if isinstance(executable, Path) else executable
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]

    def run(arrays: Tensors) -> Tensors:
        results = call(main, [arrays[name] for name in inputs])
        # An output that the module does not return is the comparator's to report.
        return dict(zip(outputs, results, strict=False))

    return run


def call(function: Any, arrays: Sequence[Array]) -> list[Array]:
    return _flat(function(*map(tvm.runtime.tensor, arrays)))


def _flat(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.runtime.ShapeTuple):
        return [np.array(list(result), np.int64)]
    if isinstance(result, int | float):
        return [np.array(result)]
    return [] if result is None else [array for item in result for array in _flat(item)]
