"""A quantized port of a float source. Rounding passes, and a bug, a bad scale or a wrong kernel gets its stage."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import convcheck
from convcheck import evaluators
from convcheck.backends.onnxruntime import OnnxRuntime
from convcheck.graph import storage
from convcheck.graph.quantized.form import form_of
from convcheck.stored import read_report
from support import graphs
from support.quantizing import FIRST, FORMS, LAST, SECOND, THIRD, batches, edited, network, quantized


def checks_of(ports, source=None, data=None, **arguments):
    report = convcheck.compare(source or network(), data or batches(), against=list(ports), **arguments)
    return {check.name: check for check in report.checks}


def blame(check):
    return check.status, [(culprit.stage, culprit.nodes[0]) for culprit in check.culprits]


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_quantized_graph_computes_what_the_graph_does(form):
    graph = graphs.finished(onnx.load(quantized(network(), form)))
    (sample,) = batches(1)
    got, expected = (
        graphs.plain(one, sample)["y"] for one in (form_of(graph, evaluators.evaluate_constants).graph, graph)
    )
    assert np.linalg.norm(got - expected) < 3e-3 * np.linalg.norm(expected)


def test_a_healthy_port_of_each_form_passes_with_its_loss():
    for check in checks_of(quantized(network(), form) for form in FORMS).values():
        assert blame(check) == ("pass", []), check.message
        assert 15 < check.loss.snr_db == check.outputs[0].snr_db < 60
        assert f"SNR {check.loss.snr_db:.1f} dB, cosine 0.9" in check.message
        assert not any("another form" in note for note in check.notes), "each weight is traced"
        assert sum(layer.share for layer in check.quantized_layers) == pytest.approx(1)


def test_bugs_smaller_than_the_rounding_fail_at_their_layer_whatever_the_gates():
    def one_step_off(steps):
        steps.flat[5] += 2 if steps.flat[5] < 50 else -2
        return steps

    def dead_channel(weight):
        weight[3] = 0
        return weight

    expected = {
        quantized(network(w2=dead_channel), "qdq", "dead.onnx"): (SECOND, "1 of the 8 channels"),
        quantized(network(b3=np.zeros_like), "qoperator", "unbiased.onnx"): (THIRD, "its bias"),
        quantized(network(b3=lambda bias: bias + 0.002), "4-bit-weights", "bias.onnx"): (THIRD, "its bias differs"),
        quantized(network(w2=lambda w: w.swapaxes(2, 3)), "qdq", "turned.onnx"): (SECOND, "transposed"),
        quantized(network(pads="[2, 1, 0, 1]"), "qoperator", "padded.onnx"): (SECOND, "padding"),
        quantized(network(activation="LeakyRelu <alpha = 0.002>"), "dynamic", "leaky.onnx"): ("n4", "leaky ReLU"),
        quantized(network(six=lambda _: 9), "qdq", "bound.onnx", {"ra": (0, 9)}): ("n1", "ReLU6"),
        edited(quantized(network(), "qdq", "step.onnx"), "w2_quantized", one_step_off): (SECOND, "1 of the 576 values"),
        edited(quantized(network(), "qdq-unsigned", "zero.onnx"), "w4_zero_point", lambda z: z + 1): (
            LAST,
            "too high by 1",
        ),
        edited(quantized(network(), "qdq", "scales.onnx"), "w1_scale", lambda s: s[::-1]): (FIRST, "of the 8 channels"),
        edited(quantized(network(), "dynamic", "scale.onnx"), "w3_scale", lambda s: s * 1.02): (THIRD, "1.02 times"),
    }
    for name, check in checks_of(expected, min_snr=-100).items():
        node, words = expected[name]
        assert blame(check) == ("fail", [("port", node)]), name
        assert words in check.culprits[0].hint


def test_steps_that_are_read_on_another_grid_are_a_bug():
    model = onnx.load(quantized(network(), "qdq"))
    scale = next(onnx.numpy_helper.to_array(one) for one in model.graph.initializer if one.name == "c_scale")
    model.graph.initializer.append(onnx.numpy_helper.from_array(scale * np.float32(1.01), "other"))
    next(node for node in model.graph.node if node.name == "c_DequantizeLinear").input[1] = "other"
    (check,) = checks_of([model]).values()
    assert blame(check) == ("fail", [("port", THIRD)])
    assert check.culprits[0].proved
    assert "and dequantized with scale" in check.culprits[0].hint


def test_a_bad_scale_fails_as_calibration_and_the_scale_that_it_names_would_do():
    ranges = {"clipped.onnx": {"c": (-4, 4)}, "wasted.onnx": {"c": (-3000, 3000)}}
    checks = checks_of(quantized(network(), "qdq", name, ranges[name]) for name in ranges)
    for check, words in zip(checks.values(), ("clips", "of its range"), strict=True):
        assert blame(check) == ("fail", [("calibration", THIRD)])
        assert words in check.culprits[0].hint
        assert check.quantized_layers[0].node == THIRD
    assert checks["clipped.onnx"].quantized_layers[0].clipped > 0.3
    assert checks["wasted.onnx"].quantized_layers[0].used_range < 0.03

    scale, zero = re.search(r"Scale (\S+) and zero point (\S+) would do", check.culprits[0].hint).groups()
    limits = [float(scale) * (step - int(zero)) for step in (-128, 127)]
    (mended,) = checks_of([quantized(network(), "qdq", "mended.onnx", {"c": limits})]).values()
    assert mended.passed
    assert mended.loss.snr_db > check.loss.snr_db + 10


def test_gates_that_hold_accept_a_bad_scale_with_a_warning():
    (check,) = checks_of([quantized(network(), "qdq", ranges={"c": (-1000, 1000)})], min_snr=3).values()
    assert check.passed
    assert any(note.startswith("warning: it is badly calibrated") for note in check.notes)


def test_a_bad_scale_that_does_not_reach_the_outputs_is_no_fault():
    text = "(float[N, 16] x) => (float[N, 8] y) { a = MatMul(x, v)  b = MatMul(x, w)  c = Mul(b, k)  y = Add(a, c) }"
    source = graphs.model(text, v=(16, 8), w=(16, 8), k=np.float32(1e-3))
    samples = [{"x": graphs.normal(64, 16, seed=seed)} for seed in range(4)]
    port = quantized(source, "qdq-unsigned", ranges={"b": (-200, 200)}, samples=samples)
    assert blame(*checks_of([port], source, samples).values()) == ("pass", [])


def test_a_weight_that_its_scale_clips_is_badly_calibrated():
    (check,) = checks_of([quantized(network(), "qdq-unsigned", ranges={"w3": (-0.2, 0.2)})]).values()
    assert blame(check) == ("fail", [("calibration", THIRD)])
    assert "of its weight clips" in check.culprits[0].hint


def weights_alone(weights, **exact):
    """A chain of MatMuls, and its port with one scale for each weight. `exact` gives the source other weights."""
    lines, constants, last = [], {}, "x"
    for name, weight in weights.items():
        scale = np.float32(np.abs(weight).max() / 127)
        constants |= {f"{name}q": np.round(weight / scale).astype(np.int8), f"{name}s": scale}
        lines.append(f"{name} = DequantizeLinear({name}q, {name}s)  {name}m = MatMul({last}, {name})")
        last = f"{name}m"
    port = graphs.model(f"(float[N, 16] x) => (float[N, 16] {last}) {{ {' '.join(lines)} }}", **constants)
    products = [line.split("  ")[1] for line in lines]
    return graphs.model(
        f"(float[N, 16] x) => (float[N, 16] {last}) {{ {' '.join(products)} }}", **weights | exact
    ), port


ROWS = [{"x": graphs.normal(32, 16, seed=seed)} for seed in range(2)]
WEIGHTS = {name: graphs.normal(16, 16, seed=seed) / 4 for seed, name in enumerate("abc", start=5)}


def test_a_missed_gate_blames_the_layer_that_causes_the_error_and_no_harmless_one():
    outlier = WEIGHTS["b"].copy()
    outlier[0, 0] = 40
    source, port = weights_alone(WEIGHTS | {"b": outlier})
    for limit in ({"min_snr": 40}, {"atol": 0.05}):
        assert blame(*checks_of([port], source, ROWS, **limit).values()) == ("fail", [("precision", "n1")])


def test_weights_that_were_equalized_between_layers_are_right():
    factors = np.linspace(0.5, 2, 16, dtype=np.float32)
    equalized = WEIGHTS | {"a": WEIGHTS["a"] * factors, "b": WEIGHTS["b"] / factors[:, None]}
    source, right = weights_alone(equalized, **WEIGHTS)
    _, wrong = weights_alone(equalized | {"b": WEIGHTS["b"]})
    checks = checks_of([graphs.saved(right, "right.onnx"), graphs.saved(wrong, "wrong.onnx")], source, ROWS)
    assert blame(checks["right.onnx"]) == ("pass", [])
    assert any("only in another form" in note for note in checks["right.onnx"].notes)
    assert blame(checks["wrong.onnx"]) == ("fail", [("port", "n0")])


def test_a_quantizer_may_choose_its_roundings_but_not_at_random():
    rows = [{"x": 3 + sample["x"]} for sample in ROWS]

    def rounded(choose):
        _, port = weights_alone(WEIGHTS)
        data = rows[0]["x"]
        for name, weight in WEIGHTS.items():
            steps = choose(weight / np.abs(weight).max() * 127, data).clip(-127, 127)
            port = onnx.load(edited(graphs.saved(port, "port.onnx"), f"{name}q", lambda _, steps=steps: steps))
            data = data @ weight
        return port

    def making_up_for_errors(steps, data):
        inverse = np.linalg.cholesky(np.linalg.inv(data.T @ data + np.eye(16) * np.square(data).mean())).T
        for row in range(16):
            error = steps[row] - np.round(steps[row])
            steps[row:] -= np.outer(inverse[row, row:] / inverse[row, row], error)
        return np.round(steps)

    ports = rounded(making_up_for_errors), rounded(lambda steps, _: np.round(steps + graphs.normal(16, 16)))
    right, wrong = checks_of(ports, weights_alone(WEIGHTS)[0], rows).values()
    assert (right.status, wrong.status, wrong.culprits[0].stage) == ("pass", "fail", "port")
    assert any("and loses less for it" in note for note in right.notes)


def test_a_port_in_the_other_layout():
    def model(text, weight):
        return graphs.model(text, w=weight)

    weight = graphs.normal(4, 3, 3, 3)
    source = model("(float[N, 3, 6, 6] x) => (float[N, 4, 4, 4] y) { c = Conv(x, w)  y = Relu(c) }", weight)
    text = """(float[N, 6, 6, 3] x) => (float[N, 4, 4, 4] y) { t = Transpose <perm = [0, 3, 1, 2]> (x)
        c = Conv(t, w)  r = Relu(c)  y = Transpose <perm = [0, 2, 3, 1]> (r) }"""
    samples = [{"x": sample["x"].transpose(0, 2, 3, 1).copy()} for sample in batches(16, seed=0)]
    weights = {"right.onnx": weight, "wrong.onnx": weight[..., ::-1].copy()}
    checks = checks_of(
        (quantized(model(text, weights[name]), "qdq", name, samples=samples) for name in weights), source
    )
    assert [blame(check) for check in checks.values()] == [("pass", []), ("fail", [("port", "n0")])]


def test_a_run_is_resumed_with_what_it_has_found():
    def data(stops_after):
        for number, sample in enumerate(batches(6)):
            if number == stops_after:
                raise KeyboardInterrupt
            yield sample

    port = quantized(network(), "qdq", ranges={"c": (-4, 4)})
    with pytest.raises(KeyboardInterrupt):
        convcheck.compare(network(), data(4), against=port, out="out")
    report = convcheck.compare(network(), data(None), against=port, out="out", resume=True)
    assert any(note.startswith("resumed after") for note in report.notes)
    assert (report[port].samples, blame(report[port])) == (6, ("fail", [("calibration", THIRD)]))


def test_a_tolerance_decides_as_it_always_has_but_a_bug_gets_a_warning():
    (check,) = checks_of([quantized(network(b3=np.negative), "qdq")], atol=100).values()
    assert check.passed
    assert any(note.startswith("warning: rounding does not explain") for note in check.notes)


@pytest.mark.parametrize("form", ["saturating", "dynamic"])
def test_a_runtime_that_saturates_fails_as_backend_and_is_named(form):
    """On a CPU whose kernels are exact, the same port must pass."""
    extremes = network(w2=lambda w: np.sign(w) / 8, w3=lambda w: np.sign(w) / 4)
    path = quantized(
        extremes, form, **({"weight_type": QuantType.QInt8} if form == "dynamic" else {}), per_channel=True
    )
    graph, (sample,) = storage.load(Path(path)), batches(1)
    usual, exact = (OnnxRuntime(exact_products=is_exact).build(graph).run(sample)["y"] for is_exact in (False, True))
    (check,) = checks_of([path], extremes, min_snr=-100).values()
    if np.linalg.norm(usual - exact) < 0.01 * np.linalg.norm(exact):
        assert check.passed
    else:
        assert {culprit.stage for culprit in check.culprits} == {"backend"}
        assert check.culprits[0].nodes[0] in (SECOND, THIRD)
        assert "on AVX2 without VNNI, ONNX Runtime saturates" in check.culprits[0].message


def test_whole_numbers_at_the_ends_are_scaled_with_the_files_parameters():
    weight = WEIGHTS["a"]
    source = graphs.model("(float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=weight)
    text = "(uint8[N, 16] x) => (uint8[N, 16] y) { y = QLinearMatMul(x, xs, z, w, ws, z, ys, z) }"
    steps = (np.round(weight / 0.007) + 128).astype(np.uint8)
    scales = {"xs": np.float32(0.03), "ws": np.float32(0.007), "ys": np.float32(0.035)}
    (check,) = checks_of([graphs.model(text, w=steps, z=np.uint8(128), **scales)], source, ROWS).values()
    assert check.passed
    assert check.loss.snr_db > 33


def test_a_dynamically_quantized_lstm_is_traced():
    text = "(float[5, 2, 8] x) => (float[5, 1, 2, 6] y) { y = LSTM <hidden_size = 6> (x, w, r, b) }"
    source = graphs.model(text, w=(1, 24, 8), r=(1, 24, 6), b=(1, 48))
    right = quantized(source, "dynamic", "right.onnx", reduce_range=True)
    wrong = edited(quantized(source, "dynamic", "wrong.onnx", reduce_range=True), "r_scale", lambda scale: scale * 1.05)
    checks = checks_of([right, wrong], source, [{"x": graphs.normal(5, 2, 8, seed=seed)} for seed in range(3)])
    assert [blame(check) for check in checks.values()] == [("pass", []), ("fail", [("port", "n0")])]


def test_generated_inputs_do_not_fail_scales_that_were_made_for_other_data():
    samples = [{"x": 50 * sample["x"]} for sample in batches(8)]
    report = convcheck.compare(network(), against=quantized(network(), "qdq", samples=samples), samples=2)
    assert report.passed
    assert any("calibration was not judged" in note for note in report.checks[0].notes)
    assert {probe.status for probe in report.checks[0].probes} == {"pass"}


def test_a_quantized_callable_is_never_passed_by_its_gates_alone():
    run = evaluators.build_plain(storage.load(Path(quantized(network(), "qdq")))).run
    for min_snr, status in ((10, "inconclusive"), (80, "fail")):
        (check,) = checks_of([lambda x: run({"x": x})["y"]], precision="int8", min_snr=min_snr).values()
        assert check.status == status
        assert 20 < check.loss.snr_db < 60


def test_every_report_starts_with_the_loss_and_ranks_the_layers(cli):
    x = np.concatenate([sample["x"] for sample in batches()])
    source = graphs.saved(network(), "float.onnx")
    np.savez("data.npz", x=x, labels=graphs.plain(graphs.finished(network()), {"x": x})["y"].argmax(1))
    done = cli("compare", source, "--against", quantized(network(), "qdq"), "--data", "data.npz", "--out", "out")
    assert done.status == 0
    assert re.match(r"qdq.onnx \(pass\): SNR \S+ dB, cosine .*agreement .*accuracy drop .*95% confidence", done.out)
    (check,) = json.loads(Path("out/report.json").read_text())["checks"]
    shares = [layer["share"] for layer in check["quantized_layers"]]
    assert shares == sorted(shares, reverse=True)
    assert "share of error" in done.out
    assert "share of error" in Path("out/report.md").read_text()
    assert Path("out/report.html").read_text().count('<rect class="" x="0"') == len(shares)
    assert read_report(Path("out/report.json"))["qdq.onnx"].loss.snr_db == check["loss"]["snr_db"]


def test_tflite_files_with_whole_numbers_at_their_ends():
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Rescaling(0.5), layers.Conv2D(8, 3, activation="relu", name="conv"), layers.Flatten()]
    model = keras.Sequential([keras.Input((6, 6, 3)), *body, layers.Dense(5, name="head"), layers.Softmax()])
    x = np.random.default_rng(0).random((16, 6, 6, 3), np.float32)

    def converted(path, ends):
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([row[None]] for row in x)
        converter.inference_input_type = converter.inference_output_type = ends
        Path(path).write_bytes(converter.convert())
        return path

    right = converted("right.tflite", tf.uint8)
    head = model.get_layer("head")
    head.bias.assign(head.bias + np.float32([0.003, 0, 0, 0, 0]))
    wrong = converted("wrong.tflite", tf.int8)
    head.bias.assign(0 * head.bias)
    report = convcheck.compare(model, x, against=[right, wrong], batch_size=8)
    assert report[right].passed, report[right].message
    assert [(one.stage, one.module) for one in report[wrong].culprits] == [("port", "head")]
