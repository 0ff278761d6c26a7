"""Data as other tools and people save it, and a machine that is out of room."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import convcheck
from convcheck import UsageError
from convcheck.data.labels import read_labels
from support import graphs
from support.command import CONVCHECK

X = graphs.normal(4, 6)
TANH = graphs.model("(float[N, 6] features) => (float[N, 6] y) { y = Tanh(features) }")


def check(data, model=TANH, port=np.tanh, **options):
    return convcheck.compare(model, data, against=lambda x: port(x), locate=False, atol=1e-5, **options)


def in_test_data_sets(y):
    for number, rows in enumerate((slice(0, 1), slice(1, 4))):
        Path(folder := f"data/test_data_set_{number}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(X[rows]), f"{folder}/input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(y[rows]), f"{folder}/output_0.pb")
    return "data"


def in_columns(y):
    Path("data").mkdir()
    np.save("data/input.npy", X)
    np.save("data/output.npy", y)
    return "data"


def in_numbered_pairs(y):
    Path("data").mkdir()
    for row in range(4):
        np.save(f"data/input_{row}.npy", X[row : row + 1])
        np.save(f"data/output_{row}.npy", y[row : row + 1])
    return "data"


def in_npz(y):
    np.savez("data.npz", x=X, expected=y)
    return "data.npz"


def in_pt(y):
    torch.save({"features": torch.tensor(X), "output": torch.tensor(y)}, "data.pt")
    return "data.pt"


@pytest.mark.parametrize("save", [in_test_data_sets, in_columns, in_numbered_pairs, in_npz, in_pt])
@pytest.mark.parametrize(("error", "verdict"), [(0, "pass"), (0.1, "fail")])
def test_outputs_that_are_saved_beside_the_inputs_are_the_reference(save, error, verdict):
    y = np.tanh(X)
    y[-1, -1] += error
    report = check(save(y))
    assert (report.verdict, report.reference[:6]) == (verdict, "stored")


def test_outputs_with_no_name_are_not_taken_for_labels():
    np.savez("data.npz", X, np.tanh(X) + 1)
    with pytest.raises(UsageError, match="save it as `expected`"):
        check("data.npz")


def test_the_test_split_of_a_keras_dataset():
    np.savez("data.npz", x_train=np.zeros((9, 6)), y_train=np.zeros(9), x_test=X, y_test=X.argmax(1))
    (result,) = check("data.npz").checks
    assert (result.samples, result.metrics["top1"]) == (4, 1.0)


def test_a_pt_file_that_holds_code_is_not_loaded():
    torch.save(torch.nn.Tanh(), "data.pt")
    with pytest.raises(UsageError, match="more than tensors"):
        check("data.pt")


def test_polygraphys_folders_with_every_tensor_marked():
    graphs.saved(graphs.mlp(), "m.onnx")
    flags = "--onnxrt --onnx-outputs mark all --iters 3 --save-inputs inputs --save-outputs outputs"
    subprocess.run([Path(sys.executable).with_name("polygraphy"), "run", "m.onnx", *flags.split()], check=True)
    report = convcheck.compare("m.onnx", "inputs", "onnxruntime")
    assert (report.verdict, report.reference, report.checks[0].samples) == ("pass", "stored outputs (outputs)", 3)
    assert "stored tensors inside the model were not compared: a, b" in report.notes


def test_a_zip_map_is_compared_by_class():
    def classifier(columns, classes):
        text = f"""(float[N, 6] x) => (seq(map(int64, float[])) p) {{
            s = Gather<axis = 1>(x, columns)  p = ai.onnx.ml.ZipMap<classlabels_int64s = {classes}>(s) }}"""
        return graphs.model(text, domains=', "ai.onnx.ml": 1', columns=np.array(columns))

    ports = [classifier([2, 0, 1], [9, 4, 7]), classifier([0, 1, 2], [9, 4, 7])]
    report = convcheck.compare(graphs.saved(classifier([0, 1, 2], [4, 7, 9]), "m.onnx"), X, against=ports, locate=False)
    assert [result.status for result in report.checks] == ["pass", "fail"]


def test_numbered_outputs_pair_with_those_of_a_keras_signature():
    source = graphs.model("(float[N, 6] x) => (float[N, 6] a, float[N, 6] b) { a = Tanh(x)  b = Neg(x) }")
    port = graphs.model(
        "(float[N, 6] x) => (float[N, 6] output_1, float[N, 6] output_0) { output_0 = Tanh(x) output_1 = Neg(x) }"
    )
    for number, (node, output) in enumerate(zip(source.graph.node, source.graph.output, strict=True)):
        node.output[0] = output.name = f"output.{number}"
    assert convcheck.compare(source, X, against=port, atol=1e-6).passed


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("a.png,ant\nb.png,bee\nc.png,cat\nd.png,cat\n", [1, 2]),
        ("id,label\na,ant\nb,bee\nc,cat\n", [1, 2]),
        ("file,label,superclass_id\nb.png,y,7\nc.png,x,7\n", [1, 0]),
        (f"file,label,mask\nb.png,3,{'1 2 ' * 50000}\nc.png,4,\n", [3, 4]),
    ],
    ids=["more images", "more stems", "a second class column", "a long cell"],
)
def test_label_files(text, indices):
    Path("labels.csv").write_text(text)
    assert read_labels(Path("labels.csv"), ["b.png", "c.png"]).indices == indices


def test_two_spellings_of_a_class_are_refused():
    Path("labels.csv").write_text("b.png,Cat\nc.png,cat\n")
    with pytest.raises(UsageError, match="'Cat' and 'cat'"):
        read_labels(Path("labels.csv"), ["b.png", "c.png"])


def test_a_mean_beside_images_is_no_sample():
    Path("images").mkdir()
    for number in range(3):
        Image.new("RGB", (4, 4), (80 * number, 9, 200)).save(f"images/{number}.png")
    model = graphs.model("(float[N, 3, 4, 4] x) => (float[N, 3, 4, 4] y) { y = Tanh(x) }")
    np.save("images/mean.npy", np.zeros((1, 3, 4, 4), np.float32))
    assert check("images", model).data == "3 images in images"
    Path("images/mean.npy").rename("images/other.npy")
    with pytest.raises(UsageError, match="both images and arrays"):
        check("images", model)


@pytest.mark.parametrize(
    "text", ["atol = " + "[" * 5000 + "]" * 5000, "[outputs" + ".a" * 5000 + "]"], ids=["lists", "keys"]
)
def test_a_deeply_nested_config(cli, text):
    Path("convcheck.toml").write_text(text)
    cli("compare", graphs.saved(TANH, "m.onnx")).assert_refused("nested too deeply")


def test_a_full_standard_output_gives_a_message_and_keeps_the_report():
    graphs.saved(TANH, "m.onnx")
    with Path("/dev/full").open("w") as full:
        command = [CONVCHECK, "compare", "m.onnx", "--against", "m.onnx", "--atol", "0", "--no-probe"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr, "No space left" in done.stderr) == (2, False, True), done
    assert convcheck.report("convcheck-out").passed


def test_an_input_that_is_too_large_for_the_memory(cli, monkeypatch):
    monkeypatch.setattr("convcheck.workers.memory.total_bytes", lambda: 1 << 30)
    cli("compare", graphs.saved(TANH, "m.onnx"), "--input", "20000000x6").assert_refused("memory", "smaller --input")


def test_the_next_run_clears_the_scratch_of_a_killed_one_and_not_of_a_live_one(tmp_path):
    Path("slow.py").write_text("import time\ndef build():\n    time.sleep(600)\n")
    graphs.saved(TANH, "m.onnx")
    environment = os.environ | {"TMPDIR": str(tmp_path)}

    def scratch_after_a_run():
        subprocess.run([CONVCHECK, "inspect", "m.onnx", "--backends", "onnx"], env=environment, check=True)
        return list(tmp_path.glob("convcheck-*/log"))

    with subprocess.Popen([CONVCHECK, "inspect", "slow.py:build"], env=environment) as slow:
        try:
            while slow.poll() is None and not list(tmp_path.glob("convcheck-*/log")):
                time.sleep(0.05)
            assert len(scratch_after_a_run()) == 1
        finally:
            slow.send_signal(signal.SIGKILL)
    assert scratch_after_a_run() == []


def test_windows_gets_a_clear_word(monkeypatch):
    monkeypatch.setattr("convcheck.workers.scratch.sys", type("System", (), {"platform": "win32"}))
    with pytest.raises(UsageError, match="WSL"):
        check(X)
