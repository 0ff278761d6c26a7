"""Running generated source: from memory, or from the files that `convert` wrote."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from convcheck.codegen.loading import run_source
from convcheck.codegen.spelling import formatted
from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Build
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


def build_of(module: torch.nn.Module, graph: Graph, device: str, tf32: bool) -> Build:
    inputs, outputs, module = input_specs(graph), output_specs(graph), module.to(device)

    def resident(arrays: Tensors) -> Callable[[], Any]:
        tensors = [to_tensor(arrays[spec.name]).to(device) for spec in inputs]

        def call() -> Any:
            with torch.inference_mode(), _on_gpu(tf32) if device == "cuda" else contextlib.nullcontext():
                return module(*tensors)

        return call

    def run(arrays: Tensors) -> Tensors:
        try:
            results = resident(arrays)()
        except NotImplementedError as error:
            raise Unsupported(brief(error)) from error
        pairs = zip(outputs, [results] if len(outputs) == 1 else results, strict=True)
        return {spec.name: to_array(result) for spec, result in pairs}

    return Build(run, resident=resident)


@contextlib.contextmanager
def _on_gpu(tf32: bool) -> Iterator[None]:
    """Left to itself, torch uses TF32 for convolutions but not for products, and sums half precision in half."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    with torch.device("cuda"):
        yield
    torch.cuda.synchronize()
