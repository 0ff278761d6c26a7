"""Models that take dicts, keywords and arguments that are no tensors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convcheck

A, B = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0))


class TakesDict(nn.Module):
    def forward(self, batch):
        return batch["a"].tanh() - batch["b"]


class TakesSettings(nn.Module):
    def forward(self, x, mode, dim: int = 0, *, doubles=False, extra=None):
        y = {"soft": x.softmax(dim), "hard": x.relu()}[mode]
        y = 2 * y if doubles is True else y
        return y if extra is None else y + extra["bias"]


@pytest.mark.parametrize("data", [{"a": A, "b": B}, {"batch": {"a": A, "b": B}}, ({"a": A, "b": B},)])
def test_a_dict(data):
    ports = [lambda batch: np.tanh(batch["a"]) - batch["b"], lambda batch: np.tanh(batch["b"]) - batch["a"]]
    report = convcheck.compare(TakesDict(), data, against=ports, locate=False)
    assert [check.status for check in report.checks] == ["pass", "fail"]


def test_a_dict_for_a_model_file(cli):
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, batch):\n"
        "        return batch['a'].tanh() - batch['b']\ndef build():\n    return Net()\n"
    )
    np.savez("x.npz", a=A, b=B)
    assert cli("compare", "net.py:build", "--backends", "onnxruntime", "--data", "x.npz").status == 0
    inputs = ("--input", "batch.a:2x3", "--input", "batch.b:2x3")
    assert cli("compare", "net.py:build", "--backends", "onnxruntime", *inputs, "--no-probe").status == 0


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ((A, "soft", 1), A.softmax(1)),
        ({"x": A, "mode": "hard", "doubles": True, "extra": {"bias": B}}, 2 * A.relu() + B),
    ],
)
def test_arguments_that_are_no_tensors(data, expected):
    report = convcheck.compare(TakesSettings(), data, "onnxruntime", lambda **_: expected.numpy(), locate=False)
    assert report.passed, report


def test_a_callable_gets_torch_tensors_only_if_it_needs_them():
    layer = nn.Linear(3, 4)
    seen = []

    def on_arrays(x):
        seen.append(type(x))
        return x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()

    assert convcheck.compare(layer, A, against=[on_arrays, lambda x: layer(x)]).passed
    assert set(seen) == {np.ndarray}


def test_strings_may_vary_only_if_the_model_does_not_take_them():
    named = [{"input": A, "file": "a.png"}, {"input": B, "file": "b.png"}]
    assert convcheck.compare(nn.Tanh(), named, against=lambda x: np.tanh(x), atol=1e-6).passed
    with pytest.raises(convcheck.UsageError, match="other strings"):
        convcheck.compare(TakesSettings(), [(A, "hard"), (B, "soft")], against=lambda x: x.clip(0), atol=1e-6)
