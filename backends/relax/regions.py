"""Packed functions through which a host module calls its regions' engines."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
import tvm
import tvm_ffi

from convcheck.errors import Failed
from convcheck.plugins import RegionCall, Runner
from convcheck.tensors import Array, Tensors, TensorSpec


def function_name(region: str) -> str:
    return f"convcheck.{region}"


class Regions:
    """A context manager. Function names are process-wide, and bind when a machine is made inside its block."""

    def __init__(self, calls: Mapping[str, RegionCall]) -> None:
        self._calls = calls
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        for name in self._calls:
            tvm.register_global_func(function_name(name), functools.partial(self._call, name))
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._calls:
            tvm_ffi.remove_global_func(function_name(name))

    def run(self, host: Runner, inputs: Tensors) -> Tensors:
        """TVM turns an engine's exception into one of its own. This raises the engine's."""
        self._error = None
        try:
            return host(inputs)
        except Exception as error:
            raise self._error or error from None

    def _call(self, name: str, *tensors: tvm.runtime.Tensor) -> None:
        try:
            _call(name, self._calls[name], tensors)
        except Exception as error:
            self._error = error
            raise


def _call(name: str, region: RegionCall, tensors: tuple[tvm.runtime.Tensor, ...]) -> None:
    views = [_view(tensor, spec) for tensor, spec in zip(tensors, [*region.inputs, *region.outputs], strict=True)]
    results = region.engine({spec.name: view for spec, view in zip(region.inputs, views, strict=False)})
    for spec, view in zip(region.outputs, views[len(region.inputs) :], strict=True):
        # Assigning would broadcast or cast a wrong result into a right-looking one.
        got = TensorSpec.of(spec.name, results[spec.name]) if spec.name in results else "nothing"
        if got != spec:
            raise Failed(f"the engine of {name} gave {got} where the graph has {spec}")
        view[...] = results[spec.name]


def _view(tensor: tvm.runtime.Tensor, spec: TensorSpec) -> Array:
    """The tensor's own memory. NumPy cannot take bfloat16 through DLPack."""
    got = TensorSpec(spec.name, tuple(tensor.shape), str(tensor.dtype))
    if got != spec:
        raise Failed(f"the host module computed {got} where the graph has {spec}")
    dtype = np.dtype(spec.dtype)
    size = int(np.prod(tensor.shape)) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray()
    return np.frombuffer(memoryview(memory), dtype).reshape(tensor.shape)
