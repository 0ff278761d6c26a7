"""Compiling the module that the torch frontend has written in the form `torch.module`."""

import functools
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from convcheck.errors import counted
from convcheck.plugins import Build
from convcheck.tensors import BFLOAT16, Array, Tensors, to_array

from . import private


def compile_module(path: Path, inputs: Sequence[str], outputs: Sequence[str], mode: str) -> Build:
    with path.open("rb") as file:
        sys.path += [folder for folder in pickle.load(file) if folder not in sys.path]
        load = pickle.load(file)
    # After 8 compilations of one function, torch runs it uncompiled. Each part of a search has the same `forward`.
    torch.compiler.reset()
    function, example = load(functools.partial(torch.compile, mode=mode))
    buffers = [(buffer, buffer.clone()) for buffer in function.buffers()]

    def run_tensors(tensors: Sequence[torch.Tensor]) -> Tensors:
        with torch.no_grad():
            results = {name: to_array(y).copy() for name, y in zip(outputs, function(*tensors), strict=True)}
            for buffer, saved in buffers:
                buffer.copy_(saved)
        return results

    def run(arrays: Tensors) -> Tensors:
        return run_tensors([_to_tensor(arrays[name], like) for name, like in zip(inputs, example, strict=True)])

    before = private.compiled_graphs()
    run_tensors([tensor.clone() for tensor in example])  # It compiles on its first call.
    graphs = private.compiled_graphs() - before
    if not graphs:
        return Build(run, proves_nothing="torch.compile has compiled no graph, so the module ran as it is")
    return Build(run, (f"torch.compile of the module itself, in {counted(graphs, 'graph')}",))


def _to_tensor(array: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32 if array.dtype == BFLOAT16 else None, order="C")).to(like)
