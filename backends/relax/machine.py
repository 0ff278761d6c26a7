"""Compiling a Relax module, and running it on the virtual machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from convcheck.tensors import Array, Tensors


@dataclass(frozen=True)
class Program:
    """A compiled module, whose `main` takes the inputs and then the weights."""

    executable: Any
    """Or the path of a library."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Sequence[tvm.runtime.Tensor] = field(default=(), repr=False)
    device: str = "llvm"
    """The kind of its target."""


class Machine:
    def __init__(self, program: Program) -> None:
        library = program.executable
        library = tvm.runtime.load_module(str(library.resolve())) if isinstance(library, Path) else library
        self._device = tvm.device("cpu" if program.device == "llvm" else program.device)
        self.vm, self._program = relax.VirtualMachine(library, self._device), program
        self._main = self.vm["main"]

    def run(self, arrays: Tensors) -> Tensors:
        # An output that the module does not return is the comparator's to report.
        return dict(zip(self._program.outputs, flat(self.resident(arrays)()), strict=False))

    def resident(self, arrays: Tensors) -> Callable[[], Any]:
        arguments = [
            *(tvm.runtime.tensor(arrays[name], self._device) for name in self._program.inputs),
            *self._program.weights,
        ]

        def run() -> Any:
            results = self._main(*arguments)
            self._device.sync()
            return results

        return run


def flat(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.runtime.ShapeTuple):
        return [np.array(list(result), np.int64)]
    if isinstance(result, int | float):
        return [np.array(result)]
    return [] if result is None else [array for item in result for array in flat(item)]
