"""The TensorFlow frontend: Keras files, SavedModels, frozen graphs, TFLite, and live models and functions."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

from convcheck.errors import UsageError
from convcheck.plugins import LoadOptions, Source

from .formats import detect_format

_REQUIRED_PACKAGES = ("tensorflow", "tf2onnx")


class TensorFlowFrontend:
    reads = ".keras, Keras .h5, a SavedModel, a frozen GraphDef, .tflite"

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            return detect_format(model) is not None
        tf = sys.modules.get("tensorflow")
        if tf is None:  # A live TensorFlow model cannot exist unless TensorFlow is already imported.
            return False
        from .private_tensorflow import is_trackable

        return isinstance(model, tf.Module | tf.types.experimental.Callable) or is_trackable(model)

    def watching_builds(self) -> contextlib.AbstractContextManager[None]:
        if not importlib.util.find_spec("wrapt"):  # It comes with TensorFlow.
            return contextlib.nullcontext()
        from .built_lines import recording

        return recording()

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        if not all(map(importlib.util.find_spec, _REQUIRED_PACKAGES)):
            label = model if isinstance(model, Path) else "the model"
            raise UsageError(
                f'{label} needs TensorFlow and tf2onnx. Run pip install ".[tensorflow]" in the convcheck checkout.'
            )
        if isinstance(model, Path):
            # Files are loaded in a worker, so this does not change the Keras backend of the user's own process.
            os.environ["KERAS_BACKEND"] = "tensorflow"
        from . import loading  # This imports TensorFlow.

        if isinstance(model, Path):
            return loading.from_file(model, options)
        return loading.from_live(model, options, example)
