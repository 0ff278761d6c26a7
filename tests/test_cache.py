"""The cache saves work, and is never the cause of a wrong or failed run."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from convcheck.cache import Cache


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
