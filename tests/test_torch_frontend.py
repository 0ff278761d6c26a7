"""Every form of a torch model gives the same reference, and a graph that matches it."""

import copy
import dataclasses
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from convcheck.cache import Cache
from convcheck.errors import UsageError
from convcheck.graph import storage
from convcheck.graph.model import input_specs, output_specs
from convcheck.graph.origin import origin_of
from convcheck.plugins import LoadOptions
from convcheck.sources.client import SourceClient
from convcheck.sources.identify import identify
from convcheck.sources.loaded import LoadedSource
from convcheck.sources.samples import SampleOptions, choose_samples
from convcheck.sources.translations import Translations
from convcheck.workers.pool import WorkerPool
from support.graphs import normal, plain

X = normal(2, 3, 8, 8)

MODEL_FILE = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 5))
"""


def network():
    """In training mode, with statistics that are not the default ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 5))
    model(torch.randn(4, 3, 8, 8))
    return model


def load(given, **options):
    return LoadedSource(identify(given, LoadOptions(**options)))


def graph_of(source, inputs):
    source.translate(inputs, Path("graph.onnx"))
    return storage.load(Path("graph.onnx"))


def save_program(model, path):
    with Path(path).open("wb") as file:
        torch.export.save(torch.export.export(model, (torch.from_numpy(X),)), file)


def save_trace(model, path):
    traced = torch.jit.trace(copy.deepcopy(model), torch.from_numpy(X), check_trace=False)
    traced.load_state_dict(model.state_dict())
    traced.save(path)


FORMS = {
    "pickled torch module": torch.save,
    "pickled torch module, parallel": lambda model, path: torch.save(nn.DataParallel(model), path),
    "torch checkpoint, entry 'net'": lambda model, path: torch.save(
        {"epoch": 3, "loss": nn.MSELoss(), "net": model}, path
    ),
    "TorchScript": lambda model, path: torch.jit.script(model).save(path),
    "TorchScript, traced": save_trace,
    "exported program": save_program,
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_formats_are_detected_by_content_and_models_put_in_eval_mode(form, training):
    FORMS[form](network().train(training), "model.onnx")
    source = load("model.onnx")
    description = source.describe()
    assert form.startswith(description.kind)
    assert any("training mode" in note for note in description.notes) == training
    expected, inputs = network().eval()(torch.from_numpy(X)).detach().numpy(), {description.inputs[0].name: X}
    np.testing.assert_allclose(source.run(inputs)["output"], expected, atol=1e-6)
    graph = graph_of(source, inputs)
    np.testing.assert_allclose(plain(graph, inputs)["output"], expected, atol=1e-5)
    assert "BatchNormalization" in [node.op_type for node in graph.graph]
    assert {"0.weight", "1.running_mean", "4.bias"} <= set(graph.graph.initializers)


WEIGHT_FILES = {
    "state_dict": torch.save,
    "safetensors": save_file,
    "before torch 1.6": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "checkpoint": lambda weights, path: torch.save({"step": 1, "state_dict": weights}, path),
    "from DataParallel": lambda weights, path: torch.save({f"module.{k}": v for k, v in weights.items()}, path),
}


@pytest.mark.parametrize("form", WEIGHT_FILES)
def test_weights_for_a_function(form):
    Path(name := f"net_{len(form)}_{form[0]}.py").write_text(MODEL_FILE)
    WEIGHT_FILES[form](network().state_dict(), "weights")
    got = load(f"{name}:build", weights=Path("weights")).run({"input": X})["output"]
    np.testing.assert_allclose(got, network().eval()(torch.from_numpy(X)).detach(), atol=1e-6)


def test_weights_for_torchvision_may_have_other_classes():
    model, x = torchvision.models.squeezenet1_1(num_classes=7).eval(), normal(1, 3, 64, 64)
    save_file(model.state_dict(), "weights")
    got = load("torchvision:squeezenet1_1", weights=Path("weights")).run({"x": x})["output"]
    np.testing.assert_allclose(got, model(torch.from_numpy(x)).detach(), atol=1e-6)


def test_weights_that_leave_a_layer_random_are_refused():
    Path("partial.py").write_text(MODEL_FILE)
    torch.save({name: w for name, w in network().state_dict().items() if name != "4.bias"}, "weights")
    with pytest.raises(UsageError, match=r"it lacks 4\.bias"):
        load("partial.py:build", weights=Path("weights"))


def test_an_untrained_torchvision_model_gives_outputs_that_respond():
    source = load("torchvision:mobilenet_v2")
    first, second = (source.run({"x": normal(1, 3, 224, 224, seed=seed)})["output"] for seed in range(2))
    assert np.abs(first - second).max() > 1e-2
    assert "random" in source.describe().notes[0]


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    total: torch.Tensor


class Nested(nn.Module):
    def forward(self, x, unused):
        return {"logits": x + 1, "x": x, "none": None, "aux": (x * 2, [{"deep": x - 1}], Pair(-x, -x), Result(x.sum()))}


class Scriptable(nn.Module):
    def forward(self, x, unused) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        return x + 1, {"b": x * 2, "a": x - 1}


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Nested, ["logits", "output.x", "aux.0", "aux.1.0.deep", "aux.2.low", "aux.2.high", "aux.3.total"]),
        (Scriptable, ["output.0", "output.1.b", "output.1.a"]),
        (lambda: torch.jit.script(Scriptable()), ["output.0", "output.1.b", "output.1.a"]),
        (
            lambda: torch.export.export(Scriptable(), (torch.ones(3), torch.ones(3))),
            ["output.0", "output.1.b", "output.1.a"],
        ),
    ],
)
def test_nested_outputs_get_the_same_names_in_the_reference_and_the_graph(make, names):
    source, inputs = load(make()), {"x": normal(3), "unused": normal(3)}
    reference, graph = source.run(inputs), graph_of(source, inputs)
    assert list(reference) == [spec.name for spec in output_specs(graph)] == names
    for name, got in plain(graph, inputs).items():
        np.testing.assert_allclose(got, reference[name], rtol=1e-6)


class Block(nn.Module):
    def forward(self, x):
        return nn.functional.softplus(x) + 1e-8


def test_origins_point_at_the_users_line_and_nothing_is_optimized_away():
    graph = graph_of(load(nn.Sequential(nn.Identity(), nn.Sequential(Block()))), {"input": normal(3)})
    origin = origin_of(next(node for node in graph.graph if node.op_type == "Add"))
    line = Block.forward.__code__.co_firstlineno + 1
    assert (origin.module, origin.source, origin.operator) == (
        "1.0",
        f"test_torch_frontend.py:{line}",
        "aten.add.Tensor",
    )


def test_an_exported_programs_dynamic_dimensions_stay_symbolic():
    program = torch.export.export(nn.Linear(3, 2), (torch.ones(4, 3),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, "m.pt2")
    rows, width = input_specs(graph_of(load("m.pt2"), {"input": normal(4, 3)}))[0].shape
    assert (type(rows), width) == (str, 3)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(x.mul_(2)) + self.calls


def test_a_live_model_and_its_inputs_are_left_as_found():
    model, x = Stateful(), normal(2, 3)
    before = copy.deepcopy(model.state_dict())
    source = load(model)
    np.testing.assert_array_equal(source.run({"x": x})["output"], source.run({"x": x})["output"])
    graph_of(source, {"x": x})
    assert model.training and model.norm.training
    torch.testing.assert_close(model.state_dict(), before)
    np.testing.assert_array_equal(x, normal(2, 3))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 4)

    def forward(self, ids, mask, scale=2.0):
        return self.table(ids) * mask[..., None] * scale


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Linear(6, 2)

    def forward(self, a, b):
        return self.left(a) + self.right(b)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Conv2d(4, 2, 3, groups=2), "input:1x4x224x224:float32"),
        (lambda: nn.Conv1d(2, 2, 3).double(), "input:1x2x128:float64"),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 35 * 35, 2)), "input:1x1x37x37:float32"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), "input:1x12:float32"),
        (lambda: nn.LSTM(5, 3, batch_first=True), "input:1x16x5:float32"),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(7, 2))), "input:1x7:float32"),
        (lambda: torch.jit.trace(nn.Conv2d(3, 2, 1), torch.ones(2, 3, 5, 9)), "input:2x3x5x9:float32"),
        (Tokens, "ids:1x16:int64 mask:1x16:int64"),
        (Towers, "a:1x4:float32 b:1x6:float32"),
    ],
)
def test_inputs_are_inferred_and_confirmed(make, expected):
    with WorkerPool(60) as pool:
        source = SourceClient(identify(make(), LoadOptions()), pool)
        first, dataset = choose_samples(SampleOptions(), source, Translations(source, pool.scratch, Cache(None)))
    assert next(iter(dataset.notes)).endswith(f"confirmed by running: {expected}")
    if "ids" in first.inputs:
        assert set(np.concatenate([sample.inputs["ids"][0] for sample in dataset.samples()])) == set(range(11))
