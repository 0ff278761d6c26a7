"""A Relax module as files: TVMScript, its weights, and the library that is compiled from those two."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from safetensors.numpy import save_file

from convcheck.codegen.loading import run_source
from convcheck.codegen.spelling import Names, formatted, literal
from convcheck.tensors import TensorSpec

from .importer import Imported
from .lifting import lifted
from .machine import Program

_MODULE = '''"""The model as TVMScript. `load()` gives it with its weights bound. Written by convcheck."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (NumPy learns bfloat16 from it)
import tvm
from safetensors.numpy import load_file
{script}


def load(path: str | Path = Path(__file__).with_suffix(".safetensors")) -> tvm.IRModule:
    weights = {{name: tvm.runtime.tensor(array) for name, array in load_file(path).items()}}
    return tvm.relax.transform.BindParams("main", weights)(Module)
'''
_RUN = '''"""Run {library}: python run.py [INPUTS.npz [OUTPUTS.npz]]. Without a file, the inputs are ones."""

import os
import sys
from pathlib import Path

os.environ.setdefault("TVM_NUM_THREADS", str(os.cpu_count()))  # TVM would take half.

import numpy as np
import tvm
from tvm import relax

INPUTS = {inputs}
OUTPUTS = {outputs}

if __name__ == "__main__":
    given = np.load(sys.argv[1]) if sys.argv[1:] else {{name: np.ones(shape) for name, (shape, _) in INPUTS.items()}}
    library = tvm.runtime.load_module(str(Path(__file__).resolve().with_name("{library}")))
    main = relax.VirtualMachine(library, device := tvm.device({device}))["main"]
    results = main(*(tvm.runtime.tensor(given[name].astype(dtype), device) for name, (_, dtype) in INPUTS.items()))
    outputs = {{name: y.numpy() for name, y in zip(OUTPUTS, results if len(OUTPUTS) > 1 else [results])}}
    for name, y in outputs.items():
        print(repr(name), y.shape, y.dtype, y.ravel()[:4])
    if sys.argv[2:]:
        np.savez(sys.argv[2], **outputs)
'''


def write_script(imported: Imported, path: Path) -> None:
    """TVMScript prints only scalar constants, so the others become parameters."""
    taken = Names(["R", "T", "I", "cls", *(parameter.name for parameter in imported.module["main"].params)])

    def name_of(constant: Any) -> str | None:
        array = constant.value.numpy()
        # A float is printed with too few digits to come back the same.
        if not array.ndim and array.dtype.kind in "fiub" and abs(float(array)) < 1e6 and array * 16 % 1 == 0:
            return None
        return taken.fresh(imported.names.get(constant, "constant").removesuffix("/folded"))

    module, weights = lifted(imported.module, name_of)
    lines = (line.removeprefix("# ") if line.startswith("# from ") else line for line in module.script().splitlines())
    path.write_text(formatted(_MODULE.format(script="\n".join(lines))))
    save_file({name: tensor.numpy() for name, tensor in weights.items()}, path.with_suffix(".safetensors"))


def open_script(path: Path) -> tvm.IRModule:
    return run_source(path).load()


def write_runner(path: Path, program: Program, inputs: Sequence[TensorSpec]) -> None:
    table = ", ".join(f"{literal(spec.name)}: {literal((spec.shape, spec.dtype))}" for spec in inputs)
    device = literal("cpu" if program.device == "llvm" else program.device)
    words = {"library": program.executable.name, "outputs": literal(list(program.outputs)), "device": device}
    path.write_text(formatted(_RUN.format(inputs=f"{{{table}}}", **words)))
