"""Damaged files, limits, full disks, and no network unasked."""

import contextlib
import errno
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from polygraphy.json import save_json
from safetensors.numpy import save_file

import convcheck
from convcheck import files
from convcheck.commands.suite_file import read_suite
from convcheck.config import read_config
from convcheck.data.batching import Batching
from convcheck.data.fitting import Fitter
from convcheck.data.reading import Data, Target, reader_of
from convcheck.graph.plan import read_plan
from convcheck.plugins import LoadOptions
from convcheck.sources.identify import identify
from convcheck.sources.loaded import LoadedSource
from convcheck.tensors import TensorSpec
from support import graphs

STORED = Path(__file__).with_name("stored")
X = graphs.normal(3, 6)


def read_data(path, shape=(1, 6)):
    spec = TensorSpec("x", shape, "float32")
    return list(
        reader_of(Data(path))(Target(Fitter((spec,), "float32", {}), Batching(None, 1), lambda: spec)).samples()
    )


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(name)


def images(damaged):
    write("images/labels.csv", "name,label\na.png,1\nb.jpg,0\n")
    for name in ("a.png", "b.jpg"):
        Image.fromarray(np.uint8(np.arange(192).reshape(8, 8, 3))).save(f"images/{name}")
    return Path("images", damaged), lambda _: read_data("images", (1, 3, 8, 8))


def msc():
    write("msc/x/batch_0.bin", X[0].tobytes())
    return write(
        "msc/msc_info.json", '{"num_datas": 1, "inputs": {"x": {"shape": [1, 6], "dtype": "float32"}}, "outputs": {}}'
    ), read_data


def recorded(pattern):
    from convcheck.data.recorded import write_recorded
    from convcheck.data.sample import Sample

    write_recorded(Path("rec"), iter([Sample({"x": X[:1]}, "first", None, {"y": X[:1]})]), "m", None, "torch", {})
    return next(Path("rec").glob(pattern)), lambda _: read_data("rec")


def render(path):
    convcheck.report(path, baseline=STORED / "report-1", out="pages")


READERS = {
    "npy": lambda: (np.save("x.npy", X) or Path("x.npy"), read_data),
    "npz": lambda: (np.savez_compressed("x.npz", x=X) or Path("x.npz"), read_data),
    "safetensors": lambda: (save_file({"x": X}, "x.safetensors") or Path("x.safetensors"), read_data),
    "polygraphy": lambda: (save_json([{"x": X[:1]}] * 2, "inputs.json") or Path("inputs.json"), read_data),
    "msc": msc,
    "recorded manifest": lambda: recorded("*.json"),
    "recorded sample": lambda: recorded("*/*.safetensors"),
    "labels": lambda: images("labels.csv"),
    "png": lambda: images("a.png"),
    "jpeg": lambda: images("b.jpg"),
    "config": lambda: (
        write("c.toml", 'atol = 1e-3\n[outputs.y]\nrtol = 0.1\n[images]\nresize = "8x8"\n'),
        read_config,
    ),
    "suite": lambda: (
        write("s.toml", 'samples = 2\n[[models]]\nmodel = "m.pt"\nbackends = ["relax"]\n'),
        lambda p: list(read_suite(p)),
    ),
    "plan": lambda: (write("plan.json", (STORED / "plan-1" / "plan.json").read_bytes()), read_plan),
    "report": lambda: (write("report.json", (STORED / "report-1" / "report.json").read_bytes()), render),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_file_is_read_or_refused_and_nothing_else(reader):
    (path, read), random = READERS[reader](), np.random.default_rng(0)
    whole, refusals = path.read_bytes(), 0
    read(path)
    for _ in range(25 if reader == "report" else 120):
        start, length = random.integers(len(whole)), random.choice([1, 1, 4, 40, len(whole)])
        filling = [b"", random.bytes(min(length, 40)), b"-1", b"9" * 22, b"null", b"[]"][random.integers(6)]
        path.write_bytes(whole[:start] + filling + whole[start + length :])
        try:
            read(path)
        except convcheck.UsageError:
            refusals += 1
    assert refusals


def test_an_archive_that_expands_beyond_all_use_is_refused(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_EXPANSION", 1 << 20)
    with zipfile.ZipFile("bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(8 << 20))
    np.savez_compressed("bomb.npz", x=np.zeros((1 << 19, 6), np.float32))
    for read in (lambda: LoadedSource(identify("bomb.pt", LoadOptions())), lambda: read_data("bomb.npz")):
        with pytest.raises(convcheck.UsageError, match="expands to"):
            read()


@pytest.mark.parametrize("size", [(12_000, 12_000), (1, 30_000_000)])
def test_an_image_beyond_the_limit_is_refused_before_it_is_decoded(size):
    Path("images").mkdir()
    Image.new("1", size).save("images/huge.png")
    with pytest.raises(convcheck.UsageError, match=r"huge.png.*the limit"):
        read_data("images", (1, 3, 8, 8))


def test_a_full_disk_leaves_the_earlier_report_whole(monkeypatch):
    report = convcheck.report(STORED / "report-1")
    report.save("out")
    before = {file.name: file.read_bytes() for file in Path("out").iterdir()}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(convcheck.UsageError, match="No space left"):
        report.save("out")
    assert {file.name: file.read_bytes() for file in Path("out").iterdir()} == before


def test_a_reader_never_meets_half_a_report_while_two_runs_write():
    report = convcheck.report(STORED / "report-1")
    report.save("out")
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(report.save, "out") for _ in range(10)]
        while not all(writer.done() for writer in writers):
            assert convcheck.report("out").checks == report.checks
    assert [writer.result() for writer in writers] == [None] * 10


def test_the_main_job_opens_no_connection_in_a_folder_with_any_name():
    watch = "import os, sys\nlog = os.path.abspath(os.environ['SEEN'])\n"
    watch += "events = ('socket.connect', 'socket.getaddrinfo', 'socket.sendto')\n"
    watch += "sys.addaudithook(lambda e, a: e in events and open(log, 'a').write(e))"
    write("watch/sitecustomize.py", watch)
    write("模型 and más/net.py", "import torch\ndef build(): return torch.nn.Linear(4, 2)")
    command = [
        "compare",
        "模型 and más/net.py:build",
        "--backends",
        "relax,openvino",
        "--out",
        "résultats 2",
        "--samples",
        "2",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path("watch").absolute()), "SEEN": "seen"}
    subprocess.run([sys.executable, "-m", "convcheck", *command], env=environment, check=True, capture_output=True)
    assert convcheck.report("résultats 2").passed
    with contextlib.suppress(FileNotFoundError):
        assert not Path("seen").read_text()
