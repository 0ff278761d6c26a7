"""Verdicts in low precision, and on quantized models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import convcheck
from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.narrowing import with_precision
from convcheck.graph.origin import Origin
from support import graphs
from support.graphs import build_here, normal, plain
from support.judging import judge

CNN = """(float[1, 3, 12, 12] x) => (float[1, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, w2)  d = Add(b, c)
    e = Sigmoid(d)  f = GlobalAveragePool(e)  g = Flatten(f)  y = Gemm<transB = 1>(g, w3, b3) }"""
WEIGHTS = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (10, 8), "b3": (10,)}
IMAGES = [{"x": graphs.normal(1, 3, 12, 12, seed=seed) + graphs.normal(1, 3, 1, 1, seed=seed)} for seed in range(6)]


def judged(spec, precision, graph, samples, built_from=None):
    build = graphs.build_here(f"{spec}:precision={precision}", built_from or graph, samples[0])
    return judge(graph, build.run, samples, precision=precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize("spec", ["relax", "torch", "onnxruntime", "tensorrt:simulate"])
def test_a_sound_build_passes_at_its_own_precision_and_no_other(spec, precision):
    graph = graphs.graph(CNN, **WEIGHTS)
    run = graphs.build_here(f"{spec}:precision={precision}", graph, IMAGES[0]).run
    check = judge(graph, run, IMAGES, precision=precision)
    assert check.status == "pass", check
    assert any(note.startswith(f"resolution in {precision}") for note in check.notes)
    assert judge(graph, run, IMAGES).status == "fail"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32", "fp64"])
def test_the_pass_leaves_a_valid_graph_with_the_same_interface(precision):
    graph = graphs.graph(CNN, opset=22, **WEIGHTS)
    before, after = storage.to_proto(graph), storage.to_proto(with_precision(graph, precision).graph)
    onnx.checker.check_model(after, full_check=True)
    old, new = ([(end.name, end.type) for end in (*m.graph.input, *m.graph.output)] for m in (before, after))
    assert new == old


def test_a_fault_shows_in_half_precision_too():
    wrong = graphs.graph(CNN.replace("pads = [1, 1, 1, 1]>(b", "pads = [2, 2, 0, 0]>(b"), **WEIGHTS)
    assert judged("torch", "fp16", graphs.graph(CNN, **WEIGHTS), IMAGES, wrong).status == "fail"


def test_overflow_fails_and_is_named_even_where_the_backend_computes_wider():
    text = "(float[4, 8] x) => (float[4, 8] y) { a = Mul(x, k) b = Mul(a, a) y = Sqrt(b) }"
    graph, samples = graphs.graph(text, k=np.float32(500)), [{"x": graphs.normal(4, 8, seed=n)} for n in range(2)]
    for spec in ("torch", "onnxruntime"):
        check = judged(spec, "fp16", graph, samples)
        assert check.status == "fail"
        assert check.message.startswith("overflow in fp16: Mul 'n1' (at.n1) reaches")
    assert judged("torch", "bf16", graph, samples).status == "pass"


def test_a_constant_beyond_the_range_is_named_and_float32_is_checked_too(cli):
    text = "(float[4, 8] x) => (float[4, 8] y) { a = Add(x, mask) y = Softmax(a) }"
    graphs.saved(graphs.model(text, mask=np.float32([0] * 7 + [-1e9])), "m.onnx")
    outcome = cli("compare", "m.onnx", "--backends", "torch:precision=fp16,torch:precision=bf16")
    assert outcome.status == 1
    assert outcome.statuses == {
        "graph": "pass",
        "torch:precision=fp16": "fail",
        "torch": "pass",
        "torch:precision=bf16": "pass",
    }
    assert "constants outside the range of fp16: 'mask', read by Add 'n0', holds -1e+09" in outcome.out


def test_a_port_is_judged_at_the_precision_that_it_is_said_to_have():
    model = graphs.mlp("4")
    w1, w2 = (onnx.numpy_helper.to_array(w).astype(np.float16) for w in model.graph.initializer)

    def port(x):
        return np.tanh(x.astype(np.float16) @ w1) @ w2

    assert convcheck.compare(model, against=port, precision="fp16").passed
    assert convcheck.compare(model, against=lambda x: port(x).astype(np.float32)).verdict == "fail"


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(IMAGES)

    def get_next(self):
        return next(self.samples, None)


def quantized(form):
    graphs.saved(graphs.model(CNN, **WEIGHTS), "float.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic("float.onnx", "q.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        bytes_ = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        kind = quantization.QuantFormat[form]
        quantization.quantize_static("float.onnx", "q.onnx", Calibration(), quant_format=kind, **bytes_)
    return finish(storage.load(Path("q.onnx")), lambda _: Origin())


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_models_may_flip_a_step_but_not_lose_a_layer(form):
    graph = quantized(form)
    for spec in ("torch", "onnxruntime"):
        check = judge(graph, graphs.build_here(spec, graph, IMAGES[0]).run, IMAGES)
        assert (check.status, check.outputs[0].rule) == ("pass", "envelope"), (spec, check)
    wrong = graphs.graph(CNN.replace("Add(b, c)", "Identity(c)"), **WEIGHTS)
    assert judge(graph, lambda inputs: graphs.plain(wrong, inputs), IMAGES).status == "fail"


def test_a_value_on_the_edge_of_a_step_may_flip_and_no_other():
    text = "(float[4] x) => (float[4] y) { a = Mul(x, k) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z) }"
    graph = graphs.graph(text, k=np.float32(0.1), s=np.float32(0.01), z=np.int8(0))
    samples = [{"x": np.float32([0.25, 1.0, -3.0, 7.0])}]

    def stepped(position):
        y = graphs.plain(graph, samples[0])["y"]
        y[position] = np.float32(0.01) * (round(5 - y[0] * 100) if position == 0 else round(y[position] * 100) + 1)
        return lambda _: {"y": y}

    assert judge(graph, stepped(0), samples).status == "pass"
    assert judge(graph, stepped(1), samples).status == "fail"


def test_an_operator_that_a_backend_has_only_in_float32_is_computed_so_with_a_note():
    graph, x = graphs.graph("(float[8] x) => (y) { y = Elu(x) }"), {"x": normal(8)}
    build = build_here("relax:precision=fp16", graph, x)
    assert "the backend lacks these in fp16, so they compute in float32 and round: 1 node (Elu)" in build.notes
    np.testing.assert_allclose(build.run(x)["y"], plain(graph, x)["y"], rtol=2e-3)
