"""OpenVINO's real engines, the partition's report and options, and a third party's accelerator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from convcheck.errors import Unsupported
from support import graphs
from support.command import run_reproducer
from support.graphs import build_here, normal, plain

TOY = f"{Path(__file__).parents[1] / 'examples' / 'accelerator.py'}:Toy"
LAYERS = """(float[4, 8] x) => (y) {
    a = MatMul(x, w)  b = LeakyRelu <alpha = 0.3> (a)  c = Tanh(b)  d = MatMul(c, w)
    e = Sin(d)  f = Relu(e)  y = Neg(f) }"""


def test_the_report_shows_the_partition_and_each_region_alone(cli):
    graphs.saved(graphs.model(LAYERS, w=(8, 8)), "m.onnx")
    specs = ["openvino:keep-off=Tanh+n4", "openvino:precision=bf16"]
    outcome = cli("compare", "m.onnx", "--backends", ",".join(specs), "--samples", 2)
    assert outcome.status == 0, outcome.out
    split, narrow = (outcome.checks[spec] for spec in specs)
    assert [(r["nodes"], r["inputs"], r["outputs"], r["status"]) for r in split["regions"]] == [
        (["n0", "n1"], ["x:4x8:float32"], ["b:4x8:float32"], "pass"),
        (["n3"], ["c:4x8:float32"], ["d:4x8:float32"], "pass"),
        (["n5", "n6"], ["e:4x8:float32"], ["y:4x8:float32"], "pass"),
    ]
    assert split["partition"]["host"] == dict.fromkeys(["n2", "n4"], "keep-off names it")
    assert (split["partition"]["nodes"], split["partition"]["flops"]) == pytest.approx(
        (5 / 7, 1 - 64 / (2 * 512 + 5 * 32))
    )
    assert (
        split["outputs"][0]["max_abs"] < 1e-5 < narrow["outputs"][0]["max_abs"]
        and narrow["outputs"][0]["rule"] == "envelope"
    )


def test_a_small_region_and_what_openvino_cannot_convert_stay_on_the_host():
    inputs = {"x": normal(4, 8)}
    build = build_here("openvino:keep-off=Tanh+Sin:min-size=2", graph := graphs.graph(LAYERS, w=(8, 8)), inputs)
    assert build.partition.host["n3"] == "its region would be smaller than min-size"
    np.testing.assert_allclose(build.run(inputs)["y"], plain(graph, inputs)["y"], atol=1e-5)
    with pytest.raises(Unsupported, match=r"Det 'n1'.*OpenVINO's ONNX frontend cannot convert it"):
        build_here(
            "openvino", graphs.graph("(float[3, 3] x) => (float y) { a = Relu(x)  y = Det(a) }"), {"x": normal(3, 3)}
        )


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.01), ("bf16", 0.1)])
def test_half_precision_tensors_cross_between_host_and_regions(precision, error):
    graph, inputs = graphs.graph(LAYERS, w=normal(8, 8) / 4), {"x": normal(4, 8)}
    build = build_here(f"tensorrt:simulate:keep-off=Tanh:precision={precision}", graph, inputs)
    assert len(build.regions) == 2
    np.testing.assert_allclose(build.run(inputs)["y"], plain(graph, inputs)["y"], atol=error)


def test_openvinos_telemetry_is_never_imported():
    script = "import sys, convcheck.backends.openvino.engine\n"
    script += "assert not any(v for k, v in sys.modules.items() if 'telemetry' in k)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_examples_bug_is_located_and_kept_off(cli):
    graphs.saved(graphs.model(LAYERS, w=(8, 8)), "m.onnx")
    outcome = cli("compare", "m.onnx", "--backends", TOY, "--samples", 2)
    check = outcome.checks[TOY]
    assert [(c["nodes"], c["stage"], c["region"]) for c in check["culprits"]] == [(["n1"], "region", 0)]
    assert [region["status"] for region in check["regions"]] == ["fail", "pass", "pass"]
    assert (
        run_reproducer(check["culprits"][0]["reproducer"]) == 2
    )  # It has no script of its own, so this needs convcheck.
    outcome = cli("repair", "m.onnx", "--backend", TOY, "--samples", 2)
    assert outcome.status == 0 and "keep off the accelerator: LeakyRelu 'n1'" in outcome.out


def test_a_wrong_region_fails_even_where_later_nodes_hide_it(cli):
    graphs.saved(graphs.model("(float[4, 8] x) => (y) { a = LeakyRelu <alpha = 0.3> (x)  y = Sign(a) }"), "m.onnx")
    check = cli("compare", "m.onnx", "--backends", TOY, "--samples", 2).checks[TOY]
    assert (check["status"], check["outputs"][0]["max_abs"], check["culprits"][0]["nodes"]) == ("fail", 0, ["n0"])
    assert "region 0 is wrong on its own" in check["message"]


def test_the_conformance_kit_prints_a_support_table(cli):
    outcome = cli("conformance", "--backend", TOY, "--match", "^(leakyrelu|relu|tanh)$")
    rows = {line.split()[0]: line.split()[1:4] for line in outcome.out.splitlines() if line}
    assert outcome.status == 1
    assert (rows["LeakyRelu"][:2], rows["Relu"][1], rows["Tanh"][:2]) == (["1", "2"], "0", ["0", "0"])


def test_a_region_holds_only_its_own_nodes_even_if_one_name_extends_another(cli):
    model = graphs.model("(float[4, 8] x) => (y) { a = Add(x, x)  b = Tanh(a)  y = LeakyRelu <alpha = 0.3> (b) }")
    for node, name in zip(model.graph.node, ["block/activation", "middle", "block"], strict=True):
        node.name = name
    spec = f"{TOY}:keep-off=Tanh"
    check = cli("compare", graphs.saved(model, "m.onnx"), "--backends", spec, "--samples", 2).checks[spec]
    assert [(region["nodes"], region["status"]) for region in check["regions"]] == [
        (["block/activation"], "pass"),
        (["block"], "fail"),
    ]
    assert [(culprit["nodes"], culprit["region"]) for culprit in check["culprits"]] == [(["block"], 1)]
