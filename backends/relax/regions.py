"""Packed functions through which a host module calls its regions' engines."""

import ctypes
import functools
import uuid
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import tvm
import tvm_ffi

from convcheck.errors import Failed
from convcheck.graph.model import Graph, Node, name_of, spec_of
from convcheck.plugins import Runner
from convcheck.tensors import Array, Tensors, TensorSpec


class Regions:
    """A context manager. Function names are process-wide, and bind when a machine is made inside its block."""

    def __init__(self, graph: Graph, engines: Mapping[str, Runner]) -> None:
        self._calls = {
            name_of(node): _packed(node, engines[name_of(node)]) for node in graph.graph if node.name in engines
        }
        self.functions = {name: f"convcheck.region.{uuid.uuid4().hex}" for name in self._calls}
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        for name, call in self._calls.items():
            tvm.register_global_func(self.functions[name], functools.partial(self._call, call))
        return self

    def __exit__(self, *_: object) -> None:
        for function in self.functions.values():
            tvm_ffi.remove_global_func(function)

    def run(self, host: Runner, inputs: Tensors) -> Tensors:
        """TVM turns an engine's exception into one of its own. This raises the engine's."""
        self._error = None
        try:
            return host(inputs)
        except Exception as error:
            raise self._error or error from None

    def _call(self, call: Callable[..., None], *tensors: tvm.runtime.Tensor) -> None:
        try:
            call(*tensors)
        except Exception as error:
            self._error = error
            raise


def _packed(node: Node, engine: Runner) -> Callable[..., None]:
    inputs = [spec_of(value) for value in node.inputs if value is not None]
    outputs = [spec_of(value) for value in node.outputs]

    def call(*tensors: tvm.runtime.Tensor) -> None:
        views = [_view(tensor, spec) for tensor, spec in zip(tensors, [*inputs, *outputs], strict=True)]
        results = engine({spec.name: view for spec, view in zip(inputs, views, strict=False)})
        for spec, view in zip(outputs, views[len(inputs) :], strict=True):
            # Assigning would broadcast or cast a wrong result into a right-looking one.
            got = TensorSpec.of(spec.name, results[spec.name]) if spec.name in results else "nothing"
            if got != spec:
                raise Failed(f"the engine of {name_of(node)} gave {got} where the graph has {spec}")
            view[...] = results[spec.name]

    return call


def _view(tensor: tvm.runtime.Tensor, spec: TensorSpec) -> Array:
    """The tensor's own memory. NumPy cannot take bfloat16 through DLPack."""
    got = TensorSpec(spec.name, tuple(tensor.shape), str(tensor.dtype))
    if got != spec:
        raise Failed(f"the host module computed {got} where the graph has {spec}")
    dtype = np.dtype(spec.dtype)
    size = int(np.prod(tensor.shape)) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray()
    return np.frombuffer(memoryview(memory), dtype).reshape(tensor.shape)
