"""The torch backend's operators and its generated source."""

import numpy as np
import onnx_ir as ir
import pytest

from convcheck.backends.torch.envelope import NoisyEvaluator
from convcheck.errors import Unsupported
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin
from support import graphs
from support.graphs import build_here, normal, plain

OLD_FORMS = [
    (11, "Softmax <axis = 1> (x)"),
    (11, "Squeeze <axes = [0]> (x)"),
    (11, "ReduceSum <axes = [-1], keepdims = 0> (x)"),
    (9, "Slice <starts = [1], ends = [3], axes = [2]> (x)"),
    (9, 'Pad <pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect"> (x)'),
    (9, "Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 2.0> (x)"),
    (9, "Clip <min = -0.5> (x)"),
    (9, "Upsample(x, scales)"),
    (10, 'Resize <mode = "linear"> (x, scales)'),
    (13, "LRN <size = 3, alpha = 0.5> (x)"),
]


@pytest.mark.parametrize(("opset", "call"), OLD_FORMS)
def test_older_opsets(opset, call):
    graph = graphs.graph(f"(float[1, 3, 4, 5] x) => (y) {{ y = {call} }}", opset=opset, scales=np.float32([1, 1, 2, 3]))
    inputs = {"x": normal(1, 3, 4, 5)}
    expected = plain(graph, inputs)["y"]
    np.testing.assert_allclose(build_here("torch", graph, inputs).run(inputs)["y"], expected, atol=1e-6, strict=True)
    np.testing.assert_allclose(NoisyEvaluator(graph).run(inputs, None).outputs["y"], expected, atol=1e-6)


def test_a_loop_reads_values_from_outside_its_body():
    text = """(float[3] x) => (float[3] y, float[4, 3] steps) {
        gain = Tanh(x)
        y, steps = Loop(four, "", x) <body = b (int64 i, bool go, float[3] s) => (bool on, float[3] t, float[3] u) {
            on = Identity(go)  t = Mul(s, gain)  u = Add(t, w)
        }>
    }"""
    graph, inputs = graphs.graph(text, four=np.array(4), w=(3,)), {"x": normal(3)}
    for name, expected in plain(graph, inputs).items():
        np.testing.assert_allclose(build_here("torch", graph, inputs).run(inputs)[name], expected, atol=1e-6)
        np.testing.assert_allclose(NoisyEvaluator(graph).run(inputs, None).outputs[name], expected, atol=1e-6)


def test_an_unknown_attribute_is_refused_and_every_lacking_node_is_named():
    graph = graphs.graph("(float[4] x) => (y) { a = Relu <leak = 0.1> (x)  y = Unique(a) }")
    with pytest.raises(Unsupported, match=r"Relu 'n0' \(at.n0\).*attribute 'leak'; Unique 'n1'"):
        build_here("torch", graph, {})


def test_the_lowest_float32_can_be_a_constant():
    lowest = np.finfo(np.float32).min
    graph = graphs.graph("(bool[2] c, float[2] x) => (y) { y = Where(c, x, lowest) }", lowest=lowest)
    inputs = {"c": np.array([True, False]), "x": np.float32([1, 2])}
    assert build_here("torch", graph, inputs).run(inputs)["y"].tolist() == [1, lowest]


def test_float64_is_really_used():
    graph = graphs.graph("(float[4] x) => (float[4] y) { a = Add(x, big)  y = Sub(a, big) }", big=np.float32(1e8))
    inputs = {"x": np.float32([0.5, 1, 1.5, 2])}
    assert not build_here("torch", graph, inputs).run(inputs)["y"].any()
    np.testing.assert_array_equal(
        build_here("torch:precision=fp64", graph, inputs).run(inputs)["y"], inputs["x"], strict=True
    )


@pytest.mark.parametrize(
    "name", ["a\nraise SystemExit #", "'''\"\\", "torch", "self", "forward", "conv", "class", "1", "名", "_"]
)
def test_names_from_the_model_never_become_code(name):
    proto = graphs.model("(float[1, 1, 2] x) => (y) { a = Conv(x, w)  y = Relu(a) }", w=(1, 1, 1))
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = name
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = f"{name}!"
    graph, inputs = finish(ir.from_proto(proto), lambda _: Origin(name, name)), {"x": np.float32([[[-1, 1]]])}
    np.testing.assert_allclose(build_here("torch", graph, inputs).run(inputs)["y"], plain(graph, inputs)["y"])
