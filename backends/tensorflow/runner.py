"""Running generated source: from memory, or as the SavedModel that is made from the written files."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from safetensors.numpy import save_file

from convcheck.codegen.loading import run_source
from convcheck.codegen.spelling import formatted
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Runner
from convcheck.tensors import Tensors, to_array

from .source import SAVED_MODEL, SOURCE, WEIGHTS, write_source


def make_module(graph: Graph) -> Any:
    source = write_source(graph)
    weights = {name: weight.copy() for name, weight in source.weights.items()}
    return run_source(Path(f"<generated {SOURCE}>"), source.text).Model(weights)


def write_module(graph: Graph, folder: Path) -> Any:
    """Gives the SavedModel, loaded again."""
    source = write_source(graph)
    (folder / SOURCE).write_text(formatted(source.text))
    save_file({name: weight.copy() for name, weight in source.weights.items()}, folder / WEIGHTS)
    module, outputs = open_module(folder), output_specs(graph)

    def serve(*tensors: Any) -> dict[str, Any]:
        return _named([spec.name for spec in outputs], module(*tensors))

    signature = tf.function(serve, autograph=False).get_concrete_function(*module.__call__.input_signature or [])
    tf.saved_model.save(module, str(folder / SAVED_MODEL), signatures=signature)
    return tf.saved_model.load(str(folder / SAVED_MODEL))


def open_module(folder: Path) -> Any:
    return run_source(folder / SOURCE).load()


def runner_of(module: Any, graph: Graph) -> Runner:
    inputs, outputs = input_specs(graph), [spec.name for spec in output_specs(graph)]

    def run(arrays: Tensors) -> Tensors:
        results = _named(outputs, module(*(tf.constant(arrays[spec.name]) for spec in inputs)))
        return {name: to_array(result) for name, result in results.items()}

    return run


def _named(names: list[str], results: Any) -> dict[str, Any]:
    return dict(zip(names, [results] if len(names) == 1 else results, strict=True))
