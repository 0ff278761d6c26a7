"""The tensorrt backend: its table, its partition in a real Relax host, and its statuses."""

import importlib.util
from pathlib import Path
from unittest.mock import MagicMock, create_autospec

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from polygraphy.backend import trt as polygraphy

from convcheck.backends.tensorrt.support import declines
from support import graphs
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


def test_the_host_lends_no_cover_to_its_own_faults(cli):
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
    assert outcome.checks[spec]["regions"] == [{"engine": "tensorrt", "nodes": ["n0", "n1", "n2"]}]


def test_a_run_with_nothing_offloaded_is_inconclusive(cli):
    graphs.saved(graphs.model("(int32[8] x) => (int32[8] y) { y = BitwiseNot(x) }"), "m.onnx")
    outcome = cli("compare", "m.onnx", "--backends", "tensorrt:simulate")
    assert (outcome.status, outcome.statuses["tensorrt:simulate"]) == (3, "inconclusive")
    assert "nothing was offloaded" in outcome.out


def test_engines_are_built_through_polygraphys_real_signatures(monkeypatch):
    """Everything below those signatures is a stand-in: ONNX Runtime, reusing its buffers as TrtRunner does."""
    read = create_autospec(polygraphy.network_from_onnx_path, side_effect=lambda path, **_: onnx.load(path))
    compile_ = create_autospec(
        polygraphy.engine_from_network, side_effect=lambda network, config: MagicMock(proto=network)
    )
    configure, runner_class = create_autospec(polygraphy.CreateConfig), polygraphy.TrtRunner

    def start(network):
        runner, buffers, network = create_autospec(runner_class, instance=True), {}, network.proto
        runner.get_input_metadata.return_value = [value.name for value in network.graph.input]

        def infer(feed):
            runner.activate.assert_called_once()
            for name, result in plain(ir.from_proto(network), feed).items():
                buffers.setdefault(name, result)[...] = result
            return buffers

        runner.infer.side_effect = infer
        return runner

    stand_ins = {"network_from_onnx_path": read, "engine_from_network": compile_, "CreateConfig": configure}
    for name, stand_in in {**stand_ins, "TrtRunner": start}.items():
        monkeypatch.setattr(polygraphy, name, stand_in)
    graph, samples = graphs.graph(SPLIT, **SPLIT_WEIGHTS), [{"x": normal(1, 2, 8, 8, seed=seed)} for seed in range(2)]
    for got, inputs in zip(list(map(build_here("tensorrt", graph, samples[0]).run, samples)), samples, strict=True):
        np.testing.assert_array_equal(got["y"], plain(graph, inputs)["y"])
    assert [call.kwargs for call in read.call_args_list] == [{"strongly_typed": True}] * 2
    configure.assert_called_with(tf32=False)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_TENSORRT, reason="needs an NVIDIA GPU and TensorRT")
def test_real_engines(cli):
    outcome = cli("compare", graphs.saved(graphs.model(SPLIT, **SPLIT_WEIGHTS), "m.onnx"), "--backends", "tensorrt")
    assert outcome.statuses == {"graph": "pass", "tensorrt": "pass"}
    assert not outcome.checks["tensorrt"]["simulated"]
