"""A large model's `graph` check rests after 100 samples, while a backend that is built from the graph covers it."""

from pathlib import Path

import pytest

import convcheck
from support import graphs

SAMPLES = 106
LARGE = 1025
"""The number of columns that brings the weights just over 4 MiB."""
BACKENDS = """import os
from dataclasses import dataclass
from convcheck.backends.onnxruntime import OnnxRuntime
from convcheck.errors import Unsupported
from convcheck.plugins import Backend, Build

@dataclass(frozen=True)
class Faulty(Backend):
    wrong_at: int = -1
    dies_at: int = -1

    def build(self, graph):
        run = OnnxRuntime().build(graph).run

        def faulty(inputs):
            number = int(inputs["x"][0, 0])
            if number == self.dies_at:
                os._exit(7)
            error = 100 if number == self.wrong_at else 0
            return {"y": run(inputs)["y"] + error}

        return Build(faulty)

class HalfOnly(Backend):
    def build(self, graph):
        if not any(node.op_type == "Cast" for node in graph.graph):
            raise Unsupported("it has no float32 kernels")
        return OnnxRuntime().build(graph)
"""


def numbered_samples():
    """Each sample's first element is its number, counted from 1."""
    for number in range(1, SAMPLES + 1):
        x = graphs.normal(1, 1024, seed=number)
        x[0, 0] = number
        yield x


def compare(backends, columns=LARGE, atol=1):
    Path("faulty.py").write_text(BACKENDS)
    model = graphs.model("(float[1, 1024] x) => (y) { y = MatMul(x, w) }", w=(1024, columns))
    return convcheck.compare(graphs.saved(model, "m.onnx"), numbered_samples(), backends, atol=atol, locate=False)


def says_it_rested(check):
    return any("first 100 samples" in note for note in check.notes)


def test_it_rests_after_100_samples_and_the_report_says_so():
    report = compare("onnxruntime")
    assert report.passed
    assert (report["graph"].samples, report["onnxruntime"].samples) == (100, SAMPLES)
    assert says_it_rested(report["graph"]) and not says_it_rested(report["onnxruntime"])
    assert "first 100 samples" in " ".join(str(report).split())


@pytest.mark.parametrize("atol", [1, None], ids=["tolerance", "envelope"])
def test_it_wakes_for_a_sample_on_which_a_backend_looks_wrong(atol):
    graph, backend = compare("faulty.py:Faulty:wrong-at=103", atol=atol).checks
    assert (backend.status, backend.samples, backend.outputs[0].failed_samples) == ("fail", SAMPLES, 1)
    assert (graph.status, graph.samples) == ("pass", 101)
    assert says_it_rested(graph)


def test_it_runs_again_once_the_last_backend_has_stopped():
    graph, backend = compare("faulty.py:Faulty:dies-at=103").checks
    assert (backend.status, backend.samples) == ("crashed", 102)
    assert (graph.status, graph.samples) == ("pass", 100 + SAMPLES - 103)


def test_it_does_not_rest_for_a_model_of_4_mib():
    graph = compare("onnxruntime", columns=LARGE - 1)["graph"]
    assert graph.samples == SAMPLES and not says_it_rested(graph)


def test_it_does_not_rest_beside_a_backend_in_half_precision():
    graph, backend, fp32_twin = compare("faulty.py:HalfOnly:precision=fp16").checks
    assert fp32_twin.status == "unsupported"
    assert (graph.samples, backend.samples) == (SAMPLES, SAMPLES)
    assert not says_it_rested(graph)


@pytest.mark.long
def test_it_does_not_rest_beside_a_backend_that_is_not_built_from_the_graph():
    from torch import nn

    model = nn.Linear(1024, LARGE).eval()
    graph, backend = convcheck.compare(model, numbered_samples(), "relax:importer=torch", atol=1).checks
    assert (graph.samples, backend.samples) == (SAMPLES, SAMPLES)
    assert not says_it_rested(graph)
