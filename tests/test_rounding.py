"""Right ports that round in their own way pass, and a fault of the same size does not."""

import numpy as np
import pytest
import scipy.signal
import scipy.special

from support import graphs
from support.graphs import build_here, normal, plain
from support.judging import judge


def samples(*shape, count=3):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def port_of(function, gain=1.0):
    return lambda inputs: {"y": (function(inputs["x"]) * gain).astype(np.float32)}


def statuses(graph, function, data, gain, **options):
    """The status of a port, and of the same port with a wrong gain."""
    return [judge(graph, port_of(function, factor), data, **options).status for factor in (1.0, gain)]


@pytest.mark.parametrize(("mean", "deviation"), [(127.5, 127.5), (124.0, 58.0), (123.675, 58.395)])
def test_a_folded_normalization_of_pixels(mean, deviation):
    text = "(float[256] x) => (float[256] y) { c = Sub(x, mean)  y = Div(c, deviation) }"
    graph = graphs.graph(text, mean=np.float32(mean), deviation=np.float32(deviation))
    factor, shift = np.float32(1 / deviation), np.float32(-mean / deviation)
    data = [{"x": np.arange(256, dtype=np.float32)}]
    assert statuses(graph, lambda x: x * factor + shift, data, 1.0001) == ["pass", "fail"]


def test_one_minus_a_mask_stays_exactly_zero():
    text = "(float[4, 8] x, float[4, 8] mask) => (float[4, 8] y) { o = Sub(one, mask)  b = Mul(o, big)  y = Add(x, b) }"
    graph = graphs.graph(text, one=np.float32(1), big=np.float32(-1e9))
    data = [{"x": normal(4, 8), "mask": np.float32(normal(4, 8, seed=1) > 0)}]
    scaled = lambda inputs: plain(graph, inputs | {"x": inputs["x"] * np.float32(1.0001)})  # noqa: E731
    assert judge(graph, scaled, data).status == "fail"


def test_a_softmax_of_large_logits_through_its_logarithm():
    graph = graphs.graph("(float[64, 10] x) => (float[64, 10] y) { y = Softmax(x) }")
    data = [{"x": 30 * inputs["x"]} for inputs in samples(64, 10)]
    through_log = lambda x: np.exp(x - scipy.special.logsumexp(x, 1, keepdims=True))  # noqa: E731
    assert statuses(graph, through_log, data, 1.001) == ["pass", "fail"]


def test_a_convolution_by_fft_on_a_black_background():
    kernel = normal(1, 1, 5, 5)
    graph = graphs.graph("(float[1, 1, 48, 48] x) => (float[1, 1, 44, 44] y) { y = Conv(x, k) }", k=kernel)
    data = [{"x": np.pad(inputs["x"], [(0, 0), (0, 0), (4, 36), (6, 30)])} for inputs in samples(1, 1, 8, 12)]
    by_fft = lambda x: scipy.signal.fftconvolve(x, kernel[..., ::-1, ::-1], "valid")  # noqa: E731
    assert statuses(graph, by_fft, data, 1.0001) == ["pass", "fail"]
    assert "rounds more than most runtimes" in judge(graph, port_of(by_fft), data).notes[0]


@pytest.mark.parametrize(
    ("text", "terms_of"),
    [
        ("y = ReduceSum<keepdims = 0>(x, last)", lambda x: x),
        ("s = MatMul(x, ones)  y = Squeeze(s, last)", lambda x: x),
        ("y = ReduceSumSquare<keepdims = 0>(x, last)", np.square),
    ],
)
def test_a_long_sum_is_measured_on_its_own_data(text, terms_of):
    constants = {"last": np.int64([-1]), "ones": np.ones((1 << 18, 1), np.float32)}
    graph = graphs.graph(f"(float[2, 262144] x) => (float[2] y) {{ {text} }}", **constants)
    in_a_loop = lambda x: np.cumsum(terms_of(x), -1)[:, -1]  # noqa: E731
    varied = [{"x": normal(2, 1 << 18) + np.float32(1)}]
    assert statuses(graph, in_a_loop, varied, 1.002) == ["pass", "fail"]
    constant = [{"x": np.full((2, 1 << 18), 0.7, np.float32)}]
    assert abs(in_a_loop(constant[0]["x"])[0] / terms_of(np.float64(0.7)) / 2**18 - 1) > 5e-4
    assert judge(graph, port_of(in_a_loop), constant).status == "pass"


@pytest.mark.parametrize("terms", [256, 2048])
def test_two_plain_loops_in_opposite_orders_agree(terms):
    weight = normal(terms, 128)
    graph = graphs.graph(f"(float[64, {terms}] x) => (float[64, 128] y) {{ y = MatMul(x, w) }}", w=weight)
    forwards = lambda x: sum(x[:, [k]] * weight[k] for k in range(terms))  # noqa: E731
    backwards = lambda x: sum(x[:, [k]] * weight[k] for k in reversed(range(terms)))  # noqa: E731
    assert statuses(graph, backwards, samples(64, terms), 1.0001, reference=port_of(forwards)) == ["pass", "fail"]


def in_half_accumulators(weight, depth):
    def product(x):
        x, w = x.astype(np.float16).astype(np.float32), weight.astype(np.float16).astype(np.float32)
        total = np.zeros((len(x), w.shape[1]), np.float16)
        for start in range(0, len(w), depth):
            total = (total + x[:, start : start + depth] @ w[start : start + depth]).astype(np.float16)
        return total

    return product


@pytest.mark.parametrize("depth", [1, 16])
def test_half_precision_accumulators_pass_and_hide_no_fault_from_other_ports(depth):
    weight = normal(2048, 32) / 45
    graph = graphs.graph("(float[8, 2048] x) => (float[8, 32] y) { y = MatMul(x, w) }", w=weight)
    data = samples(8, 2048)
    assert statuses(graph, in_half_accumulators(weight, depth), data, 1.02, precision="fp16") == ["pass", "fail"]
    inexact = weight * (1 + 0.002 * np.sign(normal(2048, 32, seed=9)))
    assert judge(graph, port_of(in_half_accumulators(inexact, 2048)), data, precision="fp16").status == "fail"


def test_a_small_tanh_in_half_precision_steps_on_values_that_hardly_move():
    text = "(float[1, 64] x) => (float[1, 64] y) { m = Mul(x, small)  a = Add(m, bias)  y = Tanh(a) }"
    bias = np.linspace(0.1, 0.2, 64, dtype=np.float32)
    graph = graphs.graph(text, small=np.float32(0.004), bias=bias)

    def by_sigmoid(x):
        return 2 * scipy.special.expit(2 * (x * 0.004 + bias)).astype(np.float16) - 1

    assert statuses(graph, by_sigmoid, samples(1, 64, count=8), 1.01, precision="fp16") == ["pass", "fail"]


@pytest.mark.parametrize(
    ("shape", "operator", "scales"),
    [
        ((1, 1, 128), "LayerNormalization", 128),
        ((1, 1, 128), "InstanceNormalization", 1),
        ((1, 4, 32), "GroupNormalization<num_groups=1>", 1),
    ],
)
def test_a_small_normalization_as_a_half_precision_scale_and_shift(shape, operator, scales):
    tensor = f"float{list(shape)}"
    text = f"({tensor} x) => ({tensor} y) {{ m = Mul(x, small)  a = Add(m, bias)  y = {operator}(a, ones, zeros) }}"
    ones = np.ones(scales, np.float32)
    data = samples(*shape, count=1)

    def in_steps(a):
        factor = np.float16(1 / np.sqrt(a.var() + 1e-5))
        return np.float16(a * factor - np.float16(a.mean()) * factor)

    for mean in (2.1, 2.3, 4.1, 4.7):
        bias = normal(*shape, seed=9) + np.float32(mean)
        graph = graphs.graph(text, small=np.float32(0.001), bias=bias, ones=ones, zeros=0 * ones)
        port = lambda x, bias=bias: in_steps(x * 0.001 + bias)  # noqa: E731
        assert statuses(graph, port, data, 1.01, precision="fp16") == ["pass", "fail"]


def test_noise_beyond_that_of_any_runtime_is_not_allowed_for():
    graph = graphs.graph("(float[8, 16] x) => (float[8, 32] y) { y = MatMul(x, w) }", w=(16, 32))
    random = np.random.default_rng(0)
    noisy = lambda x: plain(graph, {"x": x})["y"] + random.normal(0, 0.05, (8, 32))  # noqa: E731
    assert judge(graph, port_of(noisy), samples(8, 16), precision="fp16").status == "fail"


def to_tf32(x, added):
    return ((np.float32(x).view(np.int32) + added) & (-1 << 13)).view(np.float32)


@pytest.mark.parametrize("added", [1 << 12, 0], ids=["rounding", "truncating"])
def test_a_recurrent_layer_in_tf32(added):
    w, r = normal(1, 32, 16) / 4, normal(1, 32, 32, seed=1) / 7
    text = "(float[20, 4, 16] x) => (float[20, 1, 4, 32] y) { y = RNN<hidden_size = 32>(x, w, r) }"
    graph = graphs.graph(text, w=w, r=r)

    def on_tensor_cores(x):
        states = [np.zeros((4, 32), np.float32)]
        for step in x:
            sums = to_tf32(step, added) @ to_tf32(w[0], added).T + to_tf32(states[-1], added) @ to_tf32(r[0], added).T
            states.append(np.tanh(sums))
        return np.stack(states[1:])[:, None]

    assert statuses(graph, on_tensor_cores, samples(20, 4, 16), 1.005, precision="tf32") == ["pass", "fail"]
    assert judge(graph, port_of(on_tensor_cores), samples(20, 4, 16)).status == "fail"


QUANTIZED = """(float[32, 16] x) => (float[32, 8] y) {
    q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  h = MatMul(d, a)  r = Relu(h)
    q1 = QuantizeLinear(r, s, z)  d1 = DequantizeLinear(q1, s, z)  o = MatMul(d1, b)
    q2 = QuantizeLinear(o, s, z)  y = DequantizeLinear(q2, s, z) }"""
A, B, STEP = normal(16, 32) / 4, normal(32, 8, seed=1) / 5, np.float32(0.03)


def in_steps(x, rounded=np.round):
    return rounded(x / STEP).clip(-128, 127) * STEP


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda x: in_steps(in_steps(np.maximum(in_steps(x) @ A, 0)) @ B), "matches"),
        (lambda x: in_steps(in_steps(np.maximum(in_steps(x) @ A, 0), lambda v: np.floor(v + 0.5)) @ B), "matches"),
        (lambda x: in_steps(in_steps(np.maximum(in_steps(x) @ A, 0)) @ B, np.floor), "its mean error"),
        (lambda x: in_steps(in_steps(np.maximum(in_steps(x) @ A, 0)) @ B) - STEP, "its mean error"),
        (lambda x: in_steps(in_steps(np.maximum(in_steps(x) @ A * 1.03, 0)) @ B), "its error in gain"),
    ],
)
def test_each_quantized_element_may_flip_but_not_all_one_way(port, words):
    graph = graphs.graph(QUANTIZED, a=A, b=B, s=STEP, z=np.int8(0))
    check = judge(graph, port_of(port), samples(32, 16))
    assert (check.passed, words in check.message) == (words == "matches", True), check.message
    assert any(note.startswith("resolution: a typical element") for note in check.notes)


def test_samples_together_show_a_fault_that_none_shows_alone():
    graph = graphs.graph("(float[1, 16] x) => (float[1, 6] y) { y = MatMul(x, w) }", w=(16, 6))
    data = samples(1, 16, count=8)
    half = build_here("torch:precision=fp16", graph, data[0]).run
    port = port_of(lambda x: half({"x": x})["y"] + 0.0012)
    assert all(judge(graph, port, [sample], precision="fp16").passed for sample in data)
    assert judge(graph, port, data, precision="fp16").status == "fail"
