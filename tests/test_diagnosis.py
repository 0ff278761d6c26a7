"""Naming the mistakes of a hand port."""

import copy
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hand_written.trials import write_trial
from torch import nn

import convcheck
from convcheck.diagnose.ends import suspects_at_the_ends
from convcheck.graph.origin import own_line
from support import graphs


def trained(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if tensor.ndim == 1 else 0.4 * torch.randn_like(tensor))
    return module.eval()


def line_of(text, function):
    lines, first = inspect.getsourcelines(function)
    return f"test_diagnosis.py:{first + next(number for number, line in enumerate(lines) if text in line)}"


def culprits_of(source, port, data):
    check = convcheck.compare(source, data, against=port).checks[0]
    assert check.status == "fail"
    return check.culprits


# These seeds have a flatten, a resize in Keras, a missing normalization, and mistakes in neighbouring layers.
@pytest.mark.parametrize("seed", [36, 45, 53, 1816, 1804, 3628])
def test_one_run_names_every_mistake_of_a_hand_port(seed):
    trial = write_trial(seed, Path())
    culprits = convcheck.compare("source.py:build", against="port.py:build", samples=1).checks[0].culprits
    assert len(trial.slips) > 1
    assert (trial.missed(culprits), trial.innocent(culprits), len(culprits)) == ([], set(), len(trial.slips))


def test_one_cause_in_many_layers_is_one_finding_and_a_folded_layer_is_not_blamed():
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3, 1e-3), nn.ReLU6())]
    source = trained(nn.Sequential(*layers))
    port = copy.deepcopy(source)
    port[0], port[1] = nn.utils.fuse_conv_bn_eval(port[0], port[1]), nn.Identity()
    port[4].eps = port[7].eps = 1e-5
    port[2] = nn.ReLU()
    epsilon, bound = culprits_of(source, port.eval(), 0.3 * torch.randn(1, 3, 6, 6))
    assert (epsilon.hint, epsilon.proved) == ("epsilon is 1e-05 here, and 0.001 in the source", True)
    assert (epsilon.port_module, epsilon.port_places, len(epsilon.nodes)) == ("4", ("4", "7"), 2)
    # The sample does not reach 6, but the next run's probes would.
    assert (bound.port_module, bound.hint) == ("2", "the activation is ReLU here, and ReLU6 in the source")


class Attention(nn.Module):
    def __init__(self, source, slip):
        super().__init__()
        self.slip = slip
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.out = source.attention.out_proj
        parts = zip(source.attention.in_proj_weight.chunk(3), source.attention.in_proj_bias.chunk(3), strict=True)
        orders = {"swapped": (self.query, self.value, self.key), "mirrored": (self.key, self.query, self.value)}
        layers = orders.get(slip, (self.query, self.key, self.value))
        for layer, (weight, bias) in zip(layers, parts, strict=True):
            layer.weight.data, layer.bias.data = weight.clone(), bias.clone()

    def heads(self, x):
        if self.slip == "heads":
            return x.reshape(2, 2, 5, 4)
        return x.reshape(2, 5, 2, 4).transpose(1, 2)

    def forward(self, x):
        query, key, value = map(self.heads, (self.query(x), self.key(x), self.value(x)))
        scores = query @ key.transpose(2, 3)
        weights = (scores if self.slip == "scale" else scores / 2).softmax(-1)
        y = self.out((weights @ value).transpose(1, 2).flatten(2))
        return y if self.slip == "residual" else x + y


class TorchAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(
    ("slip", "line", "words"),
    [
        ("heads", "reshape(2, 2, 5, 4)", "in another order"),
        ("swapped", "self.key(x)", "queries, keys and values are swapped"),
        ("mirrored", "self.query(x)", "queries, keys and values are swapped"),
        ("scale", "query @ key", "the scale is 1.0 here, and 0.5 in the source"),
        ("residual", "self.out((", "residual addition is missing"),
    ],
)
def test_attention_that_is_written_out(slip, line, words):
    source = trained(TorchAttention())
    (culprit,) = culprits_of(source, Attention(source, slip).eval(), torch.randn(2, 5, 8))
    assert (culprit.port_source, words in culprit.hint) == (line_of(line, Attention), True), culprit.message


def test_a_reproducer_runs_the_port_and_clears_when_its_own_mistake_is_mended(cli):
    text = """(float[2, 6] x) => (float[2, 6] y) {{
        a = MatMul(x, w)  b = {}(a)  c = MatMul(b, v)  y = LeakyRelu<alpha = {}>(c) }}"""

    def save(path, activation, slope):
        graphs.saved(graphs.model(text.format(activation, slope), w=(6, 6), v=(6, 6)), path)

    def reproduce(culprit):
        return subprocess.run(
            [sys.executable, f"convcheck-out/{culprit['reproducer']}/repro.py"], check=False
        ).returncode

    save("m.onnx", "Tanh", 0.2)
    save("port.onnx", "Sigmoid", 0.1)
    activation, slope = cli("compare", "m.onnx", "--against", "port.onnx").checks["port.onnx"]["culprits"]
    page = Path("convcheck-out/report.html").read_text()
    assert "port.onnx against m.onnx" in page and "<td>tanh</td><td>sigmoid</td>" in page
    assert "Mend port.onnx: the activation is sigmoid here, and tanh in the source." in page
    save("port.onnx", "Tanh", 0.1)
    assert (reproduce(activation), reproduce(slope)) == (0, 1)


def test_an_assertion_names_the_hint_and_no_reproducer():
    source = trained(nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    with pytest.raises(AssertionError, match="GELU is the tanh approximation here") as raised:
        convcheck.assert_equivalent(source, nn.Sequential(source[0], nn.GELU("tanh")).eval(), torch.randn(3, 4))
    assert "Reproducer" not in str(raised.value)


class WrittenOut(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        x = centred / (centred.square().mean(-1, keepdim=True) + 1e-3).sqrt()
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def test_a_layer_that_is_written_out_as_a_formula_is_one_layer():
    source = nn.Sequential(nn.LayerNorm(8, elementwise_affine=False), nn.GELU()).eval()
    found = {one.port_source: one.hint for one in culprits_of(source, WrittenOut().eval(), torch.randn(4, 8))}
    assert found == {
        line_of("1e-3", WrittenOut): "epsilon is 0.001 here, and 1e-05 in the source",
        line_of("tanh", WrittenOut): "GELU is the tanh approximation here, and the exact form in the source",
    }


class Branching(nn.Module):
    def forward(self, x):
        y = x.tanh()
        if y.abs().mean() > 0.3:
            y = F.relu(y)
        return y


@pytest.mark.filterwarnings("ignore")
def test_a_branch_that_a_trace_froze_is_named_by_its_test():
    port = torch.jit.trace(Branching().eval(), torch.zeros(2, 8))
    (culprit,) = culprits_of(Branching().eval(), port, torch.randn(2, 8))
    assert culprit.source == line_of("if y", Branching) and culprit.source in culprit.hint


def _model(x):
    return np.tanh(x * np.array([1, 2, -3]).reshape(3, 1, 1)).cumsum(2).sum(1) - 1


def _softmax(y):
    return np.exp(y) / np.exp(y).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("port", "hints"),
    [
        (lambda x: _model(x[:, ::-1]), ["channels swapped"]),
        (lambda x: _model(x / 255), ["scaled by 1/255"]),
        (lambda x: _softmax(_model(x)), ["a softmax too many"]),
        (lambda x: 2 * _model(x) + 0.5, ["a scale of 2.0 and an offset of 0.5"]),
        (lambda x: np.roll(_model(x), 1, 1), ["shifted by one along axis 1"]),
        (lambda x: _softmax(_model(x[:, ::-1])), ["channels swapped", "a softmax too many"]),
        (lambda x: np.sin(_model(x)), []),
    ],
)
def test_the_usual_suspects_at_the_ends(port, hints):
    def model(function):
        return lambda inputs: {"y": function(inputs["x"])}

    found = suspects_at_the_ends(model(_model), model(port), {"x": graphs.normal(2, 3, 5, 6)}, 1e-4)
    assert len(found) == len(hints) and all(words in one.hint for words, one in zip(hints, found, strict=True)), found


def test_a_callable_gets_a_hint_and_a_crashing_one_its_traceback():
    def inner(x):
        raise KeyError("weights")

    source = graphs.model("(float[2, 5] x) => (float[2, 5] y) { y = Tanh(x) }")
    report = convcheck.compare(source, against=[lambda x: _softmax(np.tanh(x)), lambda x: inner(x)])
    assert report.checks[0].culprits[0].hint == "its output 'y' has a softmax too many"
    assert report.checks[1].status == "crashed"
    assert 'in inner\n      raise KeyError("weights")' in str(report) and "callables.py" not in str(report)


@pytest.mark.parametrize(
    ("files", "line"),
    [
        (["/home/net.py", "/env/site-packages/einops/einops.py"], "net.py:1"),
        (["/home/net.py", "/env/site-packages/torch/nn/a.py", "/home/blocks.py"], "blocks.py:3"),
        (
            ["/env/site-packages/timm/a.py", "/env/site-packages/timm/b.py", "/env/site-packages/torchvision/c.py"],
            "b.py:2",
        ),
        (["C:\\env\\site-packages\\torch\\nn\\a.py"], ""),
    ],
)
def test_the_line_is_the_models_own(files, line):
    assert own_line([(file, number, "forward") for number, file in enumerate(files, 1)]) == line
