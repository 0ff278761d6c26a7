"""Many models from one file."""

import json
from pathlib import Path

import pytest

from support import graphs
from support.command import UNRULY

SUITE = f"""
backends = ["onnxruntime"]
samples = 2
atol = 1e-4

[[models]]
model = "missing.onnx"

[[models]]
name = "../<b>"
model = "m.onnx"
backends = '"{UNRULY}":BadKernels'
locate = false

[[models]]
model = "m.onnx"
"""


def write(text=SUITE):
    Path("my suite").mkdir()
    graphs.saved(graphs.mlp(), "my suite/m.onnx")
    Path("my suite/suite.toml").write_text(text)
    return "my suite/suite.toml"


def test_it_goes_on_after_a_failure_and_resumes(cli):
    outcome = cli("suite", path := write())
    entries = json.loads(Path("convcheck-out/suite.json").read_text())["models"]
    assert (outcome.status, [entry["verdict"] for entry in entries]) == (1, ["incomplete", "fail", "pass"])
    page = Path("convcheck-out/index.html").read_text()
    assert "does not exist" in page and "<b>" not in page
    assert all(
        f'href="{e["folder"]}/report.html"' in page and Path("convcheck-out", e["folder"], "report.html").is_file()
        for e in entries[1:]
    )

    def stamps():
        return [Path("convcheck-out", entry["folder"], "report.json").stat().st_mtime_ns for entry in entries[1:]]

    before = stamps()
    Path(path).write_text(SUITE + "seed = 1\n")
    assert cli("suite", path, "--resume").status == 1
    assert [now == then for now, then in zip(stamps(), before, strict=True)] == [True, False]


def test_a_model_whose_checkpoint_cannot_be_resumed_starts_again(cli):
    path = write('[[models]]\nname = "m"\nmodel = "m.onnx"\nbackends = "onnxruntime"\nsamples = 2\natol = 1e-4\n')
    Path("convcheck-out/m").mkdir(parents=True)
    Path("convcheck-out/m/convcheck.resume").write_bytes(b"damaged")
    assert cli("suite", path, "--resume").status == 0
    assert [file.name for file in Path("convcheck-out").glob("*/*.resume")] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SUITE + "sample = 3", "line 17: 'sample' is not a setting. Did you mean 'samples'?"),
        (SUITE + 'samples = "many"', "line 17: 'samples' cannot be 'many'"),
        (SUITE + "trust_code = true", "not a setting"),
        (SUITE + "[[models]]\nseed = 1", "line 17: this entry needs model"),
        ("samples = 2", "[[models]]"),
        ("a b", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(cli, text, words):
    cli("suite", write(text)).assert_refused(words)
