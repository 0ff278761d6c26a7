"""From each form of a TensorFlow model to a source."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from convcheck.errors import UsageError, brief, listing
from convcheck.plugins import LoadOptions, Source

from . import calling
from .frozen import load_frozen
from .keras_files import load_keras
from .sniffing import sniff
from .source import TensorFlowSource
from .vetting import vet_graph

_USUAL_SIGNATURES = ("serving_default", "serve")


def from_file(path: Path, options: LoadOptions) -> Source:
    form = sniff(path)
    if form == "tflite":
        from .lite import LiteSource

        return LiteSource(path, options.signature)
    if form in ("keras", "h5"):
        model = load_keras(path, form == "h5", options.trust_code)
        return TensorFlowSource(calling.of_keras(model, None), f"Keras .{form} file", model)
    if form == "saved model":
        return _from_signatures(_load_saved(path if path.is_dir() else path.parent, options), options.signature, path)
    how, notes = load_frozen(path, form == "text graph", options)
    return TensorFlowSource(how, "frozen GraphDef", notes=notes, took=("outputs",))


def from_live(model: Any, options: LoadOptions, example: object) -> Source:
    if options.weights is not None:
        raise UsageError("--weights is for torch models. Load the weights in the function that returns the model.")
    if hasattr(model, "_flatten_layers"):
        return TensorFlowSource(calling.of_keras(model, example), "Keras model", model)
    if getattr(model, "signatures", None):
        return _from_signatures(model, options.signature, "the SavedModel")
    if not callable(model):
        raise UsageError(f"the {type(model).__name__} cannot be called. Give one of its tf.functions.")
    is_function = isinstance(model, tf.types.experimental.Callable)
    return TensorFlowSource(
        calling.of_function(model if is_function else model.__call__, example), "tf.function", model
    )


def _load_saved(folder: Path, options: LoadOptions) -> Any:
    try:
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
        for graph in () if options.trust_code else graphs:
            vet_graph(folder, graph.graph_def)
        return tf.saved_model.load(str(folder), tags=["serve"] if len(graphs) > 1 else None)
    except (DecodeError, OSError, RuntimeError, tf.errors.OpError) as error:
        raise UsageError(
            f"the SavedModel {folder} is incomplete or damaged ({brief(error)}). Save it again."
        ) from error


def _from_signatures(loaded: Any, wanted: str | None, label: object) -> Source:
    names = list(loaded.signatures)
    chosen = wanted or next(
        (name for name in _USUAL_SIGNATURES if name in names), names[0] if len(names) == 1 else None
    )
    if not names:
        raise UsageError(f"{label} has no signature. Save it with tf.saved_model.save(model, path, signatures=...).")
    if chosen not in names:
        fault = f"has no signature '{wanted}'" if wanted else "has several signatures"
        raise UsageError(f"{label} {fault}. Choose one with --signature: {listing(names, 20)}.")
    notes = (f"of its signatures ({listing(names)}), '{chosen}' is checked",) * (len(names) > 1)
    how = calling.of_function(loaded.signatures[chosen], None)
    return TensorFlowSource(how, "SavedModel", loaded, notes, took=("signature",))
