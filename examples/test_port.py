"""Checking a port in a pytest suite. Run it with: pytest examples/test_port.py"""

import numpy as np
import pytest
import torch

import convcheck
from convcheck.tensors import Array


@pytest.fixture
def model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh()).eval()


def test_the_numpy_port(model: torch.nn.Module) -> None:
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())

    def port(x: Array) -> Array:
        return np.asarray(np.tanh(x @ weight.T + bias))

    convcheck.assert_equivalent(model, port)


@pytest.mark.parametrize("backend", ["relax", "onnxruntime:precision=fp16"])
def test_a_backend(model: torch.nn.Module, backend: str) -> None:
    report = convcheck.compare(model, backends=backend)
    assert report.passed, report
