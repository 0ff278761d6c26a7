"""Operators that real runtimes and exporters get silently wrong must fail, on the check that is at fault."""

from pathlib import Path

import numpy as np
import pytest

import convcheck
from support import graphs
from support.command import run_reproducer

MASK = np.where(np.eye(6) > 0, -np.inf, 0).astype(np.float32)

ONNX_DEFECTS = {
    "a fused normalization that broadcasts along the other axis": (
        "onnxruntime",
        """(float[6, 6] x) => (float[6, 6] y) {
            h = MatMul(x, w)
            mean = ReduceMean <keepdims = 0> (h, last)  centred = Sub(h, mean)  squares = Pow(centred, two)
            variance = ReduceMean <keepdims = 0> (squares, last)  safe = Add(variance, tiny)  spread = Sqrt(safe)
            normal = Div(centred, spread)  scaled = Mul(normal, gain)  shifted = Add(scaled, bias)  y = Tanh(shifted)
        }""",
        {
            "w": (6, 6),
            "last": np.array([-1]),
            "two": np.float32(2),
            "tiny": np.float32(1e-5),
            "gain": (6,),
            "bias": (6,),
        },
    ),
    "a transpose lost before a product with a vector": (
        "onnxruntime",
        "(float[6, 6] x) => (y) { h = Tanh(x)  t = Transpose <perm = [1, 0]> (h)  p = MatMul(t, v)  y = Tanh(p) }",
        {"v": (6,)},
    ),
    "a variance summed in float16": (
        "relax:pipeline=stock",
        """(float[1, 2, 48, 48] x) => (float[1, 2, 48, 48] y) {
            large = Mul(x, gain)  half = Cast <to = 10> (large)
            normal = InstanceNormalization(half, scale, bias)  y = Cast <to = 1> (normal)
        }""",
        {"gain": np.float32(40), "scale": np.array([1, 2], np.float16), "bias": np.array([0.1, -0.2], np.float16)},
    ),
    "IsInf ignoring detect_negative": (
        "relax",
        """(float[6, 6] x) => (float[6, 6] y) {
            masked = Add(x, mask)  huge = IsInf <detect_negative = 0> (masked)
            clean = Where(huge, one, masked)  y = Softmax(clean)
        }""",
        {"mask": MASK, "one": np.float32(1)},
    ),
    "LayerNormalization with a broadcast scale": (
        "relax",
        "(float[2, 6, 6] x) => (y) { n = LayerNormalization <axis = 1> (x, scale, bias)  y = Tanh(n) }",
        {"scale": (6,), "bias": (6,)},
    ),
    "Resize by a fractional scale": (
        "relax",
        '(float[1, 2, 7, 7] x) => (float[1, 2, 10, 10] y) { y = Resize <mode = "linear"> (x, "", scales) }',
        {"scales": np.array([1, 1, 1.5, 1.5], np.float32)},
    ),
    "ScatterElements with indices smaller than the data": (
        "relax",
        "(float[3, 4, 6] x) => (float[3, 4, 6] y) { y = ScatterElements <axis = 0> (x, places, updates) }",
        {"places": np.arange(8).reshape(1, 4, 2) % 3, "updates": (1, 4, 2)},
    ),
}

VERDICTS = dict(
    zip(
        ONNX_DEFECTS,
        [
            ({"ReduceMean", "Sub", "Pow", "Add", "Sqrt", "Div", "Mul"}, "unfuse"),
            ({"Transpose", "MatMul"}, "unfuse"),
            ({"InstanceNormalization"}, "float32"),
            ({"IsInf"}, "rewrite"),
            ({"LayerNormalization"}, "onnxruntime"),
            ({"Resize"}, "rewrite"),
            ({"ScatterElements"}, "rewrite"),
        ],
        strict=True,
    )
)

TORCH_DEFECTS = {
    "the exporter dropping divisor_override": ("relax", "F.avg_pool2d(x, 2, divisor_override=5)", "graph"),
    "TVM's importer dropping alpha": ("relax:importer=torch", "torch.add(x, x.tanh(), alpha=0.3)", None),
    "TVM's importer rounding nearest": ("relax:importer=torch", "F.interpolate(x, size=(10, 10))", None),
}

TORCH_MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Conv2d):
    def forward(self, x):
        x = super().forward(x)
        return {}

def build():
    torch.manual_seed(1)
    return Net(2, 3, 1).eval()
"""


@pytest.mark.long
@pytest.mark.parametrize("defect", ONNX_DEFECTS)
def test_a_runtime_defect_is_caught_located_reproduced_and_repaired(cli, defect):
    backend, text, weights = ONNX_DEFECTS[defect]
    graphs.saved(graphs.model(text, **weights), "model.onnx")
    outcome = cli("compare", "model.onnx", "--backends", backend, "--samples", 2)
    assert (outcome.status, outcome.statuses) == (1, {"graph": "pass", backend: "fail"})
    assert outcome.checks[backend]["outputs"][0]["rule"] == "envelope"
    (culprit,) = outcome.checks[backend]["culprits"]
    at_fault, remedy = VERDICTS[defect]
    assert set(culprit["ops"]) & at_fault and len(set(culprit["ops"]) - at_fault) <= 2
    assert run_reproducer(culprit["reproducer"]) == 1
    repair = convcheck.repair("model.onnx", backend, samples=2)
    assert [step.action for step in repair.plan.steps] == [remedy] and repair.report.passed


@pytest.mark.long
@pytest.mark.parametrize("defect", TORCH_DEFECTS)
def test_an_exporter_or_importer_defect_fails_its_own_check(cli, defect):
    backend, expression, failing = TORCH_DEFECTS[defect]
    Path("model.py").write_text(TORCH_MODEL.format(expression))
    np.savez("inputs.npz", x=graphs.normal(1, 2, 7, 7))
    outcome = cli("compare", "model.py:build", "--data", "inputs.npz", "--backends", backend)
    assert (outcome.status, outcome.statuses) == (1, {"graph": "fail" if failing else "pass", backend: "fail"})
    assert ("inherits a wrong translation" in outcome.out) == bool(failing)
    (culprit,) = outcome.checks[failing or backend]["culprits"]
    assert (culprit["source"], culprit["stage"]) == ("model.py:9", "translation" if failing else "backend")
    assert not (failing and outcome.checks[backend]["culprits"])
    assert run_reproducer(culprit["reproducer"]) == 1


def test_the_default_pipeline_sums_float16_in_float32_and_says_so(cli):
    _, text, weights = ONNX_DEFECTS["a variance summed in float16"]
    graphs.saved(graphs.model(text, **weights), "model.onnx")
    outcome = cli("compare", "model.onnx", "--samples", 2)
    assert outcome.statuses == {"graph": "pass", "relax": "pass", "torch": "pass"}
    assert "accumulate in float32" in outcome.out
