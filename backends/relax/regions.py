"""Packed functions through which a host module calls its regions' engines."""

import contextlib
import ctypes
import uuid
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tvm
import tvm_ffi

from convcheck.errors import Failed
from convcheck.graph.model import Graph, Node, name_of, spec_of
from convcheck.plugins import Runner
from convcheck.tensors import Array, TensorSpec


@contextlib.contextmanager
def registered(graph: Graph, engines: Mapping[str, Runner]) -> Iterator[dict[str, str]]:
    """The function's name for each region. Names are process-wide, and bind when a machine is made."""
    functions = {}
    try:
        for node in graph.graph:
            if (name := name_of(node)) in engines:
                functions[name] = f"convcheck.region.{uuid.uuid4().hex}"
                tvm.register_global_func(functions[name], _packed(node, engines[name]))
        yield functions
    finally:
        for name in functions.values():
            tvm_ffi.remove_global_func(name)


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
