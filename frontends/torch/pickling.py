"""The form `torch.module`: the user's own module, pickled for a backend in another process.

The file holds two pickles. The first is `sys.path`, which the second needs. The second is a function that takes a
wrapper for the module, such as `torch.compile`, and returns a function of flat tensors and an example of those.
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from convcheck.errors import Unsupported
from convcheck.graph.origin import package_of

from .calling import CallingConvention, of_program
from .exporting import Flat

Tensors = tuple[torch.Tensor, ...]


def write_module(flat: Flat, program: torch.export.ExportedProgram | None, example: Tensors, path: Path) -> None:
    """`program` is what the module came from, if it did. Its module cannot be pickled, but it can be saved."""
    if isinstance(flat.wrapped, torch.jit.ScriptModule):
        raise Unsupported("the backend needs an nn.Module or a .pt2 file, and TorchScript is neither")
    names = flat.inputs
    model: tuple[nn.Module, CallingConvention] | bytes = (flat.wrapped, flat.convention)
    if program is not None:
        saved = io.BytesIO()
        torch.export.save(program, saved)
        model = saved.getvalue()

    def load(wrap: Callable[[nn.Module], Any]) -> tuple[Flat, Tensors]:
        module, convention = _from_saved_program(model) if isinstance(model, bytes) else model
        return Flat(wrap(module), convention, names), example

    with contextlib.ExitStack() as stack, path.open("wb") as file:
        for name in {type(layer).__module__ for layer in flat.wrapped.modules()}:
            # The user's own file may have a name that no other process can import.
            own_file = getattr(sys.modules.get(name), "__file__", None)
            if own_file and not package_of(own_file):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        pickle.dump(sys.path, file)
        cloudpickle.dump(load, file)


def _from_saved_program(saved: bytes) -> tuple[nn.Module, CallingConvention]:
    program = torch.export.load(io.BytesIO(saved))
    return program.module(), of_program(program)
