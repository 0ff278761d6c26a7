"""Ports by TensorFlow's converter, of a Keras network that is trained on the digits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from studied import digits
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.tools import flatbuffer_utils

from convcheck.tensors import Array

from .trial import Batch, Trial

Random = np.random.Generator
_FORMS = ("TFLite, int8 ends", "TFLite, uint8 ends", "TFLite, float ends", "TFLite, dynamic range")
_ENDS = {"TFLite, int8 ends": tf.int8, "TFLite, uint8 ends": tf.uint8}
_UNITS = ("stem", "depthwise", "pointwise", "last")
_FAULTS = ("epsilon", "no bias", "leaky activation", "transposed kernel", "two channels swapped")


def _network(faulty: str = "", fault: str = "") -> Any:
    layers = keras.layers

    def unit(x: Any, convolution: Any) -> Any:
        name = convolution.name
        x = layers.BatchNormalization(momentum=0.8, name=f"{name}_norm")(convolution(x))
        slope = 0.02 if (name, fault) == (faulty, "leaky activation") else 0.0
        return layers.ReLU(negative_slope=slope, name=f"{name}_relu")(x)

    image = keras.Input((8, 8, 1), name="image")
    x = unit(image, layers.Conv2D(16, 3, padding="same", name="stem"))
    y = unit(x, layers.DepthwiseConv2D(3, padding="same", name="depthwise"))
    y = unit(y, layers.Conv2D(16, 1, name="pointwise"))
    x = unit(layers.MaxPool2D()(layers.Add()([x, y])), layers.Conv2D(32, 3, name="last"))
    return keras.Model(image, layers.Dense(10, name="head")(layers.Flatten()(x)))


def _with_fault(trained: Any, unit: str, fault: str) -> Any:
    model = _network(unit, fault)
    model.set_weights(trained.get_weights())
    kernel, norm = model.get_layer(unit).kernel, model.get_layer(f"{unit}_norm")
    array = kernel.numpy()
    if fault == "epsilon":
        norm.epsilon = float(np.median(norm.moving_variance)) / 10
    elif fault == "no bias":
        norm.beta.assign(0 * norm.beta)
    elif fault == "transposed kernel":
        kernel.assign(array.swapaxes(0, 1) if len(array) > 1 else array.swapaxes(2, 3))
    elif fault == "two channels swapped":
        channels = array.reshape(*array.shape[:2], -1)
        kernel.assign(channels[..., [1, 0, *range(2, channels.shape[-1])]].reshape(array.shape))
    return model


def _converter(model: Any, form: str, calibration: Array) -> Any:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if form != "TFLite, dynamic range":
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
    converter.inference_input_type = converter.inference_output_type = _ENDS.get(form, tf.float32)
    return converter


def _miscalibrated(model: Any, calibration: Array, unit: str, factor: float) -> bytes:
    """The converter has no public way to change one range, so this stops it between its two steps."""
    converter = _converter(model, "TFLite, float ends", calibration)
    converter._experimental_calibrate_only = True
    calibrated = flatbuffer_utils.read_model_from_bytearray(bytearray(converter.convert()))
    graph = calibrated.subgraphs[0]
    results = [graph.tensors[operator.outputs[0]] for operator in graph.operators]
    (tensor,) = (one for one in results if f"/{unit}_relu".encode() in one.name.split(b";")[0])
    tensor.quantization.max = tensor.quantization.max * np.float32(factor)
    return bytes(mlir_quantize(flatbuffer_utils.convert_object_to_bytearray(calibrated)))


def _trials(model: Any, calibration: Array, folder: Path, count: int, random: Random) -> Iterator[Trial]:
    def saved(name: str, contents: bytes) -> Path:
        (path := folder / f"{name}.tflite").write_bytes(contents)
        return path

    def modules(unit: str) -> tuple[str, ...]:
        return unit, f"{unit}_norm", f"{unit}_relu"

    for number in range(count):
        form = _FORMS[number % len(_FORMS)]
        yield Trial(saved(f"healthy{number}", _converter(model, form, calibration).convert()), "healthy", form)

        unit, fault = str(random.choice(_UNITS)), str(random.choice(_FAULTS))
        contents = _converter(_with_fault(model, unit, fault), form, calibration).convert()
        yield Trial(saved(f"buggy{number}", contents), "buggy", form, fault, modules(unit))

        unit, factor = str(random.choice(_UNITS)), float(random.choice([1 / 8, 1 / 4, 32, 64]))
        path = saved(f"miscalibrated{number}", _miscalibrated(model, calibration, unit, factor))
        yield Trial(path, "miscalibrated", "TFLite, float ends", f"range times {factor:g}", modules(unit))


def make_batch(folder: Path, count: int, random: Random) -> Batch:
    """Train the network, and make `count` ports of each kind."""
    keras.utils.set_random_seed(0)
    (images, labels), (unseen, answers) = (digits(held_out) for held_out in (False, True))
    images, unseen = (array.transpose(0, 2, 3, 1).copy() for array in (images, unseen))
    model = _network()
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, batch_size=64, epochs=6, verbose=0)
    model.save(folder / "float.keras")
    trials = list(_trials(model, images[:128], folder, count, random))
    return Batch(folder / "float.keras", unseen[:64], answers[:64], trials)
