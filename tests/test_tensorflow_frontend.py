"""Each form of a TensorFlow model gives its reference, and a graph that matches it."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import convcheck
from convcheck.backends.torch.source import write_source
from convcheck.errors import UsageError
from convcheck.graph.origin import origin_of
from convcheck.plugins import LoadOptions
from convcheck.sources.identify import identify
from convcheck.sources.loaded import LoadedSource
from support.graphs import build_here, normal, plain


def cnn():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((9, 9, 2), name="image"),
            layers.Conv2D(4, 3, strides=2, padding="same", name="stem"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(),
            layers.DepthwiseConv2D(3, padding="same", activation="gelu", name="depthwise"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(3, name="head"),
        ]
    )
    model.set_weights([w + np.abs(normal(*w.shape, seed=n)) / 4 for n, w in enumerate(model.get_weights())])
    return model


def load(given, **options):
    return LoadedSource(identify(given, LoadOptions(**options)))._source


def assert_translates(source, x, expected):
    inputs = {source.describe().inputs[0].name: x}
    graph, reference = source.translate(inputs), source.run(inputs)
    np.testing.assert_allclose(*reference.values(), expected, atol=1e-5)
    for outputs in (plain(graph, inputs), build_here("torch", graph, inputs).run(inputs)):
        assert list(outputs) == list(reference)
        np.testing.assert_allclose(*outputs.values(), expected, atol=1e-4)
    return graph


def function_of(model):
    return tf.function(lambda image: model(image)).get_concrete_function(tf.TensorSpec([None, 9, 9, 2], name="image"))


def save(model, form):
    if form in ("keras", "h5"):
        model.save(f"model.{form}")
        return Path(f"model.{form}").rename("renamed.bin")
    if form == "saved":
        model.export("saved", verbose=False)
        return Path("saved")
    frozen = convert_variables_to_constants_v2(function_of(model))
    is_lite = form == "tflite"
    data = (
        tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert()
        if is_lite
        else frozen.graph.as_graph_def().SerializeToString()
    )
    Path("model.bin").write_bytes(data)
    return Path("model.bin")


@pytest.mark.parametrize("form", ["keras", "h5", "saved", "frozen", "tflite", "live", "function"])
def test_forms(form):
    model, x = cnn(), normal(2, 9, 9, 2)
    given = model if form == "live" else function_of(model) if form == "function" else save(model, form)
    graph = assert_translates(load(given), x, model(x))
    if form in ("keras", "h5", "live"):
        assert {"stem", "norm", "depthwise", "head"} <= {origin_of(node).module for node in graph.graph}


def test_a_keras_2_file(cli):
    script = """import tf_keras as k
k.Sequential([k.layers.GRU(3, input_shape=(4, 2)), k.layers.Dense(2)]).save("old.h5")"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    outcome = cli("compare", "old.h5", "--samples", 2)
    assert (outcome.status, outcome.report["reference"]) == (0, "tensorflow"), outcome.out


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "attention"])
def test_sequences_run_on_relax(layer):
    keras.utils.set_random_seed(0)
    given = keras.Input((3, 4))
    y = layers.MultiHeadAttention(2, 4)(given, given) if layer == "attention" else getattr(layers, layer)(5)(given)
    model, x = keras.Model(given, y), normal(2, 3, 4)
    graph = assert_translates(load(model), x, model(x))
    inputs = {graph.graph.inputs[0].name: x}
    np.testing.assert_allclose(*build_here("relax", graph, inputs).run(inputs).values(), model(x), atol=1e-5)


def test_the_signature_inputs_and_outputs_can_be_chosen(cli):
    module, spec = tf.Module(), [tf.TensorSpec([2], name="x")]
    module.gain = tf.Variable(3.0)
    functions = {"scale": lambda x: {"y": x * module.gain}, "shift": lambda x: {"y": x + module.gain}}
    tf.saved_model.save(module, "saved", {name: tf.function(f, input_signature=spec) for name, f in functions.items()})
    with pytest.raises(UsageError, match="--signature: scale, shift"):
        load("saved")
    assert_translates(load("saved", signature="shift"), np.float32([1, 2]), [4, 5])

    with tf.Graph().as_default() as graph:
        tf.tanh(tf.abs(tf.negative(tf.compat.v1.placeholder(tf.float32, [2], "x"), "a"), "b"), "c")
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert_translates(load("graph.pb", inputs=("a",), outputs=("b",)), np.float32([-1, 2]), [1, 2])
    with pytest.raises(UsageError, match="no tensor 'bb'"):
        load("graph.pb", outputs=("bb",))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_lambda_layer_needs_trust(suffix):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x * 2, output_shape=(2,), name="twice")]).save(
        f"m.{suffix}"
    )
    with pytest.raises(UsageError, match=r"Lambda layer 'twice'.*--trust-code"):
        load(f"m.{suffix}")
    assert_translates(load(f"m.{suffix}", trust_code=True), np.float32([[1, 2]]), [[2, 4]])


def test_a_keras_cnn_converted_to_torch_has_the_same_gradients():
    model, x = cnn(), normal(3, 9, 9, 2)
    port = convcheck.convert(model, to="torch", data=x)
    with tf.GradientTape() as tape:
        tape.watch(image := tf.constant(x))
        loss = tf.reduce_sum(model(image) ** 2)
    wanted = tape.gradient(loss, {"x": image} | {w.path.split("/", 1)[-1]: w for w in model.trainable_weights})
    port(given := torch.tensor(x, requires_grad=True)).square().sum().backward()
    got = {
        "x": given.grad,
        "stem/kernel": port.stem.weight.grad.permute(2, 3, 1, 0),
        "stem/bias": port.stem.bias.grad,
        "norm/gamma": port.norm.weight.grad,
        "norm/beta": port.norm.bias.grad,
        "depthwise/kernel": port.depthwise.weight.grad.permute(2, 3, 0, 1),
        "depthwise/bias": port.depthwise.bias.grad,
        "head/kernel": port.head.weight.grad.T,
        "head/bias": port.head.bias.grad,
    }
    assert len(list(port.parameters())) == len(model.trainable_weights) == len(wanted) - 1
    for (name, gradient), expected in zip(got.items(), [wanted["x"], *list(wanted.values())[1:]], strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(), err_msg=name)


def test_an_untrained_model_keeps_its_zero_biases():
    body = [layers.Conv2D(4, 3), layers.GlobalAveragePooling2D(), layers.LayerNormalization(), layers.Dense(2)]
    source, x = load(model := keras.Sequential([keras.Input((8, 8, 3)), *body])), normal(1, 8, 8, 3)
    assert_translates(source, x, model(x))
    written = write_source(source.translate({source.describe().inputs[0].name: x}))
    assert len(written.weights) == len(model.weights) and "reduce_mean" not in written.text


def test_transposes_that_undo_each_other_are_gone():
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.LeakyReLU(), layers.MaxPool2D()])
    source, x = load(model), normal(1, 8, 8, 3)
    assert_translates(source, x, model(x))
    graph = source.translate({source.describe().inputs[0].name: x})
    assert sum(node.op_type == "Transpose" for node in graph.graph) == 2
