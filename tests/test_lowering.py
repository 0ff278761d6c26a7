"""What a backend lacks is lowered to what it has, with the same results and origins."""

import numpy as np
import pytest

from convcheck.errors import Unsupported
from convcheck.evaluators import evaluate_constants
from convcheck.graph.lower import lower
from convcheck.graph.model import all_nodes
from convcheck.graph.origin import origin_of
from convcheck.graph.pin import pin
from support import graphs
from support.graphs import build_here, normal, plain

LOOP = """y, steps = Loop(trips, "", x) <body = b (int64 i, bool go, float[4, 2, 3] s) =>
    (bool on, float[4, 2, 3] t, float[4, 2, 3] u) { on = Identity(go)  t = Tanh(s)  u = Add(t, x) }>"""
SCAN = """last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], body = b
    (float[2, 3] s, float[2, 3] row) => (float[2, 3] t, float[2, 3] u) { t = Add(s, row)  u = Sin(t) }>"""
SEQUENCE = """t = Tanh(x)  r = Relu(x)  made = SequenceConstruct(x, x, t)  same = Identity(made)
    longer = SequenceInsert(same, r, place)  edited = SequenceErase(longer, first)"""
PLACES = {"place": np.array(-1), "first": np.array(0)}
CASES = {
    "LSTM": (
        'y, h, c = LSTM <hidden_size = 5, direction = "bidirectional"> (x, w, r, b, lengths, "", "", p)',
        {"w": (2, 20, 3), "r": (2, 20, 5), "b": (2, 40), "p": (2, 15), "lengths": np.int32([4, 2])},
    ),
    "GRU": (
        'y = GRU <hidden_size = 5, linear_before_reset = 1, direction = "reverse"> (x, w, r, b)',
        {"w": (1, 15, 3), "r": (1, 15, 5), "b": (1, 30)},
    ),
    "RNN": (
        'y = RNN <hidden_size = 5, activations = ["Relu"], clip = 0.5> (x, w, r)',
        {"w": (1, 5, 3), "r": (1, 5, 5)},
    ),
    "Loop": (LOOP, {"trips": np.array(3)}),
    "Scan": (SCAN, {"start": (2, 3)}),
    "Resize": ('y = Resize <mode = "linear"> (x, "", scales)', {"scales": np.float32([1, 1.5, 2.5])}),
    "STFT": (
        "r = Reshape(x, shape)  y = STFT(r, step, w)",
        {"shape": np.array([2, 12, 1]), "step": np.array(3), "w": (4,)},
    ),
    "DFT": ("t = Transpose <perm = [0, 2, 1]> (x)  y = DFT(t, length)", {"length": np.array(4)}),
    "ConcatFromSequence": (f"{SEQUENCE}  y = ConcatFromSequence <axis = 1, new_axis = 1> (edited)", PLACES),
    "SequenceAt": (f"{SEQUENCE}  y = SequenceAt(edited, place)", PLACES),
    "LpNormalization": ("y = LpNormalization <p = 1> (x)", {}),
    "InstanceNormalization": ("y = InstanceNormalization(x, s, b)", {"s": (2,), "b": (2,)}),
}


def made(operator):
    text, weights = CASES[operator]
    return graphs.graph(f"(float[4, 2, 3] x) => (y) {{ {text} }}", **weights)


@pytest.mark.parametrize("operator", CASES)
def test_a_lowered_operator_computes_the_same(operator):
    graph, inputs = made(operator), {"x": normal(4, 2, 3)}

    def lacks(graph):
        return {node.name: "" for node in all_nodes(graph) if node.op_type == operator}

    lowered = lower(graph, lacks, evaluate_constants, lambda g: pin(g, {}, evaluate_constants)).whole()
    assert all(origin_of(node).module.startswith("at.") for node in lowered.graph)
    np.testing.assert_allclose(plain(lowered, inputs)["y"], plain(graph, inputs)["y"], atol=2e-6, strict=True)


@pytest.mark.parametrize("operator", ["LSTM", "Loop", "Scan"])
def test_relax_runs_what_its_importer_lacks_and_says_so(operator):
    graph, inputs = made(operator), {"x": normal(4, 2, 3)}
    build = build_here("relax", graph, inputs)
    assert f"lowered to simpler operators that the backend has: 1 node ({operator})" in build.notes
    np.testing.assert_allclose(build.run(inputs)["y"], plain(graph, inputs)["y"], atol=2e-6)


def test_relax_runs_a_loop_that_collects_a_sequence():
    text = """(float[3] x) => (y) { none = SequenceEmpty()
        rows = Loop(trips, "", none) <body = b (int64 i, bool go, seq(float[3]) s) => (bool on, seq(float[3]) t)
            { on = Identity(go)  f = Cast <to = 1> (i)  row = Add(x, f)  t = SequenceInsert(s, row) }>
        y = ConcatFromSequence <axis = 0> (rows) }"""
    graph, x = graphs.graph(text, trips=np.array(3)), np.float32([0, 10, 20])
    assert build_here("relax", graph, {"x": x}).run({"x": x})["y"].tolist() == [0, 10, 20, 1, 11, 21, 2, 12, 22]


def test_all_that_is_still_lacking_is_listed_at_once():
    text = "(float[3, 3] x) => (y, z, u) { y = Det(x)  z = Shrink(x)  u = RandomNormalLike(x) }"
    with pytest.raises(Unsupported, match=r"Det 'n0' \(at.n0\).*RandomNormalLike 'n2' \(at.n2\)"):
        build_here("relax", graphs.graph(text), {"x": normal(3, 3)})


def test_a_loop_too_long_to_unroll_is_refused():
    graph = graphs.graph(f"(float[4, 2, 3] x) => (y) {{ {LOOP} }}", trips=np.array(10**12))
    with pytest.raises(Unsupported, match=r"Loop 'n0'.*over 50,000 nodes"):
        build_here("relax", graph, {"x": normal(4, 2, 3)})


def test_a_newer_opset_is_converted_down():
    graph, inputs = graphs.graph("(float[3] x) => (y) { y = Tanh(x) }", opset=29), {"x": normal(3)}
    build = build_here("onnxruntime", graph, inputs)
    assert "converted from opset 29" in build.notes[0]
    np.testing.assert_allclose(build.run(inputs)["y"], np.tanh(inputs["x"]), atol=1e-6)
