"""The verdict, with no tolerance given."""

import numpy as np
import pytest
import torch
from torch import nn

import convcheck
from convcheck.backends.torch.envelope import NoisyEvaluator
from convcheck.envelopes.allowance import Tolerance
from convcheck.envelopes.envelope import EnvelopeMaker, NoEnvelope
from convcheck.judge.measure import Differences
from support import graphs
from support.graphs import build_here, normal, plain
from support.judging import judge

RELU = "(float[4, 8] x) => (float[4, 8] y) { y = Relu(x) }"


def samples(*shape, count=3):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def product():
    return graphs.graph("(float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=(8, 8))


def changed(graph, change):
    return lambda inputs: {name: change(array.copy()) for name, array in plain(graph, inputs).items()}


def no_envelope(*_):
    return NoEnvelope("there is no graph")


def masked_logits(scale):
    text = "(float[8, 16] x) => (float[8, 8] y) { a = MatMul(x, w)  b = Mul(a, scale)  y = Add(b, mask) }"
    return graphs.graph(text, w=(16, 8), scale=np.float32(scale), mask=np.triu(np.full((8, 8), -1e9, np.float32), 1))


def detections(score_gain):
    text = """(float[20, 8] x) => (float[20, 5] y) {
        a = MatMul(x, w)  b = Mul(a, size)  boxes = Add(b, centre)
        c = MatMul(x, v)  d = Sigmoid(c)  scores = Mul(d, gain)  y = Concat <axis = 1> (boxes, scores)
    }"""
    numbers = {"size": np.float32(80), "centre": np.float32(400), "gain": np.float32(score_gain)}
    return graphs.graph(text, w=(8, 4), v=(8, 1), **numbers)


@pytest.mark.parametrize("envelope", [None, no_envelope])
@pytest.mark.parametrize(
    ("make", "right", "wrong", "shape"), [(masked_logits, 0.25, 1.0, (8, 16)), (detections, 1.0, 1.01, (20, 8))]
)
def test_large_values_do_not_hide_a_fault_in_small_ones(make, right, wrong, shape, envelope):
    data = samples(*shape)
    for number, status in ((right, "pass"), (wrong, "fail")):
        check = judge(make(right), build_here("torch", make(number), data[0]).run, data, envelope=envelope)
        assert check.status == status
        assert check.outputs[0].rule == ("scale-relative" if envelope else "envelope")
        assert any("scale-relative default" in note for note in check.notes) == bool(envelope)


def test_a_wrong_padding_mode_fails_where_outputs_are_tiny():
    def network(mode):
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(3, 4, 3, padding=1, bias=False, padding_mode=mode),
            nn.ReLU(),
            nn.Conv2d(4, 2, 1, bias=False),
        ]
        layers[0].weight.data *= 1e-5
        layers[2].weight.data *= 1e-4
        return nn.Sequential(*layers).eval()

    x = normal(1, 3, 8, 8)
    assert 1e-11 < network("zeros")(torch.from_numpy(x)).abs().mean() < 1e-9
    report = convcheck.compare(network("zeros"), x, against=[network("zeros").double().float(), network("reflect")])
    assert [check.status for check in report.checks] == ["pass", "fail"]


@pytest.mark.parametrize("backend", ["relax", "relax:pipeline=stock", "torch", "torch:precision=fp64", "onnxruntime"])
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(float[1, 3, 512, 512] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }", (1, 3, 512, 512)),
        (
            "(float[1, 3, 512, 512] x) => (float[1, 3, 1, 1] y) { a = Relu(x)  y = GlobalAveragePool(a) }",
            (1, 3, 512, 512),
        ),
        ("(float[2, 50000] x) => (float[2, 50000] y) { a = Add(x, x)  y = Softmax(a) }", (2, 50000)),
    ],
)
def test_long_sums_raise_no_false_alarm(text, shape, backend):
    graph, data = graphs.graph(text), samples(*shape, count=1)
    assert judge(graph, build_here(backend, graph, data[0]).run, data).status == "pass"


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda y: {}, "is missing"),
        (lambda y: {"y": y.reshape(8, 4)}, "has shape (8, 4)"),
        (lambda y: {"y": y[None]}, "has shape (1, 4, 8)"),
        (lambda y: {"y": y.astype(np.float64)}, "is float64"),
        (lambda y: {"y": np.where(y == y.max(), np.nan, y)}, "NaN or infinity"),
        (lambda y: {"y": np.where(y == y.max(), np.inf, y)}, "NaN or infinity"),
    ],
)
@pytest.mark.parametrize("tolerance", [None, Tolerance(1e9, 1e9)])
def test_no_rule_forgives_a_shape_mismatch(port, words, tolerance):
    graph = product()
    check = judge(graph, lambda inputs: port(plain(graph, inputs)["y"]), samples(4, 8), tolerance=tolerance)
    assert check.status == "fail"
    assert words in check.message


def test_nan_and_infinity_in_the_same_places_match():
    graph = graphs.graph("(float[4, 8] x) => (float[4, 8] y) { a = Floor(x)  y = Log(a) }")
    data = [{"x": 2 * normal(4, 8) + 1}]
    reference = plain(graph, data[0])["y"]
    assert np.isnan(reference).any() and np.isinf(reference).any()
    assert judge(graph, build_here("torch", graph, data[0]).run, data).status == "pass"
    assert judge(graph, changed(graph, lambda y: np.where(np.isinf(y), -y, y)), data).status == "fail"


def test_integers_match_exactly_even_beyond_float64():
    graph = graphs.graph("(int64[3] x) => (int64[3] y) { y = Identity(x) }")
    data = [{"x": np.array([2**60, 5, -7])}]
    assert judge(graph, changed(graph, lambda y: y), data).status == "pass"
    assert judge(graph, changed(graph, lambda y: y + np.array([1, 0, 0])), data).status == "fail"


@pytest.mark.parametrize(
    ("text", "weights", "words"),
    [
        ("y = Mul(x, w)", {"w": np.float32(0)}, "all zeros"),
        ("a = Mul(x, w)  y = Add(a, b)", {"w": np.float32(1e-12), "b": (8,)}, "do not respond"),
        ("a = Add(x, w)  y = Sub(a, w)", {"w": np.float32(4e6)}, "as large as the outputs"),
        ("a = Abs(x)  b = Neg(a)  y = Log(b)", {}, "no finite value"),
    ],
)
def test_a_check_that_could_not_fail_is_inconclusive(text, weights, words):
    graph = graphs.graph(f"(float[4, 8] x) => (float[4, 8] y) {{ {text} }}", **weights)
    check = judge(graph, changed(graph, lambda y: y), samples(4, 8))
    assert (check.status, check.outputs[0].status) == ("inconclusive", "inconclusive")
    assert words in check.message
    assert "--data" in check.message


def test_one_dead_output_beside_a_live_one_passes_with_a_remark():
    graph = graphs.graph("(float[4, 8] x) => (float[4, 8] y, float[4, 8] dead) { y = Relu(x)  dead = Sub(x, x) }")
    check = judge(graph, changed(graph, lambda y: y), samples(4, 8))
    assert check.status == "pass"
    assert [bool(output.message) for output in check.outputs] == [False, True]


def test_one_sample_repeated_is_not_taken_for_a_model_that_does_not_respond():
    assert judge(product(), changed(product(), lambda y: y), samples(4, 8, count=1) * 3).status == "pass"


def test_a_dataset_that_starts_with_blanks_can_still_pass():
    data = [{"x": np.zeros((4, 8), np.float32)}] * 20 + samples(4, 8)
    assert judge(product(), changed(product(), lambda y: y), data).status == "pass"


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [(Tolerance(0.011), "pass"), (Tolerance(0.009), "fail"), (Tolerance(rtol=0.5), "fail"), (Tolerance(100), "pass")],
)
def test_a_tolerance_replaces_the_envelope(tolerance, status):
    graph = graphs.graph(RELU)
    check = judge(graph, changed(graph, lambda y: y + np.float32(0.01)), samples(4, 8), tolerance=tolerance)
    assert (check.status, check.outputs[0].rule, check.outputs[0].z) == (status, "tolerance", None)
    assert any("all zeros would have passed" in note for note in check.notes) == (tolerance.atol == 100)


def test_a_slightly_wrong_translation_does_not_earn_a_looser_rule():
    graph = product()
    source = changed(graph, lambda y: y * np.float32(1 + 4e-5))
    faithful = changed(graph, lambda y: y)
    assert judge(graph, faithful, samples(4, 8), reference=source, graph_outputs=faithful).status == "fail"
    assert judge(graph, faithful, samples(4, 8), reference=source).outputs[0].rule == "scale-relative"


def test_an_overflow_does_not_widen_the_envelope():
    text = """(float[4, 8] x) => (float[4, 8] y) {
        h = Cast <to = 10> (x)  squares = Mul(h, h)  size = Sqrt(squares)  sign = Div(h, size)  y = Cast <to = 1> (sign)
    }"""
    graph, data = graphs.graph(text), [{"x": 300 * normal(4, 8)}]
    check = judge(graph, build_here("torch", graph, data[0]).run, data, reference=lambda i: {"y": np.sign(i["x"])})
    assert check.status == "fail"
    assert "overflow" in check.notes[0] and "Mul 'n1'" in check.notes[0]


@pytest.mark.parametrize("faulty", [None, 3, 57, 199])
def test_a_long_dataset_is_screened_and_one_bad_sample_is_found(faulty):
    graph, data, made = product(), samples(4, 8, count=200), []
    maker, run = EnvelopeMaker(NoisyEvaluator, graph), build_here("torch:precision=fp64", graph, data[0]).run

    def counting(inputs, request):
        made.append(request)
        return maker.make(inputs, request)

    def port(inputs):
        y = run(inputs)["y"]
        y[2, 5] += 1e-4 * (faulty is not None and inputs is data[faulty])
        return {"y": y}

    check = judge(graph, port, data, envelope=counting)
    assert (check.samples, check.outputs[0].failed_samples) == (200, faulty is not None)
    assert len(made) < 30
    if faulty is not None:
        assert (check.outputs[0].worst.sample, check.outputs[0].worst.index) == (str(faulty), (2, 5))


def test_screening_does_not_lend_the_noise_of_large_samples_to_a_small_one():
    graph, data = product(), [*samples(4, 8, count=40), {"x": normal(4, 8) * np.float32(1e-6)}, *samples(4, 8)]
    run = build_here("torch:precision=fp64", graph, data[0]).run
    port = lambda inputs: {"y": run(inputs)["y"] * np.float32(1.01 if inputs is data[40] else 1)}  # noqa: E731
    assert judge(graph, port, data).outputs[0].failed_samples == 1


def test_merged_measurements_equal_those_of_the_whole():
    got, reference = normal(6, 50).astype(np.float64), normal(6, 50, seed=1).astype(np.float64)
    merged = sum(map(Differences.of, got, reference), Differences())
    error = np.abs(got - reference)
    assert merged.max_abs == error.max()
    assert merged.max_rel == (error / np.abs(reference)).max()
    assert merged.mean_abs == pytest.approx(error.mean())
    assert merged.rms == pytest.approx(np.sqrt(np.square(error).mean()))
    assert merged.cosine == pytest.approx((got * reference).sum() / np.linalg.norm(got) / np.linalg.norm(reference))


@pytest.mark.parametrize("length", [64, 400])
def test_a_spectrum_passes_with_its_exact_zeros_and_fails_under_another_window(length):
    def graph(window):
        text = f"(float[1, {3 * length}, 1] x) => (y) {{ y = STFT(x, step, window) }}"
        return graphs.graph(text, step=np.int64(length // 2), window=np.float32(window))

    source, samples = graph(np.hanning(length)), [{"x": graphs.normal(1, 3 * length, 1, seed=n)} for n in range(2)]
    check = judge(source, graphs.build_here("torch", source, samples[0]).run, samples)
    assert (check.status, check.outputs[0].rule) == ("pass", "envelope")
    periodic = graph(np.hanning(length + 1)[:-1])
    assert judge(source, lambda inputs: graphs.plain(periodic, inputs), samples).status == "fail"
