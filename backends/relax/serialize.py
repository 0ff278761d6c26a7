"""Saving a compiled module for the cache. Large weights are stored beside the library, so that it links quickly."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.support import cc

from .lifting import lift_constants
from .machine import Program

_MIN_LIFTED_ELEMENTS = 4096
_LIBRARY = "kernels.so"
_WEIGHTS = "weights.bin"
_INDEX = "program.json"


def can_link() -> bool:
    """Return whether a C++ compiler is installed, which TVM needs to link a shared library."""
    return cc.get_cc() is not None


def lift_weights(module: tvm.IRModule) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    """Turn the large constants of `main` into parameters. Return the new module and their values, in order."""
    numbers = itertools.count()

    def parameter_name(constant: Any) -> str | None:
        if math.prod(constant.value.shape) < _MIN_LIFTED_ELEMENTS or "bfloat" in str(constant.value.dtype):
            return None
        return f"weight_{next(numbers)}"

    module, weights = lift_constants(module, parameter_name)
    return module, list(weights.values())


def save_program(program: Program, folder: Path) -> Program:
    """Write a program to `folder`. Return one that uses the written library, so that code is not generated twice."""
    program.executable.export_library(str(folder / _LIBRARY))
    with (folder / _WEIGHTS).open("wb") as file:
        for tensor in program.weights:
            np.from_dlpack(tensor).tofile(file)
    types = [(list(tensor.shape), str(tensor.dtype)) for tensor in program.weights]
    (folder / _INDEX).write_text(json.dumps([program.inputs, program.outputs, types]))
    return replace(program, executable=folder / _LIBRARY)


def load_program(folder: Path) -> Program:
    """Read what `save_program` wrote."""
    inputs, outputs, types = json.loads((folder / _INDEX).read_text())
    weights = [tvm.runtime.empty(shape, dtype) for shape, dtype in types]
    with (folder / _WEIGHTS).open("rb") as file:
        for tensor, (shape, dtype) in zip(weights, types, strict=True):
            tensor.copyfrom(np.fromfile(file, dtype, math.prod(shape)).reshape(shape))
    return Program(folder / _LIBRARY, inputs, outputs, weights)
