"""Datasets that bring their own reference: ours, Polygraphy's and TVM MSC's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

import convcheck
from support import graphs

X = [graphs.normal(1, 6, seed=n) for n in range(3)]
VERSION_1 = Path(__file__).with_name("stored") / "dataset-1"


@pytest.fixture
def model():
    return graphs.saved(graphs.mlp(), "m.onnx")


def outputs_of(scale=1):
    graph = graphs.finished(graphs.mlp())
    return [graphs.plain(graph, {"x": x})["y"] * np.float32(scale) for x in X]


def write_polygraphy(outputs):
    save_json([{"x": x} for x in X], "inputs.json")
    results = RunResults()
    results.append(("first", [IterationResult({"y": y}, runner_name="first") for y in outputs]))
    results.append(("second", [IterationResult({"y": -y}, runner_name="second") for y in outputs]))
    results.save("outputs.json")
    return "inputs.json"


def write_msc(outputs):
    for folder, arrays in (("msc/x", X), ("msc/y_0", outputs)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number, array in enumerate(arrays):
            array.tofile(f"{folder}/batch_{number}.bin")
    entries = {
        "inputs": {"x": {"shape": [1, 6], "dtype": "float32"}},
        "outputs": {"y:0": {"shape": [1, 3], "dtype": "float32", "save_name": "y_0"}},
    }
    Path("msc/datas_info.json").write_text(json.dumps({"num_datas": 3, **entries}))
    return "msc"


@pytest.mark.parametrize("write", [write_polygraphy, write_msc])
def test_stored_outputs_are_the_reference(model, write):
    report = convcheck.compare(model, write(outputs_of()), "onnxruntime")
    assert (report.passed, report["onnxruntime"].samples) == (True, 3)
    assert report.reference.startswith("stored outputs")
    report = convcheck.compare(model, write(outputs_of(1.001)), "onnxruntime")
    assert report["onnxruntime"].status == "fail"
    assert any("does not give the stored 'y'" in note for note in report.notes)


def test_damage_is_named_by_file_and_sample(model):
    write_msc(outputs_of()), write_polygraphy(outputs_of()[:2])
    Path("msc/x/batch_1.bin").write_bytes(b"1234")
    with pytest.raises(convcheck.UsageError, match=r"batch_1.bin, 'x' of sample 1, has 4 bytes"):
        convcheck.compare(model, "msc", against=model)
    with pytest.raises(convcheck.UsageError, match=r"outputs.json ends after 2 samples"):
        convcheck.compare(model, "inputs.json", against=model)


def test_a_save_name_cannot_leave_the_folder(model):
    info = Path(write_msc(outputs_of()), "datas_info.json")
    info.write_text(info.read_text().replace("y_0", "../elsewhere"))
    with pytest.raises(convcheck.UsageError, match="outside it"):
        convcheck.compare(model, "msc", against=model)


def test_a_recording_is_the_reference_and_tells_when_the_model_has_changed():
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 3).eval()
    recording = convcheck.record(model, [(x, np.int64([1])) for x in X], "rec")
    report = convcheck.compare(model, recording, against=model)
    assert (report.passed, report.checks[0].metrics["labelled"]) == (True, 3)
    assert not any("changed" in note for note in report.notes)
    model.bias.data += 0.01
    report = convcheck.compare(model, recording, against=model)
    assert report.verdict == "fail"
    assert any("the model has changed since" in note for note in report.notes)


def test_recording_replaces_only_an_earlier_recording_and_only_once_it_is_whole(model, cli):
    Path("rec").mkdir()
    Path("rec/thesis.txt").write_text("mine")
    assert cli("record", model, "--samples", 5, "--out", "rec").status == 0
    first = next(Path("rec").glob("samples-*"))
    (first / "notes.txt").write_text("mine too")
    with pytest.raises(convcheck.UsageError, match=r"data\[1\]"):
        convcheck.record(model, [X[0], X[1][:, :2]], "rec")
    assert len(list(Path("rec").glob("*/*.safetensors"))) == 5
    convcheck.record(model, X, "rec")
    assert len(list(Path("rec").glob("*/*.safetensors"))) == 3
    assert (Path("rec/thesis.txt").read_text(), (first / "notes.txt").read_text()) == ("mine", "mine too")


def test_a_damaged_or_newer_recording_is_refused(model):
    convcheck.record(model, X, "rec")
    file = next(Path("rec").glob("*/000001.safetensors"))
    file.write_bytes(file.read_bytes()[:-2] + b"ab")
    with pytest.raises(convcheck.UsageError, match=r"sample 1, is missing or damaged .*checksum"):
        convcheck.compare(model, "rec", against=model)
    manifest = Path("rec/convcheck-dataset.json")
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(convcheck.UsageError, match="format version 2"):
        convcheck.compare(model, "rec", against=model)


def test_a_dataset_of_version_1_opens_whole(model):
    report = convcheck.compare(model, VERSION_1, against=model)
    assert (report.passed, report.checks[0].samples, report.checks[0].metrics["labelled"]) == (True, 2, 2)
