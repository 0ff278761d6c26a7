"""The TensorFlow frontend: Keras files, SavedModels, frozen graphs, TFLite, and live models and functions."""

import importlib.util
import os
import sys
from pathlib import Path

from convcheck.errors import UsageError
from convcheck.plugins import LoadOptions, Source

from .sniffing import sniff

_NEEDED = ("tensorflow", "tf2onnx")


class TensorFlowFrontend:
    reads = ".keras, Keras .h5, a SavedModel, a frozen GraphDef, .tflite"

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            return sniff(model) is not None
        tf = sys.modules.get("tensorflow")  # Whoever holds a TensorFlow model has imported it.
        return tf is not None and (
            isinstance(model, tf.Module | tf.types.experimental.Callable | tf.__internal__.tracking.Trackable)
        )

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        if not all(map(importlib.util.find_spec, _NEEDED)):
            raise UsageError(
                f"{model if isinstance(model, Path) else 'the model'} needs TensorFlow and tf2onnx. "
                'Run pip install ".[tensorflow]" in the convcheck checkout.'
            )
        if isinstance(model, Path):  # This is a worker, so the user's own choice of Keras's backend is not touched.
            os.environ["KERAS_BACKEND"] = "tensorflow"
        from . import loading

        return (
            loading.from_file(model, options) if isinstance(model, Path) else loading.from_live(model, options, example)
        )
