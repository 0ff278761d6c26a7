"""Gates on the loss, which any check can be given."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import convcheck
from convcheck.data.sample import Sample
from convcheck.errors import UsageError
from convcheck.judge.loss import Gates, LossMeter
from convcheck.judge.task import Accuracy, Task
from support import graphs
from support.graphs import normal

SCORES = 3 * normal(200, 10)
NOISY = SCORES + 0.3 * normal(200, 10, seed=1)


def measured(reference, got, **gates):
    meter = LossMeter(Gates(**gates))
    for rows in np.array_split(np.arange(len(reference)), 3):
        meter.add({"y": reference[rows]}, {"y": got[rows]})
    return meter


def test_the_figures_are_those_of_all_samples_together():
    loss = measured(SCORES, NOISY).loss(Accuracy(Task()))
    assert loss.snr_db == pytest.approx(20 * math.log10(np.linalg.norm(SCORES) / np.linalg.norm(NOISY - SCORES)))
    assert loss.cosine == pytest.approx(np.vdot(SCORES, NOISY) / np.linalg.norm(SCORES) / np.linalg.norm(NOISY))
    assert loss.agreement == (SCORES.argmax(1) == NOISY.argmax(1)).mean()
    p, q = special.softmax(SCORES, 1), special.softmax(NOISY, 1)
    assert loss.kl == pytest.approx(stats.entropy(p, q, axis=1).mean(), rel=1e-4)
    assert measured(p, q).loss(Accuracy(Task())).kl == pytest.approx(loss.kl, rel=1e-3), (
        "probabilities are used as such"
    )


@pytest.mark.parametrize(
    ("gate", "met", "missed"),
    [("min_snr", 19, 21), ("min_cosine", 0.99, 0.999), ("min_agreement", 0.8, 0.99), ("max_kl", 0.1, 0.001)],
)
def test_each_gate_fails_only_beyond_its_limit_and_nan_meets_none(gate, met, missed):
    assert measured(SCORES, NOISY, **{gate: met}).faults() == []
    assert len(measured(SCORES, NOISY, **{gate: missed}).faults()) == 1
    assert len(measured(SCORES, np.where(SCORES > 0, np.nan, SCORES), **{gate: met}).faults()) == 1


def test_zeros_meet_no_gate():
    assert len(measured(SCORES, 0 * SCORES, min_snr=1, min_cosine=0.1).faults()) == 2
    assert len(measured(0 * SCORES, SCORES, min_snr=1, min_cosine=0.1).faults()) == 2


def test_the_classes_of_a_segmentation_are_its_channels():
    scores = normal(3, 4, 8, 8)
    moved = scores + normal(3, 1, 8, 8, seed=1)
    assert measured(scores, moved, min_agreement=1).faults() == []
    assert measured(scores.transpose(0, 2, 3, 1), moved.transpose(0, 2, 3, 1), min_agreement=1).faults() == []


def test_a_gate_that_no_output_can_meet_is_refused():
    with pytest.raises(UsageError, match="Leave --max-kl out"):
        measured(SCORES[:, :1], NOISY[:, :1], max_kl=1)


def test_the_interval_of_the_accuracy_drop_holds_the_true_drop_in_95_percent():
    random = np.random.default_rng(0)
    held = 0
    for _ in range(400):
        kinds = random.choice(4, 300, p=[0.8, 0.05, 0.02, 0.13])
        accuracy = Accuracy(Task())
        reference, got = ({"y": np.isin(kinds, right).astype(np.int64)} for right in ((0, 1), (0, 2)))
        accuracy.add(Sample({}, "", np.ones(300)), reference, got)
        _, (low, high) = accuracy.drop()
        held += low <= 0.03 <= high
    assert 0.92 < held / 400 < 0.985


def test_gates_come_from_flags_and_the_config_and_add_to_the_envelope(cli):
    model = graphs.saved(graphs.mlp(batch="4"), "m.onnx")
    arguments = ("compare", model, "--backends", "torch:precision=fp16", "--samples", 2, "--no-probe")
    Path("convcheck.toml").write_text('min_snr = 100\nmin_agreement = "50%"\n')
    done = cli(*arguments)
    assert done.status == 1
    assert "torch:precision=fp16: output 'y' has an SNR of" in done.out
    assert cli(*arguments, "--min-snr", 40).status == 0


def test_a_gate_does_not_excuse_a_float_ports_fault():
    run = graphs.build_here("onnx", graphs.finished(graphs.mlp()), {"x": normal(1, 6)}).run
    report = convcheck.compare(graphs.mlp(), against=lambda x: run({"x": x})["y"] * np.float32(1.001), min_snr=20)
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    "flag", [("--min-cosine", "2"), ("--min-agreement", "99"), ("--max-kl", "-1"), ("--min-snr", "nan")]
)
def test_a_limit_that_makes_no_sense_is_refused(cli, flag):
    done = cli("compare", graphs.saved(graphs.mlp(), "m.onnx"), *flag)
    assert done.status == 2
    assert f"{flag[0]} cannot be" in done.err
