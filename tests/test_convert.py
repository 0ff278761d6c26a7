"""What `convert` writes runs without convcheck, reads well, and destroys nothing."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convcheck
from convcheck.backends.torch.source import write_source
from convcheck.codegen.loading import run_source
from support import graphs
from support.graphs import build_here, normal, plain

NETWORK = """(float[n, 2, 8, 8] x) => (float[n, 4] y, float[n, 3, 3, 3] map) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu(a)
    map = MaxPool <kernel_shape = [2, 2], strides = [2, 2], dilations = [2, 2]> (r)
    f = Flatten(map)  s = Mul(f, third)  y = Gemm <transB = 1> (s, v)
}"""
WEIGHTS = {"w": (3, 2, 3, 3), "b": (3,), "v": (4, 27), "third": np.float32(1 / 3)}


def network(text=NETWORK):
    return graphs.saved(graphs.model(text, **WEIGHTS), "net.onnx")


def run_alone(script):
    """In OUT, where importing convcheck fails."""
    guard = "import sys; sys.path.append('.'); sys.modules['convcheck'] = None\n"
    guard += "import numpy as np; x = np.load('../x.npy')\n"
    subprocess.run([sys.executable, "-c", guard + script], cwd="convcheck-out", check=True, capture_output=True)
    return np.load("convcheck-out/y.npy")


ALONE = {
    "torch": "import torch, model; np.save('y', model.load()(torch.from_numpy(x))[0].detach())",
    "onnx": "import onnxruntime as o; np.save('y', o.InferenceSession('model.onnx').run(['y'], {'x': x})[0])",
    "relax": "import runpy, module; assert len(module.load()['main'].params) == 1; np.savez('x', x=x)\n"
    "sys.argv = ['run.py', 'x.npz', 'y.npz']; runpy.run_path('run.py', run_name='__main__')\n"
    "np.save('y', np.load('y.npz')['y'])",
    "tensorflow": "import tensorflow as tf, tf_model; saved = tf.saved_model.load('saved_model')\n"
    "y = saved.signatures['serving_default'](x=x)['y']; assert np.allclose(y, tf_model.load()(x)[0]); np.save('y', y)",
}


@pytest.mark.parametrize("target", ALONE)
def test_what_is_written_runs_without_convcheck(cli, target):
    text = NETWORK.replace("[2, 2], dilations = [2, 2]", "[3, 3]") if target == "tensorflow" else NETWORK
    outcome = cli("convert", network(text), "--to", target, "--samples", 2)
    assert outcome.statuses == {"graph": "pass", target: "pass"}, outcome.out
    assert all(Path("convcheck-out", name).exists() and name in outcome.out for name in outcome.report["written"])
    np.save("x.npy", x := normal(2, 2, 8, 8))
    np.testing.assert_allclose(run_alone(ALONE[target]), plain(graphs.graph(text, **WEIGHTS), {"x": x})["y"], atol=1e-5)
    if target == "onnx":
        node = onnx.load("convcheck-out/model.onnx").graph.node[0]
        assert {entry.key: entry.value for entry in node.metadata_props}["convcheck.operator"] == "Conv"


def test_the_tensorrt_bundle_is_written_without_a_gpu_but_does_not_pass(cli):
    outcome = cli("convert", network(), "--to", "tensorrt", "--samples", 2)
    assert (outcome.status, outcome.statuses["tensorrt:simulate"]) == (3, "pass")
    manifest = json.loads(Path("convcheck-out/manifest.json").read_text())
    assert [(region["nodes"], region["engine"]) for region in manifest["regions"].values()] == [
        (["n0", "n1"], "regions/region_0.engine"),
        (["n3", "n4", "n5"], "regions/region_1.engine"),
    ]
    inputs = {"x": normal(2, 2, 8, 8)}
    got = convcheck.load_bundle("convcheck-out", simulate=True)(inputs)
    np.testing.assert_allclose(got["y"], plain(graphs.graph(NETWORK, **WEIGHTS), inputs)["y"], atol=1e-5)
    with pytest.raises(convcheck.ConvcheckError, match="TensorRT-RTX did not run"):
        convcheck.load_bundle("convcheck-out")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(11, 8), nn.LSTM(8, 4, bidirectional=True, batch_first=True)
        self.stem = nn.Sequential(nn.Conv1d(5, 5, 3, padding=1, bias=False), nn.BatchNorm1d(5), nn.ReLU())
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
        self.register_buffer("offset", torch.randn(8))

    def forward(self, ids):
        x = self.stem(self.rnn(self.embed(ids))[0] + self.offset)
        return self.mix(self.mix(self.norm(x))) @ self.embed.weight.T


def test_torch_source_has_the_layers_trains_alike_and_is_the_same_each_time():
    torch.manual_seed(0)
    source, ids = Tied().eval(), torch.randint(11, (1, 5))
    port = convcheck.convert(source, "torch", ids, out="first")
    convcheck.convert(source, "torch", ids, out="second")
    for name in ("model.py", "weights.safetensors"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()
    subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length=120", "--check", "first/model.py"],
        check=True,
    )
    assert {name: type(layer).__name__ for name, layer in port.named_children()} == {
        "embed": "Embedding",
        "rnn": "LSTM",
        "stem_0": "Conv1d",
        "stem_1": "BatchNorm1d",
        "norm": "LayerNorm",
        "mix": "Linear",
    }
    batch = torch.randint(11, (3, 5))
    for model in (source, port):
        model.train()(batch).square().sum().backward()
    wanted = {name.replace("stem.", "stem_"): weight.grad for name, weight in source.named_parameters()}
    torch.testing.assert_close(
        {name: weight.grad for name, weight in port.named_parameters()}, wanted, atol=1e-3, rtol=1e-4
    )


def test_shape_arithmetic_becomes_python():
    text = """(float[rows, length, 4] x) => (y) {
        s = Shape(x)  n = Gather(s, zero)  first = Unsqueeze(n, axes)
        shape = Concat <axis = 0> (first, rest)  y = Reshape(x, shape)
    }"""
    graph = graphs.graph(text, zero=np.array(0), axes=np.array([0]), rest=np.array([-1]))
    assert "return x.reshape(x.shape[0], -1)" in write_source(graph).text
    assert build_here("torch", graph, {}).run({"x": normal(3, 2, 4)})["y"].shape == (3, 8)


def test_the_library_gives_a_relax_module_and_raises_unless_it_passed():
    module = convcheck.convert(graphs.mlp(), to="relax", samples=2)
    assert type(module).__name__ == "IRModule" and len(module["main"].params) == 1
    wrong = graphs.model(
        '(float[1, 1, 7, 7] x) => (y) { y = Resize <mode = "linear"> (x, "", s) }', s=np.float32([1, 1, 1.5, 1.5])
    )
    with pytest.raises(convcheck.ConversionError, match="relax failed") as raised:
        convcheck.convert(wrong, to="relax", samples=1)
    assert raised.value.report["relax"].status == "fail"


def test_what_is_written_must_take_all_samples(cli):
    Path("data").mkdir()
    for rows in (2, 3, 12):
        np.savez(f"data/{rows:02}.npz", x=normal(1, rows, 4))
    graphs.saved(graphs.model("(float[1, n, 4] x) => (y) { y = Tanh(x) }"), "m.onnx")
    outcome = cli("convert", "m.onnx", "--to", "tensorflow", "--data", "data")
    assert (outcome.status, outcome.checks["tensorflow"]["samples"]) == (0, 3)
    outcome = cli("convert", "m.onnx", "--to", "tensorflow", "--data", "data", "--input", "1x1..9x4")
    assert (outcome.status, outcome.checks["tensorflow"]["samples"]) == (3, 2)
    assert "samples that the written model cannot take were left out" in outcome.out
    assert "cannot take all of the samples: input 'x' has shape (1, 12, 4), so n is 12" in outcome.out


@pytest.mark.parametrize(("target", "status"), [("relax", 0), ("relax:pipeline=stock", 3), ("onnx", 0)])
def test_what_is_written_must_take_the_ranges_that_are_given(cli, target, status):
    graphs.saved(graphs.model("(float[1, n, 4] x) => (y) { y = Tanh(x) }"), "m.onnx")
    assert cli("convert", "m.onnx", "--to", target, "--input", "1x1..9x4", "--samples", 2).status == status


def test_only_its_own_unchanged_files_are_replaced(cli):
    arguments = ("convert", network(), "--to", "onnx", "--samples", 1, "--atol", 1e-4)
    assert cli(*arguments).status == cli(*arguments).status == 0
    cli("convert", "convcheck-out/model.onnx", "--to", "onnx").assert_refused("which this run reads")
    Path("convcheck-out/model.py").write_text("mine")
    cli("convert", "net.onnx", "--to", "torch").assert_refused("model.py", "another --out")
    assert Path("convcheck-out/model.py").read_text() == "mine"
    cli("convert", "net.onnx", "--to", "relax:importer=torch").assert_refused("cannot write", "torch")


@pytest.mark.parametrize("name", ["a\nraise SystemExit #", "'''\"\"\"\\", "{0}", "tf", "R", "self"])
@pytest.mark.parametrize("target", ["torch", "relax", "tensorflow"])
def test_names_from_the_model_never_become_code(name, target, tmp_path):
    from convcheck.build.backends import make_backend
    from convcheck.build.spec import parse_spec

    proto = graphs.model("(float[1, 2] x) => (y) { y = MatMul(x, w) }", w=(2, 2))
    node = proto.graph.node[0]
    proto.graph.input[0].name = node.input[0] = node.name = name
    proto.graph.initializer[0].name = node.input[1] = f"{name}."
    proto.graph.output[0].name = node.output[0] = f"{name}!"
    graph, inputs = graphs.finished(proto), {name: normal(1, 2)}
    got = make_backend(parse_spec(target)).write(graph, tmp_path).run(inputs)
    np.testing.assert_allclose(got[f"{name}!"], plain(graph, inputs)[f"{name}!"], atol=1e-6)
    if target == "relax":
        assert list(run_source(tmp_path / "run.py").INPUTS) == [name]


def test_a_converted_batch_norm_keeps_its_momentum():
    import keras

    in_keras = keras.Sequential([keras.Input((4, 4, 2)), keras.layers.BatchNormalization(momentum=0.97)])
    in_torch = nn.Sequential(nn.BatchNorm2d(2, momentum=0.03))
    for model, shape in ((in_keras, (1, 4, 4, 2)), (in_torch, (1, 2, 4, 4))):
        converted = convcheck.convert(model, "torch", graphs.normal(*shape))
        assert [layer.momentum for layer in converted.modules() if isinstance(layer, nn.BatchNorm2d)] == [0.03]
