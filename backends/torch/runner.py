"""Running generated source."""

import linecache
from typing import Any

import numpy as np
import torch

from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.graph.precision import widen
from convcheck.plugins import Build
from convcheck.tensors import Tensors, is_float, to_array

from .arrays import to_tensor
from .source import ModuleSource, write_source

_FILE_NAME = "<generated model.py>"


def build(graph: Graph, in_float64: bool) -> Build:
    module = load_module(write_source(widen(graph) if in_float64 else graph))
    inputs, outputs = input_specs(graph), output_specs(graph)

    def run(arrays: Tensors) -> Tensors:
        tensors = [to_tensor(arrays[spec.name]) for spec in inputs]
        if in_float64:
            tensors = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
        try:
            with torch.inference_mode():
                results = map(to_array, module(*tensors))
        except NotImplementedError as error:
            raise Unsupported(brief(error)) from error
        return {
            spec.name: array.astype(np.dtype(spec.dtype)) if in_float64 and is_float(array.dtype) else array
            for spec, array in zip(outputs, results, strict=True)
        }

    return Build(run, notes=("computed in float64; its outputs are rounded to the model's types",) * in_float64)


def load_module(source: ModuleSource) -> torch.nn.Module:
    # With the text in linecache, a traceback in the log shows the generated line.
    linecache.cache[_FILE_NAME] = (len(source.text), None, source.text.splitlines(keepends=True), _FILE_NAME)
    namespace: dict[str, Any] = {"__name__": "model"}
    exec(compile(source.text, _FILE_NAME, "exec"), namespace)
    module: torch.nn.Module = namespace["Model"]()
    module.load_state_dict({name: to_tensor(array) for name, array in source.weights.items()}, assign=True)
    return module.eval()
