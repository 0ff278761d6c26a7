"""The tensorrt backend: its table, its partition in a real Relax host, and its statuses."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch

from convcheck.backends.tensorrt.plans import EngineFrontend
from convcheck.backends.tensorrt.support import declines
from convcheck.build.backends import make_backend
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.errors import Unsupported
from convcheck.plugins import LoadOptions
from support import graphs, nvidia
from support.graphs import build_here, normal, plain

HAS_TENSORRT = importlib.util.find_spec("tensorrt") is not None and torch.cuda.is_available()

# The dilated pool stays on the host, between two regions, one of which also reads the other's second output.
SPLIT = """(float[1, 2, 8, 8] x) => (float[1, 2, 8, 8] y, bool[1, 2, 8, 8] positive) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = Relu(a)
    c = MaxPool <kernel_shape = [2, 2], dilations = [2, 2], pads = [1, 1, 1, 1]> (b)
    y = Add(a, c)  positive = Greater(x, zero)
}"""
SPLIT_WEIGHTS = {"w": (2, 2, 3, 3), "zero": np.float32(0)}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("Conv(x, w)", None),
        ("MaxPool <kernel_shape = [2, 2]> (x)", None),
        ("MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", "dilate"),
        ('Resize <mode = "linear"> (x, "", scales)', None),
        ('Resize <mode = "linear", antialias = 1> (x, "", scales)', "antialias=1"),
        ('Resize <mode = "cubic"> (x, "", scales)', "mode=cubic"),
        ("ReduceSum(x, axes)", None),
        ("ReduceSum(x, i)", "constant axes"),
        ("Det(x)", "no such operator"),
        ("BitwiseAnd(i, i)", "no such operator"),
        ("Cast <to = 11> (x)", "DOUBLE"),
        ("Clip(i)", "INT64"),
    ],
)
def test_the_table_knows_operators_attributes_and_types(call, reason):
    text = f"(float[1, 2, 4, 4] x, int64[1] i) => (y) {{ y = {call} }}"
    graph = graphs.graph(text, w=(2, 2, 1, 1), scales=np.float32([1, 1, 2, 2]), axes=np.array([1]))
    found = declines(graph.graph[0])
    assert found is None if reason is None else reason in found


def test_the_host_module_calls_the_regions_and_runs_the_rest():
    graph, inputs = graphs.graph(SPLIT, **SPLIT_WEIGHTS), {"x": normal(1, 2, 8, 8)}
    built = build_here("tensorrt:simulate", graph, inputs)
    assert [region.nodes for region in built.regions] == [("n0", "n1", "n4"), ("n3",)]
    assert any("MaxPool 'n2'" in note and "dilate" in note for note in built.notes)
    for name, expected in plain(graph, inputs).items():
        np.testing.assert_array_equal(built.run(inputs)[name], expected, strict=True)


def test_a_fault_in_the_host_fails_the_check(cli):
    """TVM gets this Resize wrong, and TensorRT does not take it."""
    text = '(float[1, 1, 7, 7] x) => (y) { a = Relu(x)  y = Resize <mode = "cubic"> (a, "", scales) }'
    graphs.saved(graphs.model(text, scales=np.float32([1, 1, 1.5, 1.5])), "m.onnx")
    assert cli("compare", "m.onnx", "--backends", "tensorrt:simulate").statuses["tensorrt:simulate"] == "fail"


def test_without_a_gpu_it_is_unavailable_and_the_simulation_is_checked_instead(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.save(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), "model.pt")
    outcome = cli("compare", "model.pt", "--backends", "relax,tensorrt")
    assert (outcome.status, outcome.report["verdict"]) == (3, "incomplete")
    assert outcome.statuses == {
        "graph": "pass",
        "relax": "pass",
        "tensorrt": "unavailable",
        "tensorrt:simulate": "pass",
    }
    assert "TensorRT did not run" in outcome.out and "Checked instead" in outcome.out
    assert (outcome.checks["tensorrt"]["samples"], outcome.checks["tensorrt"]["outputs"]) == (0, [])
    simulation = outcome.checks["tensorrt:simulate"]
    assert simulation["simulated"] and simulation["outputs"][0]["simulated"]
    assert [name for name, check in outcome.checks.items() if check["simulated"]] == ["tensorrt:simulate"]
    assert "pass (simulated)" in outcome.out
    assert "pass (simulated)" in Path("convcheck-out/report.html").read_text()


def test_require_full_fails_unless_the_model_is_one_region(cli):
    spec = "tensorrt:simulate:require-full"
    outcome = cli("compare", graphs.saved(graphs.model(SPLIT, **SPLIT_WEIGHTS), "split.onnx"), "--backends", spec)
    assert (outcome.status, outcome.statuses[spec]) == (1, "fail")
    assert "MaxPool 'n2'" in outcome.checks[spec]["message"]
    assert len(outcome.checks[spec]["regions"]) == 2

    outcome = cli("compare", graphs.saved(graphs.mlp(), "whole.onnx"), "--backends", spec)
    assert outcome.status == 0
    assert [(r["engine"], r["nodes"]) for r in outcome.checks[spec]["regions"]] == [("tensorrt", ["n0", "n1", "n2"])]


def test_a_run_with_nothing_offloaded_is_inconclusive(cli):
    graphs.saved(graphs.model("(int32[8] x) => (int32[8] y) { y = BitwiseNot(x) }"), "m.onnx")
    outcome = cli("compare", "m.onnx", "--backends", "tensorrt:simulate")
    assert (outcome.status, outcome.statuses["tensorrt:simulate"]) == (3, "inconclusive")
    assert "nothing was offloaded" in outcome.out


def use_every_call(monkeypatch, folder):
    stand_ins = nvidia.install(monkeypatch)
    text = SPLIT.replace("y = ", "z = ").replace("}", "s = Sin(z)  y = Neg(s) }")
    graph, samples = graphs.graph(text, **SPLIT_WEIGHTS), [{"x": normal(1, 2, 8, 8, seed=seed)} for seed in range(2)]
    backend = make_backend(parse_spec("tensorrt"))
    backend.require()
    for built in (
        build_here("tensorrt:precision=tf32", graph, samples[0]),
        build(backend, graph, {"x": (1, 2, 8, 8)}, folder=folder),
    ):
        assert "TensorRT's parser refuses it: no importer for Sin" in built.partition.host.values()
        for got, inputs in zip(list(map(built.run, samples)), samples, strict=True):
            np.testing.assert_allclose(got["y"], plain(graph, inputs)["y"], atol=1e-6)
    return stand_ins


def test_engines_are_built_saved_and_loaded_through_polygraphys_real_signatures(monkeypatch, tmp_path):
    stand_ins = use_every_call(monkeypatch, tmp_path)
    assert all(call.kwargs == {"strongly_typed": True} for call in stand_ins["network_from_onnx_path"].call_args_list)
    assert [call.kwargs["tf32"] for call in stand_ins["CreateConfig"].call_args_list] == [True] * 3 + [False] * 3
    assert len(list(tmp_path.glob("regions/*.engine"))) == 3
    with pytest.raises(Unsupported, match=r"region_0, with 1 node \(Cos 'n0'.*failed to build: .*Invalid Engine"):
        build_here("tensorrt", graphs.graph("(float[2] x) => (float[2] y) { y = Cos(x) }"), {"x": normal(2)})


@pytest.mark.parametrize("version", ["10.16", "11.4"])
def test_our_calls_and_the_stand_in_fit_the_real_bindings(monkeypatch, tmp_path, version):
    real = nvidia.real_bindings(version, tmp_path / "bindings")
    use_every_call(monkeypatch, tmp_path)
    assert len(nvidia.USES) > 15
    for kind, name, count in nvidia.USES:
        assert name in real[kind] and (count is None or nvidia.accepts(real[kind][name], count)), (
            kind,
            name,
            real[kind].get(name),
        )
    assert all(member.name in real[kind.__name__] for kind in (nvidia.DataType, nvidia.TensorIOMode) for member in kind)


def test_a_users_engine_takes_dynamic_shapes_and_is_unavailable_without_tensorrt(cli, monkeypatch):
    model = graphs.mlp("n")
    Path("mine.bin").write_bytes(b"ftrt" + model.SerializeToString())
    if not HAS_TENSORRT:
        outcome = cli("compare", graphs.saved(model, "m.onnx"), "--against", "mine.bin", "--atol", 1)
        assert (outcome.status, outcome.statuses) == (3, {"mine.bin": "unavailable"})
    nvidia.install(monkeypatch)
    source = EngineFrontend().load(Path("mine.bin"), LoadOptions())
    assert [str(spec) for spec in source.describe().inputs] == ["x:?x6:float32"]
    assert [source.run({"x": normal(rows, 6)})["y"].shape for rows in (1, 4)] == [(1, 3), (4, 3)]


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_TENSORRT, reason="needs an NVIDIA GPU and TensorRT")
def test_real_engines(cli):
    outcome = cli("compare", graphs.saved(graphs.model(SPLIT, **SPLIT_WEIGHTS), "m.onnx"), "--backends", "tensorrt")
    assert outcome.statuses == {"graph": "pass", "tensorrt": "pass"}
    assert not outcome.checks["tensorrt"]["simulated"]
