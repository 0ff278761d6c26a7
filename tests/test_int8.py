"""`precision=int8`: the pass, its calibration, the commands that take it, and `repair`."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import convcheck
from convcheck.errors import Unsupported, UsageError
from convcheck.evaluators import evaluate_constants
from convcheck.graph.model import attribute, constant
from convcheck.graph.origin import origin_of
from convcheck.graph.quantized.int8 import INT8, places_in, ready_for_int8, with_int8
from convcheck.graph.quantized.signs import with_signed_types
from convcheck.quantization.float_layers import cheapest_floats, share_left
from convcheck.quantization.sketches import Sketch
from convcheck.results import QuantizedLayer
from support import graphs
from support.graphs import normal
from support.quantizing import FIRST, LAST, SECOND, THIRD, batches, network, quantized


def in_int8(graph, magnitude=8.0):
    ready = ready_for_int8(graph, evaluate_constants)
    return with_int8(ready, {place.value.name: magnitude for place in places_in(ready)})


def test_quantizers_are_where_tensorrt_wants_them_and_ids_and_origins_stay():
    source = graphs.finished(network())
    graph = in_int8(source)
    nodes = {node.name: node for node in graph.graph}
    assert {node.name: origin_of(node) for node in source.graph}.items() <= {
        n: origin_of(nodes[n]) for n in nodes
    }.items()
    dequantized = {
        (node.name, position): value.producer()
        for node in graph.graph
        for position, value in enumerate(node.inputs)
        if value.producer() is not None and value.producer().op_type == "DequantizeLinear"
    }
    residual = ("n3", 1)
    assert dequantized.keys() == {*itertools.product((FIRST, SECOND, THIRD, LAST), (0, 1)), residual}
    for (name, position), node in dequantized.items():
        scale, zero = map(constant, node.inputs[1:])
        assert (zero.dtype, zero.any(), origin_of(node)) == (np.int8, False, origin_of(nodes[name]))
        assert scale.ndim == (position == 1 and (name, position) != residual)
    assert [attribute(dequantized[name, 1], "axis") for name in (FIRST, THIRD)] == [0, 1]
    assert constant(nodes[FIRST].inputs[2]).dtype == np.float32


@pytest.mark.parametrize(
    ("text", "shape", "channels"),
    [
        ("(float[4, 6] x) => (y) { y = Gemm <transB = 1> (x, w) }", (5, 6), 5),
        ("(float[4, 6] x) => (y) { t = Transpose(w)  y = MatMul(x, t) }", (5, 6), 5),
        ("(float[4, 6] x) => (y) { y = MatMul(w, x) }", (5, 4), 5),
        ("(float[1, 4, 3, 3] x) => (y) { y = ConvTranspose(x, w) }", (4, 5, 2, 2), 5),
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_a_weight_has_a_scale_for_each_channel_of_the_result(text, shape, channels, opset):
    text = text.replace("(x, w) }", "(x, w, b) }") if "Gemm" in text else text
    source = graphs.graph(text, opset=opset, w=shape, b=(5,))
    graph = in_int8(source, 4.0)
    assert max(constant(node.inputs[1]).size for node in graph.graph if node.op_type == "DequantizeLinear") == channels
    inputs = {"x": normal(*source.graph.inputs[0].shape)}
    got, expected = (graphs.plain(one, inputs)["y"] for one in (graph, source))
    assert 0 < np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_a_model_with_nothing_to_quantize_is_not_called_int8():
    with pytest.raises(Unsupported, match="no float32 convolution or linear layer"):
        in_int8(graphs.graph("(float[4] x) => (y) { y = Relu(x) }"))


def test_a_streamed_sketch_finds_the_range_with_the_least_error():
    values = np.random.default_rng(0).laplace(size=(40, 20000)).astype(np.float32)
    sketch = Sketch.of(values[0])
    for row in values[1:]:
        sketch = Sketch.joined([sketch, Sketch.of(row)]).thinned()
    assert len(sketch.values) < 400

    def error(top):
        return np.square(INT8.covering(np.array(-top), np.array(top)).rounded(values) - values).sum()

    assert error(float(sketch.best_grid(INT8).top)) < 1.05 * min(map(error, np.linspace(5, 15, 11)))


def test_every_backend_computes_the_one_quantized_graph():
    names = ("onnx", "onnxruntime", "openvino", "relax", "torch", "tensorrt:rtx:simulate")
    specs = [f"{name}:precision=int8" for name in names]
    report = convcheck.compare(network(), batches(2), specs, calibration=batches(8, seed=0))
    assert report.passed, str(report)
    losses = [report[spec].loss.snr_db for spec in specs]
    assert 25 < min(losses) <= max(losses) < min(losses) + 0.5 < 50
    assert [(region.built, "n0/in0/quantize" in region.nodes) for region in report[specs[-1]].regions] == [(True, True)]
    assert report["relax"].loss is None, "each has its float32 twin"


AVERAGING_BACKEND = """from convcheck.evaluators import build_plain
from convcheck.plugins import Backend

class Off(Backend):
    def build(self, graph):
        graph = graph.clone()
        for node in graph.graph:
            node.op_type = node.op_type.replace("MaxPool", "AveragePool")
        return build_plain(graph)
"""


def test_a_wrong_backend_is_judged_against_the_quantized_graph():
    Path("off.py").write_text(AVERAGING_BACKEND)
    check = convcheck.compare(network(), batches(2), "off.py:Off:precision=int8", min_snr=-100)[
        "off.py:Off:precision=int8"
    ]
    assert check.status == "fail"
    assert (check.culprits[0].stage, "n5" in check.culprits[0].nodes) == ("backend", True)


def test_calibration_data_unlike_the_real_data_fails_as_calibration():
    dim = [{"x": sample["x"] / 10} for sample in batches()]
    check = convcheck.compare(network(), batches(), "onnx:precision=int8", calibration=dim)["onnx:precision=int8"]
    assert check.status == "fail"
    assert {culprit.stage for culprit in check.culprits} == {"calibration"}


def test_generated_inputs_are_no_calibration_data():
    with pytest.raises(UsageError, match="generated inputs are none"):
        convcheck.compare(network(), backends="onnx:precision=int8")
    with pytest.raises(UsageError, match="--calibration is for a backend with precision=int8"):
        convcheck.compare(network(), backends="onnx", calibration=batches())
    with pytest.raises(UsageError, match="needs calibration"):
        convcheck.conformance("onnx:precision=int8")
    assert convcheck.compare(network(), None, "onnx:precision=int8", calibration=batches(), samples=2).passed


def test_data_that_can_be_read_once_both_calibrates_and_is_judged():
    check = convcheck.compare(network(), iter(batches(3)), "onnx:precision=int8")["onnx:precision=int8"]
    assert (check.status, check.samples) == ("pass", 3)
    assert any(note.startswith("int8 calibrated on 3 samples") for note in check.notes)


@pytest.mark.parametrize("target", ["onnx", "torch", "relax", "openvino", "tensorrt:rtx:simulate"])
def test_convert_writes_the_quantized_model(cli, target):
    np.save("x.npy", batches(1)[0]["x"])
    source = graphs.saved(network(), "float.onnx")
    data = ("--data", "x.npy", *(("--calibration", "x.npy") if target == "onnx" else ()))
    done = cli("convert", source, "--to", f"{target}:precision=int8", *data, "--samples", 2, "--out", "out")
    assert done.status == 0, done.out
    assert "int8 calibrated on 8 samples" in done.out
    if target == "onnx":
        assert "QuantizeLinear" in {node.op_type for node in onnx.load("out/model.onnx").graph.node}
        assert convcheck.compare(source, "x.npy", against="out/model.onnx").checks[0].quantized_layers


def test_bench_times_int8_beside_float():
    timing = {"warmup": 0, "repeats": 2, "min_time": 0}
    result = convcheck.bench(network(), batches(), "onnxruntime", precisions="fp32,int8", per_op=True, **timing)
    rows = {row.backend: row for row in result.rows if row.status == "pass"}
    assert rows.keys() == {"onnxruntime", "onnxruntime:precision=int8"}
    assert any("Quantize" in kernel.name for kernel in rows["onnxruntime:precision=int8"].profile)


def test_the_search_finds_the_cheapest_set_in_few_trials():
    random = np.random.default_rng(0)
    for _ in range(20):
        shares, flops = random.dirichlet(np.full(10, 0.3)), random.integers(1, 1000, 10)
        layers = [QuantizedLayer(f"n{n}", "", "", "", shares[n], 0, 0, 0, 0, int(flops[n])) for n in range(10)]
        tried = []

        def is_enough(chosen, layers=layers, tried=tried):
            tried.append(chosen)
            return share_left(layers, chosen) < 0.1

        found = cheapest_floats(layers, is_enough)
        subsets = (list(subset) for size in range(11) for subset in itertools.combinations(range(10), size))
        least = min(flops[subset].sum() for subset in subsets if 1 - shares[subset].sum() < 0.1)
        assert sum(layer.flops for layer in layers if layer.node in found) <= least + 2
        assert len(tried) < 20


def test_repair_keeps_the_sensitive_layer_in_float_and_its_plan_needs_no_data(cli):
    def with_outlier(weight):
        weight[:, 0] *= 60
        return weight

    def without_it(weight):
        weight[0] /= 60
        return weight

    source = graphs.saved(network(w3=with_outlier, w4=without_it), "float.onnx")
    np.save("x.npy", np.concatenate([sample["x"] for sample in batches(5)]))
    options = ("--data", "x.npy", "--min-snr", 25)
    assert cli("compare", source, "--backends", "onnx:precision=int8", *options).status == 1
    done = cli("repair", source, "--backend", "onnx:precision=int8", *options, "--out", "out")
    assert done.status == 0, done.out
    plan = json.loads(Path("out/plan.json").read_text())
    assert (plan["version"], [(step["action"], step["nodes"]) for step in plan["steps"]]) == (1, [("float32", [LAST])])

    model = convcheck.convert(source, "onnx:precision=int8", plan="out/plan.json", samples=1, probe=False)
    served = {node.name.partition("/")[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    assert served == {FIRST, SECOND, "n3", THIRD}


def test_symmetric_uint8_becomes_int8_with_the_same_results():
    text = """(float[4, 6] x) => (y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, s, z)  m = MatMul(d, v)
        r = QuantizeLinear(m, s, low)  y = DequantizeLinear(r, s, low) }"""
    weight = np.arange(30, dtype=np.uint8).reshape(6, 5) * 8
    graph = graphs.graph(text, s=np.float32(0.02), z=np.uint8(128), low=np.uint8(3), w=weight)
    signed, changed = with_signed_types(graph)
    assert [node.name for node in changed] == ["n1", "n2"]
    np.testing.assert_array_equal(*(graphs.plain(one, {"x": 2 * normal(4, 6)})["y"] for one in (signed, graph)))


def test_a_file_that_tensorrt_would_refuse_is_explained_and_lowered():
    graph, (inputs,) = graphs.finished(onnx.load(quantized(network(), "qdq-unsigned"))), batches(1)
    built = graphs.build_here("tensorrt:rtx:simulate", graph, inputs)
    assert ([region.built for region in built.regions], built.partition.host) == ([True], {})
    assert any(note.startswith("lowered: DequantizeLinear 'b1") and "Int32" in note for note in built.notes)
    np.testing.assert_allclose(built.run(inputs)["y"], graphs.plain(graph, inputs)["y"], atol=1e-5)
