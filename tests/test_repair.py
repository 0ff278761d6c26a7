"""Plans: found, small, applied, and refused for another model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convcheck
from support import graphs
from support.command import UNRULY


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = Norm(), nn.MultiheadAttention(16, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        return x + self.mlp(x)


def test_an_overflowing_normalization_is_repaired_with_few_nodes_in_float32():
    torch.manual_seed(0)
    model, data = nn.Sequential(Block(), Block(), nn.LayerNorm(16)).eval(), list(400 * torch.randn(2, 1, 6, 16))
    repair = convcheck.repair(model, "torch:precision=fp16", data)
    assert repair.passed and repair.report.passed, repair.report
    assert {step.action for step in repair.plan.steps} == {"float32"}
    assert all(".norm" in what for step in repair.plan.steps for what in step.what)
    assert len(repair.plan.nodes("float32")) < 0.1 * sum(convcheck.inspect(model, "onnx", data=data).operators.values())


def test_a_plan_is_applied_by_compare_and_convert_and_refused_for_another_model(cli):
    text = '(float[1, 1, 7, 7] x) => (y) { a = Mul(x, w)  y = Resize <mode = "linear"> (a, "", s) }'
    graphs.saved(graphs.model(text, w=(7,), s=np.float32([1, 1, 1.5, 1.5])), "m.onnx")
    assert cli("repair", "m.onnx", "--backend", "relax", "--samples", 2, "--out", "mended").status == 0
    plan = json.loads(Path("mended/plan.json").read_text())
    assert (plan["version"], [(step["action"], step["nodes"]) for step in plan["steps"]]) == (1, [("rewrite", ["n1"])])
    outcome = cli("convert", "m.onnx", "--to", "relax", "--plan", "mended/plan.json", "--samples", 2)
    assert outcome.status == 0 and "plan: rewrite into equivalent operators: Resize 'n1'" in outcome.out
    cli("compare", "m.onnx", "--backends", "onnx", "--plan", "mended/plan.json").assert_refused("the backend 'relax'")
    graphs.saved(graphs.model(text, w=(7, 7), s=np.float32([1, 1, 1.5, 1.5])), "m.onnx")
    cli("compare", "m.onnx", "--plan", "mended/plan.json").assert_refused("another model")


@pytest.mark.parametrize(
    ("contents", "words"),
    [("{", "damaged"), ('{"format": "convcheck-plan", "version": 2}', "version 2"), ('{"version": 1}', "another kind")],
)
def test_a_bad_plan_is_refused(cli, contents, words):
    Path("plan.json").write_text(contents)
    cli("compare", graphs.saved(graphs.mlp(), "m.onnx"), "--plan", "plan.json").assert_refused(words)


def test_where_no_plan_helps_it_says_so(cli):
    outcome = cli(
        "repair", graphs.saved(graphs.mlp(), "m.onnx"), "--backend", f"{UNRULY}:DieLater:wrong", "--samples", 1
    )
    assert (outcome.status, Path("convcheck-out/plan.json").exists()) == (1, False)
    assert "No plan helps" in outcome.out


def test_a_tolerance_is_met_by_keeping_the_worst_nodes_in_float32():
    text = (
        "(float[8, 8] x) => (y) { a = Add(x, big)  b = Sub(a, big)  c = Tanh(b)  d = Neg(c)  e = Abs(d)  y = Sin(e) }"
    )
    repair = convcheck.repair(graphs.model(text, big=np.float32(500)), "torch:precision=fp16", atol=5e-3, samples=2)
    assert repair.passed and {"n0", "n1"} <= repair.plan.nodes("float32") < {f"n{n}" for n in range(6)}
