"""`compare` and `assert_equivalent` on live models and ports."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convcheck
from support.graphs import normal
from support.signatures import parameters_of


def layer():
    torch.manual_seed(0)
    return nn.Linear(5, 3)


def port(x):
    return x @ layer().weight.detach().numpy().T + layer().bias.detach().numpy()


def test_a_live_model_against_backends_and_ports(capfd):
    def scribbles(x):
        y = port(x)
        x[:] = 0
        return y

    def raises(x):
        raise KeyError("weight")

    data = [normal(2, 5, seed=seed) for seed in range(3)]
    report = convcheck.compare(
        layer(), data, backends=["relax"], against=[scribbles, port, raises, lambda x: port(x) * 1.001]
    )
    statuses = {check.name: check.status for check in report.checks}
    assert statuses == {
        "graph": "pass",
        "relax": "pass",
        "scribbles": "pass",
        "port": "pass",
        "raises": "crashed",
        "<lambda>": "fail",
    }
    assert (report.passed, report.reference) == (False, "torch")
    assert report["relax"].outputs[0].max_abs < 1e-6
    assert report["<lambda>"].outputs[0].max_rel == pytest.approx(1e-3, rel=1e-2)
    np.testing.assert_array_equal(data[0], normal(2, 5))
    assert capfd.readouterr() == ("", "")
    assert list(Path().iterdir()) == []
    report.save("out")
    assert {path.suffix for path in Path("out").iterdir()} == {".log", ".html", ".json", ".md", ".xml"}
    assert json.loads(Path("out/report.json").read_text())["verdict"] == "fail"
    with pytest.raises(KeyError, match="there are: graph"):
        report["torch"]


def test_assert_equivalent():
    report = convcheck.assert_equivalent(layer(), port, torch.from_numpy(normal(4, 5)))
    assert [check.name for check in report.checks] == ["port"]
    with pytest.raises(AssertionError, match=r"(?s)max abs.*differs by up to 0\.001"):
        convcheck.assert_equivalent(layer(), lambda x: port(x) + np.float32(1e-3), normal(4, 5))


def test_assert_equivalent_does_not_take_a_check_that_proves_nothing():
    with pytest.raises(AssertionError, match="proved nothing"):
        convcheck.assert_equivalent(nn.ReLU(), lambda x: x * 0, -np.ones((2, 3), np.float32))


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.histogram(x, 4).hist + torch.special.bessel_j0(x).sum()


def test_the_exporters_trouble_stops_the_backends_and_never_the_users_port(capfd):
    same = lambda x: Unexportable()(torch.from_numpy(x))  # noqa: E731
    report = convcheck.compare(Unexportable(), normal(9), backends="onnxruntime", against=same)
    assert [check.status for check in report.checks] == ["unsupported", "unsupported", "pass"]
    assert re.search(r"cannot export.*histogram.*test_library.py:\d+.*bessel_j0", report["graph"].message)
    assert "scale-relative default" in report["<lambda>"].notes[0]
    assert capfd.readouterr() == ("", "")


def test_a_function_with_example_inputs():
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, parts, times, shift):\n"
        "        return (parts['a'] * times + parts['b']).roll(shift, 0)\n"
        "def build():\n"
        "    return Net(), ({'a': torch.ones(3, 2), 'b': torch.zeros(2)}, torch.tensor(2.0), 1)\n"
    )
    report = convcheck.compare("net.py:build", backends="onnxruntime")
    assert report.passed
    assert report.inputs == ("parts.a:3x2:float32", "parts.b:2:float32", "times:scalar:float32")


def test_assert_equivalent_declares_every_keyword_of_compare():
    functions = (convcheck.compare, convcheck.assert_equivalent)
    of_compare, of_assertion = ({name for name, _, _ in parameters_of(function)} for function in functions)
    assert of_compare - {"against"} == of_assertion - {"port"}
