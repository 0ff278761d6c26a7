"""Every culprit is named, with the stage that is at fault and a reproducer that stands alone."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convcheck
from convcheck.frontends.torch import TorchFrontend
from convcheck.graph.origin import Origin
from convcheck.locate.alignment import align
from convcheck.locate.search import Search
from convcheck.plugins import LoadOptions
from convcheck.sources.loaded import Intermediates
from convcheck.sources.tensor_store import TensorStore
from support import graphs
from support.command import UNRULY, run_reproducer

TWO_FAULTS = """(float[1, 2, 7, 7] x) => (float[1, 2, 10, 10] y) {
    a = Tanh(x)  masked = Add(a, mask)  huge = IsInf <detect_negative = 0> (masked)  b = Where(huge, one, a)
    c = Sin(b)  d = Resize <mode = "linear"> (c, "", scales)  y = Neg(d)
}"""
WEIGHTS = {
    "mask": np.where(np.eye(7) > 0, -np.inf, 0).astype(np.float32),
    "one": np.float32(1),
    "scales": np.float32([1, 1, 1.5, 1.5]),
}
CRASHES_ON_SIN = """import os, pathlib
from convcheck.backends.onnxruntime import OnnxRuntime
class CrashesOnSin(OnnxRuntime):
    def build(self, graph):
        if any(node.op_type == "Sin" for node in graph.graph):
            if len(graph.graph) <= 2:
                pathlib.Path("reached-two-nodes").touch()
            os._exit(7)
        return super().build(graph)
"""


def chain(*operators):
    steps = "  ".join(f"v{n + 1} = {operator}(v{n})" for n, operator in enumerate(operators))
    return graphs.saved(graphs.model(f"(float[4, 8] v0) => (v{len(operators)}) {{ {steps} }}"), "chain.onnx")


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_every_single_and_joint_fault(seed):
    random = np.random.default_rng(seed)
    places = random.permutation(20)[: random.integers(1, 4)] * 15
    faults = {tuple(sorted(start + random.choice(12, random.choice([1, 1, 2, 5]), replace=False))) for start in places}
    search = Search(lambda items: any(set(fault) <= set(items) for fault in faults))
    assert set(search.culprits(range(300))) == faults


def test_two_faults_are_both_reported_and_each_reproduces_without_convcheck(cli):
    graphs.saved(graphs.model(TWO_FAULTS, **WEIGHTS), "m.onnx")
    outcome = cli(
        "compare", "m.onnx", "--backends", "relax", "--samples", 2, "--reproduce", "n4", "--layers", "--dump", "n5"
    )
    check = outcome.checks["relax"]
    assert [(c["nodes"], c["ops"], c["stage"]) for c in check["culprits"]] == [
        (["n2"], ["IsInf"], "backend"),
        (["n5"], ["Resize"], "backend"),
    ]
    assert "relax: Resize 'n5' is wrong on its own: max error" in outcome.out
    assert "Reproducer: convcheck-out/repro/relax-1" in outcome.out
    assert [run_reproducer(name) for name in ("repro/relax-0", "repro/relax-1", "repro/relax-chosen")] == [1, 1, 0]
    Path("convcheck-out/repro/relax-0/model.onnx").unlink()
    assert run_reproducer("repro/relax-0") == 2

    layers = {layer["node"]: layer for layer in check["layers"]}
    assert [name for name, layer in layers.items() if layer["local_z"] is None or layer["local_z"] > 4] == ["n2", "n5"]
    assert layers["n0"]["max_abs"] < 1e-6 < 0.1 < layers["n6"]["max_abs"]
    reference, got = (np.load(f"convcheck-out/tensors/relax/d.{side}.npy") for side in ("reference", "got"))
    assert np.abs(reference - got).max() == pytest.approx(layers["n5"]["max_abs"])


def test_a_crash_is_located(cli):
    outcome = cli(
        "compare", chain("Tanh", "Neg", "Sin", "Abs", "Exp"), "--backends", f"{UNRULY}:Allergic", "--samples", 1
    )
    culprits = outcome.report["checks"][1]["culprits"]
    assert (outcome.status, [culprit["nodes"] for culprit in culprits]) == (3, [["n2"]])
    assert "Sin 'n2' crashes on its own: its process died of SIGSEGV" in outcome.out
    assert (
        subprocess.run(
            [sys.executable, f"convcheck-out/{culprits[0]['reproducer']}/repro.py"], capture_output=True
        ).returncode
        == 1
    )


def test_error_that_builds_up_blames_no_node_and_ranks_them(cli):
    outcome = cli("compare", chain(*["Neg", "Sinh", "Asinh"] * 14), "--backends", f"{UNRULY}:Biased", "--samples", 1)
    check = outcome.report["checks"][1]
    assert (check["status"], check["culprits"]) == ("fail", [])
    assert "the error builds up" in outcome.out
    biased = {f"n{position}" for position in range(42) if position % 3}
    ranked = set(re.findall(r"'(n\d+)'", check["search"]["message"]))
    assert len(ranked) == 5 and ranked <= biased


def test_a_search_stops_at_its_time_limit_and_can_be_turned_off(cli):
    outcome = cli(
        "compare",
        chain(*["Neg"] * 31, "Sin"),
        "--backends",
        f"{UNRULY}:Allergic:slow",
        "--samples",
        1,
        "--locate-time",
        6,
    )
    search = outcome.report["checks"][1]["search"]
    assert not search["complete"] and "ran out of its 6 s" in outcome.out
    outcome = cli("compare", "chain.onnx", "--backends", f"{UNRULY}:Allergic", "--samples", 1, "--no-locate")
    assert outcome.report["checks"][1]["search"] is None


def test_a_search_that_runs_out_of_time_says_how_far_it_got(cli, monkeypatch):
    # The clock jumps when the search has reached two nodes, so the speed of the machine does not matter.
    real_clock = time.monotonic
    reached_two_nodes = Path("reached-two-nodes").absolute()
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + (400 if reached_two_nodes.exists() else 0))
    Path("crashing.py").write_text(CRASHES_ON_SIN)
    model = chain(*["Neg"] * 7, "Sin")
    outcome = cli("compare", model, "--backends", "crashing.py:CrashesOnSin", "--samples", 1, "--locate-time", 300)
    search = outcome.report["checks"][1]["search"]
    assert not search["complete"] and "ran out of its 300 s" in outcome.out
    assert search["suspects"] == ["n4", "n5", "n6", "n7"]
    assert "n4, n5, n6, n7" in search["message"]


def test_our_own_stages_are_told_from_the_backend(cli):
    graphs.saved(graphs.model("(float[4, 8] x) => (y) { a = Neg(x)  b = LpNormalization(a)  y = Tanh(b) }"), "m.onnx")
    outcome = cli("compare", "m.onnx", "--backends", f"{UNRULY}:BadLowering,{UNRULY}:BadKernels", "--samples", 1)
    found = [[(c["nodes"], c["stage"]) for c in check["culprits"]] for check in outcome.report["checks"][1:]]
    assert found == [[(["n1"], "lowering")], [(["n2"], "schedules")]]


def test_a_port_is_followed_to_where_it_first_diverges():
    torch.manual_seed(0)
    source = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(4, 2, 1),
    ).eval()
    source[1].running_var.uniform_(0.5, 2)
    torch.onnx.export(source, (x := torch.randn(1, 2, 8, 8),), "port.onnx", dynamo=False)
    port = onnx.load("port.onnx")
    next(a for a in port.graph.node[2].attribute if a.name == "pads").ints[:] = [2, 0, 0, 2]
    check = convcheck.compare(source, x, against=graphs.saved(port, "port.onnx"), layers=True)["port.onnx"]
    assert [(culprit.module, culprit.stage) for culprit in check.culprits] == [("3", "port")]
    assert check.culprits[0].hint.startswith("padding is ((2, 0), (0, 2)) here, and ((1, 1), (1, 1)) in the source")
    assert {layer.module for layer in check.layers if layer.max_abs < 1e-5} >= {"1", "2"}


def test_a_wrong_translation_of_a_keras_model_names_the_layer(monkeypatch):
    import keras
    import tf2onnx.tfonnx  # noqa: F401
    from tf2onnx.handler import tf_op

    handlers = tf_op.get_opsets()[""]
    for table in (table for table in handlers if "Softsign" in table):
        monkeypatch.setitem(table, "Softsign", (table["Softsign"][0], {"onnx_op": "Tanh"}))
    layers = [keras.layers.Dense(4), keras.layers.Activation("softsign", name="squash"), keras.layers.Dense(2)]
    check = convcheck.compare(keras.Sequential([keras.Input((3,)), *layers]), backends="onnxruntime", samples=2)[
        "graph"
    ]
    assert [(culprit.module, culprit.stage) for culprit in check.culprits] == [("squash", "translation")]


INSERTS_AT_THE_END = """from convcheck.backends.onnxruntime import OnnxRuntime


class Appends(OnnxRuntime):
    def build(self, graph):
        graph = graph.clone()
        for node in graph.graph:
            if node.op_type == "SequenceInsert":
                node.resize_inputs(2)
        return super().build(graph)
"""


def test_a_wrong_sequence_is_blamed_on_the_node_that_makes_it(cli):
    Path("appends.py").write_text(INSERTS_AT_THE_END)
    text = """(float[2, 3] x) => (float[6, 3] y) {
        a = Tanh(x)  b = Exp(x)  s = SequenceConstruct(x, a)  t = SequenceInsert(s, b, at)
        y = ConcatFromSequence<axis = 0>(t) }"""
    outcome = cli(
        "compare", graphs.saved(graphs.model(text, at=np.array(0)), "m.onnx"), "--backends", "appends.py:Appends"
    )
    assert [culprit["ops"] for culprit in outcome.checks["appends.py:Appends"]["culprits"]] == [["SequenceInsert"]]


def test_a_tensor_that_a_converter_has_fused_is_paired_at_its_own_point():
    graph = graphs.graph("(float[4, 6] x) => (float[4, 6] y) { a = MatMul(x, w) b = Relu(a) y = Neg(b) }", w=(6, 6))
    before = graphs.normal(4, 6)
    theirs = Intermediates(TensorStore(Path("tensors")), {"a": Origin()})
    theirs.tensors.add("a", 1.01 * np.maximum(before, 0))
    values = [node.outputs[0] for node in graph.graph][:2]
    pairs = align(values, {"a": before, "b": np.maximum(before, 0)}, theirs)
    assert {value.name: pair.by for value, pair in pairs.items()} == {"b": "value"}


def test_the_steps_of_an_exported_program_keep_their_modules_and_lines():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            return self.layer(x)

    torch.export.save(torch.export.export(Net(), (torch.ones(2, 3),)), "m.pt2")
    source = TorchFrontend().load(Path("m.pt2"), LoadOptions())
    (step,) = source.steps("torch.export", source.describe().example)
    assert step.origin.module == "layer" and step.origin.source.startswith("test_locate.py:")
