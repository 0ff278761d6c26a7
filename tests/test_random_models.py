"""Models with random operators."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convcheck
from convcheck.graph.draws import with_shared_draws
from support import graphs
from support.graphs import normal


@pytest.mark.parametrize("size", ["4096", "N"])
@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 2.0, scale = 3.0>(x)", 2, 3),
        ("y = RandomNormal<shape = [4096]>()", 0, 1),
        ("y = RandomUniformLike<low = 1.0, high = 3.0>(x)", 2, 3**-0.5),
        ("y = RandomUniform<shape = [4096], seed = 1.0>()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.25, 3**0.5 / 4),
        ("y = Dropout(x, ratio, on)", 0.25, 0.125),
    ],
)
def test_draws_are_fixed_and_keep_their_distribution(node, mean, deviation, size):
    text = f"(float[{size}] x) => (float[{size}] y) {{ {node} }}"
    graph, _ = with_shared_draws(graphs.graph(text, ratio=np.float32(0.2), on=np.True_))
    first, second = (graphs.plain(graph, {"x": np.full(4096, 0.25, np.float32)})["y"] for _ in range(2))
    assert np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)


class Sampler(nn.Module):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return x + self.temperature * torch.randn_like(x) * torch.rand_like(x) - torch.randn(x.shape)


def test_a_torch_source_its_graph_and_its_ports_share_their_draws():
    text = """(float[2, 8] x) => (float[2, 8] y) { a = RandomNormalLike(x)  u = RandomUniformLike(x)
        b = RandomNormalLike(x)  m = Mul(a, u)  s = Add(x, m)  y = Sub(s, b) }"""
    on_its_own = lambda x: Sampler()(torch.from_numpy(x)).numpy()  # noqa: E731
    ports = [graphs.model(text), Sampler(), Sampler(0.999), on_its_own]
    report = convcheck.compare(Sampler(), normal(4, 8), ["torch"], ports, batch_size=2, locate=False)
    assert [check.status for check in report.checks] == ["pass", "pass", "pass", "pass", "fail", "inconclusive"]
    assert "draws its own noise" in report.checks[-1].message
    assert any("draws that all sides share" in note for note in report.notes)


def test_a_model_that_stays_random_is_inconclusive_even_if_its_length_is_random():
    text = """(float[1, 64] x) => (float[N] y) { picks = Multinomial<sample_size = 64, dtype = 7>(x)
        keep = Greater(picks, half)  flat = Squeeze(keep)  y = Compress(x, flat) }"""
    report = convcheck.compare(graphs.model(text, half=np.int64(31)), backends=["onnxruntime"], locate=False)
    assert [check.status for check in report.checks] == ["inconclusive", "inconclusive"]


def test_a_converted_model_keeps_its_random_operators():
    model = graphs.model("(float[2, 8] x) => (float[2, 8] y) { n = RandomNormalLike(x)  y = Add(x, n) }")
    with pytest.raises(convcheck.ConversionError, match="proved nothing"):
        convcheck.convert(model, "onnxruntime", out="written")
    assert b"RandomNormalLike" in Path("written/model.onnx").read_bytes()
