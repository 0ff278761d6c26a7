"""A compiled module as files for the cache. Its weights lie beside the library, which is then quick to link."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.support import cc

from .lifting import lifted
from .machine import Program

_LEAST_LIFTED = 4096
_LIBRARY, _WEIGHTS, _INDEX = "kernels.so", "weights.bin", "program.json"


def can_link() -> bool:
    return cc.get_cc() is not None


def without_weights(module: tvm.IRModule) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    numbers = itertools.count()

    def name_of(constant: Any) -> str | None:
        is_large = math.prod(constant.value.shape) >= _LEAST_LIFTED and "bfloat" not in str(constant.value.dtype)
        return f"weight_{next(numbers)}" if is_large else None

    module, weights = lifted(module, name_of)
    return module, list(weights.values())


def keep(program: Program, folder: Path) -> Program:
    """Gives the program with the library that was written, since its code need not be generated twice."""
    program.executable.export_library(str(folder / _LIBRARY))
    with (folder / _WEIGHTS).open("wb") as file:
        for tensor in program.weights:
            np.from_dlpack(tensor).tofile(file)
    types = [(list(tensor.shape), str(tensor.dtype)) for tensor in program.weights]
    (folder / _INDEX).write_text(json.dumps([program.inputs, program.outputs, types]))
    return replace(program, executable=folder / _LIBRARY)


def restore(folder: Path) -> Program:
    inputs, outputs, types = json.loads((folder / _INDEX).read_text())
    weights = [tvm.runtime.empty(shape, dtype) for shape, dtype in types]
    with (folder / _WEIGHTS).open("rb") as file:
        for tensor, (shape, dtype) in zip(weights, types, strict=True):
            tensor.copyfrom(np.fromfile(file, dtype, math.prod(shape)).reshape(shape))
    return Program(folder / _LIBRARY, inputs, outputs, weights)
