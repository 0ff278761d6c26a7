"""Generated inputs, and the user's arrays."""

import re
from pathlib import Path

import numpy as np
import pytest

from convcheck.data.batching import Batching
from convcheck.data.domains import Domain, input_domains
from convcheck.data.fitting import Fitter
from convcheck.data.generator import generate
from convcheck.data.reading import Data, Target, reader_of
from convcheck.data.shapes import apply_inputs, candidates, parse_input
from convcheck.errors import UsageError
from convcheck.graph.model import input_specs
from convcheck.plugins import Description
from convcheck.tensors import TensorSpec
from support import graphs
from support.graphs import normal, plain


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("1x3x8x8", TensorSpec("", (1, 3, 8, 8))),
        ("ids:2x16:int64", TensorSpec("ids", (2, 16), "int64")),
        ("x:0:1x8", TensorSpec("x:0", (1, 8))),
        ("x:0:8:fp16", TensorSpec("x:0", (8,), "float16")),
        ("4:bool", TensorSpec("", (4,), "bool")),
        ("t:scalar", TensorSpec("t", ())),
    ],
)
def test_input_is_parsed_from_the_right(text, spec):
    assert parse_input(text) == spec


def first_candidate(inputs, *given, batch_size=None):
    narrowed = apply_inputs(inputs, [parse_input(text) for text in given])
    specs, _ = next(candidates(Description("", "", inputs), narrowed, batch_size, list))
    return [spec.shape for spec in specs]


def test_dynamic_sizes_are_above_one_and_agree_between_inputs():
    inputs = (TensorSpec("ids", ("batch", "length"), "int64"), TensorSpec("mask", (None, "length"), "int64"))
    assert first_candidate(inputs) == [(2, 16), (2, 16)]
    assert first_candidate(inputs, batch_size=5) == [(5, 16), (5, 16)]
    assert first_candidate(inputs, "ids:3x7") == [(3, 7), (3, 7)]


def test_generated_inputs_are_seeded_valid_and_not_trivial():
    text = """(int64[4, 50] ids, int32[4, 50] shifted, int64[4, 50] attention_mask,
               float[4, 50] x, float[4, 50] v) => (y) {
        flat = Reshape(ids, same)  a = Gather(table, flat)  moved = Add(shifted, two)  b = Gather(table, moved)
        m = Cast <to = 1> (attention_mask)  root = Sqrt(v)  y = Sum(a, b, m, x, root)
    }"""
    graph = graphs.graph(text, table=(9,), same=np.array([4, 50]), two=np.int32(2))
    sample, again, other, later = (
        generate(input_specs(graph), input_domains(graph), *n) for n in [(0, 0), (0, 0), (1, 0), (0, 1)]
    )
    assert all(np.array_equal(sample[name], again[name]) for name in sample)
    assert not np.array_equal(sample["x"], other["x"]) and not np.array_equal(sample["x"], later["x"])
    assert set(sample["ids"].flat) == set(range(9))
    assert set(sample["shifted"].flat) == set(range(7))
    mask = sample["attention_mask"]
    assert set(mask.flat) == {0, 1} and mask[:, 0].all() and (np.diff(mask) <= 0).all()
    assert sample["x"].min() < -1 and sample["x"].max() > 1
    assert np.isfinite(plain(graph, sample)["y"]).all()


def test_a_padding_mask_marks_the_end_of_each_row():
    mask = generate([TensorSpec("src_key_padding_mask", (3, 10), "bool")], {"x": Domain()}, 0, 0)[
        "src_key_padding_mask"
    ]
    assert mask[:, -1].any() and not mask[:, 0].any()


def read(data, *shapes, size=None, dtype="float32"):
    specs = [TensorSpec(name, shape, dtype) for name, shape in zip("xy", shapes, strict=False)]
    dataset = reader_of(Data(data))(Target(Fitter(specs, "float32", {}), Batching(size), lambda: specs[0]))
    return list(dataset.samples()), list(dataset.notes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("stored", "wanted", "size", "fed"),
    [
        ((4, 3), (4, 3), None, [(4, 3)]),
        ((4, 3), (2, 3), None, [(2, 3)] * 2),
        ((3, 3), ("n", 3), None, [(1, 3)] * 3),
        ((5, 3), ("n", 3), 2, [(2, 3), (2, 3), (1, 3)]),
        ((2, 4, 3), (4, 3), None, [(4, 3)] * 2),
        ((2, 3), None, None, [(1, 3)] * 2),
        ((3,), (), None, [()] * 3),
    ],
)
def test_rows_are_fed_in_batches(save, stored, wanted, size, fed):
    save("d.npz", x=(array := normal(*stored)))
    samples, _ = read("d.npz", wanted, size=size)
    assert [sample.inputs["x"].shape for sample in samples] == fed
    np.testing.assert_array_equal(np.concatenate([sample.inputs["x"].ravel() for sample in samples]), array.ravel())


def test_no_row_is_dropped_from_a_short_last_batch():
    np.savez("d.npz", x=(x := normal(5, 3)), labels=np.arange(5))
    samples, notes = read("d.npz", (2, 3))
    np.testing.assert_array_equal(samples[-1].inputs["x"], x[[4, 4]])
    assert [(s.name, s.labels.tolist()) for s in samples] == [
        ("d.npz[0:2]", [0, 1]),
        ("d.npz[2:4]", [2, 3]),
        ("d.npz[4]", [4]),
    ]
    assert "repeating" in notes[0]


def test_an_input_of_its_fixed_shape_goes_into_every_sample():
    np.savez("d.npz", y=normal(2), x=normal(3, 4))
    samples, _ = read("d.npz", (1, 4), (2,))
    assert [list(sample.inputs) for sample in samples] == [["x", "y"]] * 3


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(np.float64)])
def test_npy_in_other_orders_and_types(change):
    np.save("d.npy", change(x := normal(3, 4)))
    samples, _ = read("d.npy", (1, 4))
    np.testing.assert_array_equal(np.concatenate([sample.inputs["x"] for sample in samples]), x, strict=True)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        ((normal(2, 3), normal(2, 3)), 1),
        ({"y": normal(2, 3), "x": normal(2, 3)}, 1),
        ((normal(2, 3), normal(2, 3), np.arange(2)), 1),
        ([(normal(2, 3), normal(2, 3))] * 3, 3),
    ],
)
def test_arrays_in_memory_are_whole_samples(data, count):
    samples, _ = read(data, ("n", 3), ("n", 3))
    assert [[array.shape for array in sample.inputs.values()] for sample in samples] == [[(2, 3), (2, 3)]] * count


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"image": normal(1, 3), "y": normal(1, 3)}, "has the arrays 'image', 'y'; the model's inputs are 'x', 'y'"),
        ({"x": normal(8, 4), "y": normal(8, 3)}, "input 'x' in d.npz has shape (8, 4); the model wants (n, 3)"),
        ({"x": normal(4, 3), "y": normal(5, 3)}, "differ in length"),
        ({"x": normal(0, 3), "y": normal(0, 3)}, "no rows"),
        ({"x": np.full((1, 3), 1e60), "y": normal(1, 3)}, "cannot hold"),
        ({"x": np.array([[None] * 3]), "y": normal(1, 3)}, "pickled"),
        ({"x": np.array([["a"] * 3]), "y": normal(1, 3)}, "real numbers"),
    ],
)
def test_bad_arrays_are_named(arrays, words):
    np.savez("d.npz", **arrays)
    with pytest.raises(UsageError, match=re.escape(words)):
        read("d.npz", ("n", 3), ("n", 3))


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_a_file_cut_at_any_point_is_refused(suffix):
    (np.save if suffix == "npy" else np.savez)(path := f"d.{suffix}", normal(4, 3))
    whole = Path(path).read_bytes()
    for length in range(1, len(whole)):
        Path(path).write_bytes(whole[:length])
        with pytest.raises(UsageError, match=path):
            read(path, (1, 3))
