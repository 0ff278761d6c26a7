"""Real models, through every backend."""

import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from studied import resnet

from support.boards import serving

pytestmark = pytest.mark.long

BACKENDS = "relax,torch,onnxruntime,tensorrt:simulate"


def assert_all_pass(outcome):
    assert outcome.status == 0, outcome.out
    assert list(outcome.statuses) == ["graph", *BACKENDS.split(",")]
    for check in outcome.checks.values():
        assert check["samples"] == 2
        assert [(output["rule"], output["z"] < 2) for output in check["outputs"]] == [("envelope", True)]


@pytest.mark.parametrize("form", ["pickle", "torchscript", "pt2"])
def test_resnet18(cli, form):
    model = torchvision.models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    with open("model.pt", "wb") as file:  # noqa: PTH123
        if form == "pickle":
            torch.save(model, file)
        elif form == "torchscript":
            torch.jit.save(torch.jit.script(model), file)
        else:
            torch.export.save(torch.export.export(model, (torch.randn(1, 3, 224, 224),)), file)
    outcome = cli("compare", "model.pt", "--backends", BACKENDS, "--samples", 2)
    assert_all_pass(outcome)
    assert outcome.report["inputs"] == ["x:1x3x224x224:float32"]


def test_resnet18_on_real_engines_and_devices(cli):
    torch.save(resnet(18), "model.pt")
    with serving(with_tracker=False) as direct, serving(with_tracker=True) as tracked:
        specs = ["openvino", "openvino:keep-off=MaxPool+ReduceMean", "relax:target=opencl", direct.spec, tracked.spec]
        outcome = cli("compare", "model.pt", "--backends", ",".join(specs), "--samples", 2)
    assert outcome.status == 0, outcome.out
    assert [len(outcome.checks[spec]["regions"]) for spec in specs[:2]] == [1, 3]


def test_minilm_on_openvino(cli):
    path, specs = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), ["openvino", "openvino:keep-off=Erf"]
    outcome = cli("compare", path, "--backends", ",".join(specs), "--samples", 2)
    assert outcome.status == 0, outcome.out
    assert [len(outcome.checks[spec]["regions"]) for spec in specs] == [1, 7]


def test_minilm(cli):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert_all_pass(cli("compare", path, "--backends", BACKENDS, "--samples", 2))
