"""Ports as they ship, and what their own graphs show."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import convcheck
from support import graphs
from support.graphs import normal


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 32), nn.Tanh()).eval()


def test_a_compiled_port_runs_its_compiled_code():
    def doubling(graph, _):
        return lambda *inputs: [2 * y for y in graph(*inputs)]

    ports = [torch.compile(network(), backend=backend) for backend in ("eager", doubling)]
    right, wrong = convcheck.compare(network(), normal(4, 16), against=ports, locate=False).checks
    assert (right.status, wrong.status) == ("pass", "fail")
    assert any("the fault is in how the port is run" in note for note in wrong.notes)


def test_a_port_keeps_the_fused_kernels_of_its_transformer_layers():
    torch.manual_seed(0)
    source = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    port = copy.deepcopy(source)
    for layer in (source, port):
        layer.activation = torch.tanh  # The fused kernel goes on with the ReLU that the layer was made with.
    assert convcheck.compare(source, normal(2, 4, 8), against=port, locate=False, batch_size=2).exit_code == 1


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.query = nn.Linear(16, 16)

    def forward(self, x, mask):
        bias = (1 - mask[:, None].to(x.dtype)) * torch.finfo(x.dtype).min
        return (self.query(x) @ x.mT * 4 + bias).softmax(-1) @ x


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.gain * x / (x * x).mean(-1, keepdim=True).sqrt()


def test_a_half_port_gets_half_inputs_and_its_mask_may_overflow():
    data = [{"x": normal(2, 8, 16, seed=n), "mask": np.int64([[1] * 8, [1] * 5 + [0] * 3])} for n in range(3)]
    report = convcheck.compare(Encoder().eval(), data, against=Encoder().eval().half(), precision="fp16")
    assert report.passed, report
    assert "the port's input 'x' is float16, so the float32 data is cast" in report.checks[0].notes


def test_a_half_port_that_accepts_float32_is_run_in_half_unless_it_casts_for_itself():
    class Scaling(Rms):
        def forward(self, x):
            return super().forward((x / 1e6).to(self.gain.dtype)).float()

    promoting = convcheck.compare(Rms(), normal(2, 64), against=Rms().half(), precision="fp16")
    casting = convcheck.compare(Scaling(), normal(2, 64) * 1e6, against=Scaling().half(), precision="fp16")
    assert promoting.passed and casting.passed
    assert [any("is cast" in note for note in run.checks[0].notes) for run in (promoting, casting)] == [True, False]


def test_only_an_overflow_that_changes_the_outputs_is_a_likely_cause():
    data = [{"x": normal(2, 8, 16), "mask": np.int64([[1] * 8, [1] * 5 + [0] * 3])}]
    wrong = Encoder().eval()
    wrong.query.weight.data *= 1.2
    masked = convcheck.compare(Encoder().eval(), data, against=wrong.half(), precision="fp16", locate=False)
    squared = convcheck.compare(Rms(), normal(2, 64) * 300, against=Rms().half(), precision="fp16", locate=False)
    checks = [masked.checks[0], squared.checks[0]]
    assert [check.status for check in checks] == ["fail", "fail"]
    assert [any("overflow is a likely cause" in note for note in check.notes) for check in checks] == [False, True]


def test_an_onnx_port_fails_for_an_overflow_that_its_runtime_hides_in_any_sample():
    rms = "s = Mul({0}, {0})  m = ReduceMean(s)  r = Sqrt(m)  {1} = Div({0}, r)"
    head = "(float[1, 64] x) => (float[1, 64] y)"
    source = graphs.model(f"{head} {{ {rms.format('x', 'y')} }}")
    port = graphs.model(f"{head} {{ h = Cast<to = 10>(x)  {rms.format('h', 'n')}  y = Cast<to = 1>(n) }}")
    x = normal(30, 64)
    assert convcheck.compare(source, x, against=port, precision="fp16").passed
    x[20, 5] = 300
    check = convcheck.compare(source, x, against=port, precision="fp16", locate=False).checks[0]
    assert (check.status, "overflow in fp16: Mul 'n1' reaches 9e+04" in check.message) == ("fail", True)


def test_a_graph_shows_a_fault_that_a_long_sum_hides_in_the_outputs():
    text = "(float[1, 2, 512, 512] x) => (float[1, 2, 1, 1] y) { p = GlobalAveragePool(x)  y = Mul(p, gain) }"
    source, port = (graphs.model(text, gain=np.float32(gain)) for gain in (1, 1.001))
    data = [{"x": np.full((1, 2, 512, 512), value, np.float32)} for value in (0.7, 1.3)]
    opaque = lambda x: graphs.plain(graphs.finished(port), {"x": x})["y"]  # noqa: E731
    by_outputs, by_graph = convcheck.compare(source, data, against=[opaque, port], locate=False).checks
    assert (by_outputs.status, by_graph.status) == ("pass", "fail")
    assert "in float64, its graph differs from the source's by up to 0.0013" in by_graph.message
    assert any(note.startswith("resolution") for note in by_outputs.notes)
    assert any("only its outputs were judged" in note for note in by_outputs.notes)


def test_a_graph_shows_a_fault_that_quantization_hides_in_the_outputs():
    text = """(float[8, 16] x) => (float[8, 8] y) { q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)
        w = DequantizeLinear(steps, ws)  h = MatMul(d, w)  q1 = QuantizeLinear(h, s)  y = DequantizeLinear(q1, s) }"""
    steps = (40 * normal(16, 8)).clip(-63, 63).astype(np.int8)
    models = [graphs.model(text, steps=steps, s=np.float32(0.03), ws=np.float32(ws)) for ws in (0.01, 0.01, 0.01002)]
    checks = convcheck.compare(models[0], against=models[1:], locate=False).checks
    assert [check.status for check in checks] == ["pass", "fail"]
    assert "in float64" in checks[1].message


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_rounding_of_a_ports_right_weights_does_not_hide_a_wrong_layer(precision, dtype):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64)) for _ in range(16)]
    source = nn.Sequential(*blocks).eval()
    rescaled, wrong = copy.deepcopy(source), copy.deepcopy(source)
    rescaled[3][1].weight.data *= 3  # The next layer undoes it, and has other roundings than the source's.
    rescaled[4][0].weight.data /= 3
    wrong[4][0].weight.data *= 1 + 0.75 * torch.finfo(dtype).eps * torch.randn(64, 64).sign()
    ports = [port.to(dtype) for port in (copy.deepcopy(source), rescaled, wrong)]
    checks = convcheck.compare(source, normal(16, 64), against=ports, precision=precision, locate=False).checks
    assert [check.status for check in checks] == ["pass", "pass", "fail"]
    assert "in float64" in checks[2].message


class SeluByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(1.0507010))
        self.register_buffer("alpha", torch.tensor(1.6732632))

    def forward(self, x):
        return self.gain * torch.where(x > 0, x, self.alpha * x.clamp(max=0).expm1())


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


@pytest.mark.parametrize("container", [nn.Sequential, ChannelsLast])
def test_a_ports_own_constants_may_move_all_outputs_one_way_and_across_a_relu(container):
    torch.manual_seed(0)
    source = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.SELU(), nn.Conv2d(16, 16, 1), nn.ReLU()).eval()
    port = container(*copy.deepcopy(source))
    port[1] = SeluByHand()
    check = convcheck.compare(source, normal(4, 4, 48, 48), against=port.half().eval(), precision="fp16").checks[0]
    assert check.status == "pass"
    assert any("the same function" in note for note in check.notes)


def test_a_float32_failure_names_the_precisions_that_would_pass():
    wrong = network()
    wrong[0].weight.data *= 1.2
    ports = [network().half(), network().bfloat16(), wrong]
    checks = convcheck.compare(network(), normal(8, 16), against=ports, locate=False, batch_size=8).checks
    hints = [[note.partition(", give ")[2] for note in check.notes if "would pass" in note] for check in checks]
    assert [check.status for check in checks] == ["fail"] * 3
    assert hints == [["--precision fp16"], ["--precision bf16"], []]


def test_right_values_of_another_type_fail_for_that_alone():
    source = graphs.mlp()
    in_float64 = lambda x: graphs.plain(graphs.finished(source), {"x": x})["y"].astype(np.float64)  # noqa: E731
    right, wrong = convcheck.compare(source, against=[in_float64, lambda x: 1.01 * in_float64(x)], locate=False).checks
    assert right.message.endswith("where the reference is float32: the values match, and only the type differs")
    assert (right.status, wrong.status, "only the type" in wrong.message) == ("fail", "fail", False)


def test_a_passing_assertion_warns_of_a_port_in_training_mode():
    with pytest.warns(UserWarning, match="the port is in training mode and the source is not") as caught:
        convcheck.assert_equivalent(network(), network().train(), normal(4, 16))
    assert caught[-1].filename == __file__
    with warnings.catch_warnings(record=True, action="always") as caught:
        convcheck.assert_equivalent(network().train(), network().train(), normal(4, 16))
    assert not any("training mode" in str(warning.message) for warning in caught)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x)


def test_both_parts_of_a_complex_output_are_judged():
    right = lambda x: np.fft.rfft(x.astype(np.float64)).astype(np.complex64)  # noqa: E731
    ports = [right, lambda x: right(x).conj()]
    for tolerance in ({}, {"atol": 1e-3}):
        report = convcheck.compare(Spectrum().eval(), normal(4, 16), against=ports, locate=False, **tolerance)
        assert [check.status for check in report.checks] == ["pass", "fail"]
