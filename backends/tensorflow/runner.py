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

from .source import SAVED_MODEL_FOLDER, SOURCE_FILE, WEIGHTS_FILE, write_source


def make_module(graph: Graph) -> Any:
    """Generate the graph's source, and instantiate it in memory with its weights."""
    source = write_source(graph)
    weights = {name: weight.copy() for name, weight in source.weights.items()}
    return run_source(Path(f"<generated {SOURCE_FILE}>"), source.text).Model(weights)


def write_module(graph: Graph, folder: Path) -> Any:
    """Write the source, the weights and a SavedModel to `folder`. Return the SavedModel, loaded from there."""
    source = write_source(graph)
    (folder / SOURCE_FILE).write_text(formatted(source.text))
    save_file({name: weight.copy() for name, weight in source.weights.items()}, folder / WEIGHTS_FILE)
    module = open_module(folder)
    output_names = [spec.name for spec in output_specs(graph)]

    def serve(*tensors: Any) -> dict[str, Any]:
        return _name_results(output_names, module(*tensors))

    tensor_specs = module.__call__.input_signature or []
    signature = tf.function(serve, autograph=False).get_concrete_function(*tensor_specs)
    tf.saved_model.save(module, str(folder / SAVED_MODEL_FOLDER), signatures=signature)
    return tf.saved_model.load(str(folder / SAVED_MODEL_FOLDER))


def open_module(folder: Path) -> Any:
    """Load the `tf.Module` from the source and weights that `write_module` wrote."""
    return run_source(folder / SOURCE_FILE).load()


def make_runner(module: Any, graph: Graph) -> Runner:
    """Wrap `module` to take and return the graph's named arrays."""
    inputs = input_specs(graph)
    output_names = [spec.name for spec in output_specs(graph)]

    def run(arrays: Tensors) -> Tensors:
        tensors = [tf.constant(arrays[spec.name]) for spec in inputs]
        results = _name_results(output_names, module(*tensors))
        return {name: to_array(result) for name, result in results.items()}

    return run


def _name_results(names: list[str], results: Any) -> dict[str, Any]:
    if len(names) == 1:
        results = [results]
    return dict(zip(names, results, strict=True))
