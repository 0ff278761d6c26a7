"""`torch.compile`, AOTInductor packages, and ONNX Runtime's providers."""

from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import convcheck
from support import graphs

# An operator whose decomposition for the compiler is wrong.
MISCOMPILED = """import torch
from torch._inductor.decomposition import register_decomposition

from convcheck.backends.inductor import Inductor


class Wrong(Inductor):
    def require(self):
        register_decomposition([torch.ops.aten.atan.default])(lambda x: x.tanh())
"""
NET = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        y = x.exp()
        y = y.atan()
        return y * 2
def build():
    return Net(), (torch.randn(2, 5),)
"""


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x):
        y = self.layer(x).relu()
        torch._dynamo.graph_break()
        return y.sum(1)


def test_inductor_compiles_the_module_itself_with_its_graph_breaks():
    check = convcheck.compare(Breaks(), torch.randn(2, 5), "inductor")["inductor"]
    assert check.passed and "in 2 graphs" in check.notes[0], check


@pytest.mark.long
def test_a_fault_of_inductor_is_located_by_parts(cli):
    Path("wrong.py").write_text(MISCOMPILED)
    Path("net.py").write_text(NET)
    outcome = cli("compare", "net.py:build", "--backends", "wrong.py:Wrong", "--no-probe")
    (culprit,) = outcome.checks["wrong.py:Wrong"]["culprits"]
    assert (culprit["ops"], culprit["source"]) == (["aten.atan.default"], "net.py:5")


@pytest.mark.long
def test_an_aot_inductor_package_is_a_port(cli):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 3), nn.Tanh()).eval(), torch.randn(2, 5)
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path="port.pt2")
    torch.save(model, "right.pt")
    torch.save(model.append(nn.Softmax(1)), "wrong.pt")
    options = ("--against", "port.pt2", "--input", "2x5")
    cli("compare", "right.pt", *options).assert_refused("--trust-code")
    assert cli("compare", "right.pt", *options, "--trust-code").status == 0
    wrong = cli("compare", "wrong.pt", *options, "--trust-code")
    assert (wrong.status, "lacks a softmax" in wrong.out) == (1, True)
    other_shape = cli("compare", "right.pt", "--against", "port.pt2", "--input", "7x5", "--trust-code")
    assert other_shape.statuses == {"port.pt2": "crashed"}


def test_a_provider_that_is_missing_or_takes_no_node_does_not_pass(cli):
    """Azure's provider has no kernels, and contacts nothing unless a model has its own operators."""
    assert "AzureExecutionProvider" in onnxruntime.get_available_providers()
    specs = ["onnxruntime:provider=CPUExecutionProvider", "onnxruntime:provider=azure", "onnxruntime:provider=qnn"]
    outcome = cli("compare", graphs.saved(graphs.mlp(), "m.onnx"), "--backends", ",".join(specs))
    assert [outcome.statuses[spec] for spec in specs] == ["pass", "inconclusive", "unavailable"]
    assert "3 nodes fell back to the CPU: MatMul 'n0', Tanh 'n1', MatMul 'n2'" in outcome.checks[specs[1]]["notes"]
    misspelt = cli("compare", "m.onnx", "--backends", "onnxruntime:provider=cdua")
    assert (misspelt.status, "Did you mean 'cuda'" in misspelt.err) == (2, True)
