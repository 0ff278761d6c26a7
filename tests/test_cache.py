"""The cache saves work, and is never the cause of a wrong or failed run."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from convcheck.cache import Cache
from support import graphs
from support.command import CONVCHECK


def entries():
    return {entry.name: entry.stat().st_ino for entry in Path(os.environ["CONVCHECK_CACHE"], "entries").iterdir()}


def test_a_second_run_reuses_all_a_damaged_entry_is_rebuilt_and_a_changed_model_gets_its_own(cli):
    def figures():
        outcome = cli("compare", "model.pt", "--backends", "relax", "--samples", 2)
        assert outcome.status == 0, outcome.out
        return outcome.checks["relax"]["outputs"]

    torch.save(nn.Linear(80, 80), "model.pt")
    first, kept = figures(), entries()
    assert len(kept) == 4  # the graph, the module and two envelopes
    assert (figures(), entries()) == (first, kept)

    for file in Path(os.environ["CONVCHECK_CACHE"]).glob("entries/*/*"):
        if file.suffix in (".bin", ".data", ".pickle"):
            file.write_bytes(bytes(file.stat().st_size))
    assert (figures(), entries().keys()) == (first, kept.keys())

    before = Path("model.pt").stat()
    torch.save(nn.Linear(80, 80), "model.pt")
    os.utime("model.pt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert figures() != first and len(entries()) == 8


def test_runs_share_it_and_its_size_is_capped(tmp_path):
    cache = Cache(tmp_path / "entries", 5000)

    def use(number):
        (folder := tmp_path / str(number)).mkdir()
        key, file = f"key{number % 9}", folder / "file"
        if cache.fetch(key, folder):
            assert file.read_text() == key * 250
        file.write_text(key * 250)
        cache.store(key, [file])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(200)))
    use(200)
    assert 0 < sum(file.stat().st_size for file in cache.root.glob("key*/file")) <= 5000


def test_a_cache_that_cannot_be_written_costs_nothing_but_time(tmp_path):
    Path("file").write_text("x")
    cache = Cache(tmp_path / "file" / "entries", 5000)
    cache.store("key", [Path("file")])
    assert not cache.fetch("key", tmp_path)


PLUG_IN = """from dataclasses import dataclass
from convcheck.plugins import Backend, Build
from .kernels import GAIN

@dataclass(frozen=True)
class Cached(Backend):
    def cache_key(self):
        return "any CPU"
    def build(self, graph):
        return Build(lambda inputs: {"y": -GAIN * inputs["x"]})
    def keep(self, graph, folder):
        (folder / "gain").write_text(str(GAIN))
        return self.build(graph)
    def restore(self, folder):
        gain = int((folder / "gain").read_text())
        return Build(lambda inputs: {"y": -gain * inputs["x"]})
"""


def test_a_change_in_a_third_partys_backend_is_built_anew():
    for name, text in {
        "site/vendor/__init__.py": PLUG_IN,
        "site/vendor-1.dist-info/METADATA": "Name: vendor\nVersion: 1\n",
        "site/vendor-1.dist-info/entry_points.txt": "[convcheck.backends]\nvendor = vendor:Cached\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    graphs.saved(graphs.model("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"), "m.onnx")

    def status_with(gain):
        Path("site/vendor/kernels.py").write_text(f"GAIN = {gain}")
        command = [CONVCHECK, "compare", "m.onnx", "--backends", "vendor", "--atol", "0", "--no-locate"]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True).returncode

    assert (status_with(1), status_with(20)) == (0, 1)


def test_a_cache_with_room_is_listed_once_and_still_keeps_to_its_limit(tmp_path, monkeypatch):
    listings = []
    entries = Cache._entries
    monkeypatch.setattr(Cache, "_entries", lambda self: listings.append(self) or entries(self))
    cache = Cache(tmp_path / "cache", 200_000)
    file = tmp_path / "file"
    file.write_bytes(bytes(1000))
    for number in range(300):
        cache.store(str(number), [file])
        assert number > 10 or len(listings) == 1
    assert 150_000 < sum(one.stat().st_size for one in cache.root.rglob("file")) <= 200_000
