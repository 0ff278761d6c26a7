"""Each form of data gives the same samples."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import convcheck
from support import graphs

X, LABELS = graphs.normal(12, 6), np.arange(12) % 3


def as_safetensors():
    safetensors.numpy.save_file({"x": X, "labels": LABELS}, "d.safetensors")
    return "d.safetensors"


def as_a_folder_of_samples():
    Path("d").mkdir()
    Path("d/README.txt").write_text("a stray")
    for row in range(12):
        np.savez(f"d/{row}.npz", x=X[row : row + 1].astype(np.float64), labels=LABELS[row : row + 1])
    return "d"


def as_a_folder_of_columns():
    Path("d").mkdir()
    np.save("d/x.npy", X), np.save("d/labels.npy", LABELS)
    return "d"


def as_a_function():
    as_a_folder_of_columns()
    Path("feed.py").write_text(
        "import numpy as np\ndef rows():\n    yield from zip(np.load('d/x.npy')[:, None], np.load('d/labels.npy'))\n"
    )
    return "feed.py:rows"


def as_a_loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS)), 5)


def as_tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(({"x": X}, LABELS)).batch(4)


@pytest.mark.parametrize(
    "form", [as_safetensors, as_a_folder_of_samples, as_a_folder_of_columns, as_a_function, as_a_loader, as_tf_data]
)
def test_every_row_arrives_once_in_order_with_its_label(form):
    seen = []

    def port(x):
        seen.append(x)
        return x

    check = convcheck.compare(lambda x: x, form(), against=port).checks[0]
    assert np.array_equal(np.concatenate(seen), X)
    assert (check.status, check.metrics["top1"]) == ("pass", (X.argmax(1) == LABELS).mean())


def test_a_fault_in_a_data_function_points_into_it():
    Path("bad.py").write_text("import numpy as np\ndef rows():\n    yield np.ones((1, 6))\n    raise KeyError('k')\n")
    with pytest.raises(convcheck.UsageError, match=r"bad.py:4 raised KeyError"):
        convcheck.compare(lambda x: x, "bad.py:rows", against=lambda x: x)


def test_sentences_of_different_lengths_run_on_every_backend():
    torch.manual_seed(0)
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), encoder).eval()
    sentences = (np.random.default_rng(n).integers(0, 50, (1, n), np.int32) for n in (5, 9, 5, 1))
    report = convcheck.compare(model, sentences, "relax,torch,onnxruntime,tensorrt:simulate")
    assert report.passed, report
    assert [check.samples for check in report.checks] == [4] * 5
    assert [shape.split(":")[1] for shape in report["relax"].shapes] == ["1x5", "1x9", "1x1"]
