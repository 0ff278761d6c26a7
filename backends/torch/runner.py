"""Running generated source."""

import linecache
from typing import Any

import torch

from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Build
from convcheck.tensors import Tensors, to_array

from .arrays import to_tensor
from .source import ModuleSource, write_source

_FILE_NAME = "<generated model.py>"


def build(graph: Graph) -> Build:
    module = load_module(write_source(graph))
    inputs, outputs = input_specs(graph), output_specs(graph)

    def run(arrays: Tensors) -> Tensors:
        try:
            with torch.inference_mode():
                results = module(*(to_tensor(arrays[spec.name]) for spec in inputs))
        except NotImplementedError as error:
            raise Unsupported(brief(error)) from error
        return {spec.name: to_array(result) for spec, result in zip(outputs, results, strict=True)}

    return Build(run)


def load_module(source: ModuleSource) -> torch.nn.Module:
    # With the text in linecache, a traceback in the log shows the generated line.
    linecache.cache[_FILE_NAME] = (len(source.text), None, source.text.splitlines(keepends=True), _FILE_NAME)
    namespace: dict[str, Any] = {"__name__": "model"}
    exec(compile(source.text, _FILE_NAME, "exec"), namespace)
    module: torch.nn.Module = namespace["Model"]()
    module.load_state_dict({name: to_tensor(array) for name, array in source.weights.items()}, assign=True)
    return module.eval()
