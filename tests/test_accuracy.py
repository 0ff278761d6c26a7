"""Top-1 and top-5 against labels."""

import copy

import numpy as np
import pytest
import torch
from studied import digits, digits_classifier

import convcheck


@pytest.fixture(scope="module")
def model():
    return digits_classifier()


def plain_loop(model, images, labels, top=1):
    with torch.no_grad():
        guesses = [model(torch.from_numpy(image[None]))[0].topk(top).indices for image in images]
    return sum(int(label) in guess for guess, label in zip(guesses, labels, strict=True)) / len(labels)


def test_accuracy_on_digits_is_that_of_a_plain_loop(model, cli):
    images, labels = digits(held_out=True)
    np.savez("digits.npz", input=images, labels=labels)
    torch.save(model, "digits.pt")
    outcome = cli("compare", "digits.pt", "--data", "digits.npz", "--backends", "torch:precision=fp16,relax")
    assert outcome.status == 0, outcome.out
    top1, top5 = (plain_loop(model, images, labels, top) for top in (1, 5))
    assert 0.9 < top1 < 1
    assert outcome.report["reference_metrics"] == {"top1": top1, "top5": top5}
    for name in ("torch", "relax"):
        assert (outcome.checks[name]["metrics"]["top1"], outcome.checks[name]["metrics"]["top5"]) == (top1, top5)
    in_half = plain_loop(copy.deepcopy(model).half(), images.astype(np.float16), labels)
    assert outcome.checks["torch:precision=fp16"]["metrics"]["top1"] == in_half
    assert f"{top1:.2%}" in outcome.out


def test_changed_predictions_are_listed_and_a_drop_can_fail_a_loose_tolerance():
    scores, labels = np.eye(10, dtype=np.float32), np.arange(10)

    def swapping(x):
        return x[:, [1, 0, *range(2, 10)]]

    def check(limit):
        arguments = {"against": swapping, "atol": 2, "batch_size": 4, "max_accuracy_drop": limit}
        return convcheck.compare(lambda x: x, (scores, labels), **arguments).checks[0]

    assert check("20%").status == "pass"
    failed = check(0.19)
    assert failed.message == "top-1 accuracy drops from 100.00% to 80.00%, by more than the allowed 19.00%"
    assert [(c.sample, c.row, c.label, c.got) for c in failed.changed] == [
        ("data[0:4]", 0, 0, 1),
        ("data[0:4]", 1, 1, 0),
    ]


def test_a_limit_on_accuracy_never_passes_for_lack_of_labels():
    with pytest.raises(convcheck.UsageError, match="needs labels"):
        convcheck.compare(lambda x: x, np.eye(3, dtype=np.float32), against=lambda x: x, max_accuracy_drop=0.1)
    with pytest.raises(convcheck.UsageError, match="has the label 3, and output 'output' has 3 classes"):
        data = (np.eye(3, dtype=np.float32), np.int64([1, 2, 3]))
        convcheck.compare(lambda x: x, data, against=lambda x: x, max_accuracy_drop=0.1)
