"""Compiling a Relax module, and running it on the virtual machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from convcheck.tensors import Array, Tensors


def this_cpu() -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())})


@dataclass(frozen=True)
class Program:
    """A compiled module, whose `main` takes the inputs and then the weights."""

    executable: Any
    """Or the path of a library."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Sequence[tvm.runtime.Tensor] = field(default=(), repr=False)


class Machine:
    def __init__(self, program: Program) -> None:
        library = program.executable
        library = tvm.runtime.load_module(str(library.resolve())) if isinstance(library, Path) else library
        self.vm, self._program = relax.VirtualMachine(library, tvm.cpu()), program
        self._main = self.vm["main"]

    def run(self, arrays: Tensors) -> Tensors:
        # An output that the module does not return is the comparator's to report.
        return dict(zip(self._program.outputs, flat(self.resident(arrays)()), strict=False))

    def resident(self, arrays: Tensors) -> Callable[[], Any]:
        arguments = [*(tvm.runtime.tensor(arrays[name]) for name in self._program.inputs), *self._program.weights]
        return lambda: self._main(*arguments)


def flat(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.runtime.ShapeTuple):
        return [np.array(list(result), np.int64)]
    if isinstance(result, int | float):
        return [np.array(result)]
    return [] if result is None else [array for item in result for array in flat(item)]
