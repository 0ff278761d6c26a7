"""Running generated source: from memory, or from the files that `convert` wrote."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from convcheck.codegen.loading import run_source
from convcheck.codegen.spelling import formatted
from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Runner
from convcheck.tensors import Tensors, to_array

from .arrays import to_tensor, wrapped
from .source import write_source

SOURCE, WEIGHTS = "model.py", "weights.safetensors"


def make_module(graph: Graph) -> torch.nn.Module:
    source = write_source(graph)
    with torch.device("meta"):
        module: torch.nn.Module = run_source(Path(f"<generated {SOURCE}>"), source.text).Model()
    module.load_state_dict({name: wrapped(weight.copy()) for name, weight in source.weights.items()}, assign=True)
    return module.eval()


def write_module(graph: Graph, folder: Path) -> None:
    source = write_source(graph)
    (folder / SOURCE).write_text(formatted(source.text))
    save_file({name: wrapped(weight.copy()) for name, weight in source.weights.items()}, folder / WEIGHTS)


def open_module(folder: Path) -> torch.nn.Module:
    module: torch.nn.Module = run_source(folder / SOURCE).load()
    return module


def runner_of(module: torch.nn.Module, graph: Graph) -> Runner:
    inputs, outputs = input_specs(graph), output_specs(graph)

    def run(arrays: Tensors) -> Tensors:
        try:
            with torch.inference_mode():
                results = module(*(to_tensor(arrays[spec.name]) for spec in inputs))
        except NotImplementedError as error:
            raise Unsupported(brief(error)) from error
        pairs = zip(outputs, [results] if len(outputs) == 1 else results, strict=True)
        return {spec.name: to_array(result) for spec, result in pairs}

    return run
