"""convcheck.toml, and the figures that tell what to write in it."""

from pathlib import Path

import numpy as np
import pytest

import convcheck
from convcheck.config import read_config
from support import graphs

TWO = "(float[4, 5] x) => (float[4, 5] a, float[4, 5] b) { a = Tanh(x) b = Exp(x) }"
CLEAN = 'atol = 1e-3\n\n[outputs.aux.0]\nrtol = 0.5\n\n[task]\nmax_accuracy_drop = "1%"\n'


def port(x):
    return {"a": np.tanh(x) + np.float32(0.01), "b": np.exp(x)}


def test_a_tolerance_for_one_output_leaves_the_others_to_the_envelope():
    Path("c.toml").write_text("[outputs.a]\natol = 0.02\n")
    outputs = convcheck.compare(graphs.model(TWO), against=port, config="c.toml").checks[0].outputs
    assert [(o.status, o.rule) for o in outputs] == [("pass", "tolerance"), ("pass", "envelope")]


def test_a_rule_for_a_misspelt_output_is_refused():
    Path("c.toml").write_text("[outputs.aa]\natol = 0.02\n")
    with pytest.raises(convcheck.UsageError, match=r"'aa', which the model lacks. Did you mean 'a'"):
        convcheck.compare(graphs.model(TWO), against=port, config="c.toml")


def test_the_figures_are_numpys_and_the_smallest_tolerances_are_the_smallest():
    data = [graphs.normal(4, 5, seed=n) for n in range(3)]

    def off(x):
        return x * np.float32(1.01) if x[0, 0] == data[1][0, 0] else x

    def output(**tolerance):
        return convcheck.compare(np.copy, data, against=off, **tolerance).checks[0].outputs[0]

    wanted, got = np.float64(data), np.float64([off(x) for x in data])
    error, found = np.abs(got - wanted), output()
    assert (found.max_abs, found.mean_abs, found.rms, found.max_rel, found.snr_db, found.cosine) == pytest.approx(
        (
            error.max(),
            error.mean(),
            np.sqrt(np.square(error).mean()),
            (error / np.abs(wanted)).max(),
            20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(error)),
            (got * wanted).sum() / np.linalg.norm(got) / np.linalg.norm(wanted),
        )
    )
    assert (found.failed_samples, found.worst.sample) == (1, "data[1]")
    assert found.worst.reference == data[1][found.worst.index]
    assert (sum(found.histogram.values()), found.histogram["0"]) == (60, 40)
    for name, least in (("atol", found.min_atol), ("rtol", found.min_rtol)):
        assert output(**{name: least}).status == "pass"
        assert output(**{name: least * 0.999}).status == "fail"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(" = ", "\t=\t").encode(),
        ("# Grenzwerte für uns\n\n" + CLEAN).encode("cp1252"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(saved):
    Path("c.toml").write_bytes(saved)
    config = read_config(Path("c.toml"))
    assert (config.atol, config.outputs["aux.0"].rtol, config.task.max_accuracy_drop) == (1e-3, 0.5, 0.01)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Our limits\natol = 1\n", "line 1"),
        ("\natol = 0,001\n", "line 2"),
        ("atol = 1\n[task]\nmax_acuracy_drop = 0.1\n", "line 3: 'task.max_acuracy_drop' is not a setting"),
        ("[outputs.a]\n\nrtol = -1\n", "line 3: 'outputs.a.rtol' cannot be -1"),
        ("[task]\nmin_top1 = 95\n", "line 2: 'task.min_top1' cannot be 95"),
    ],
)
def test_a_bad_config_is_refused_by_line(cli, text, words):
    Path("convcheck.toml").write_text(text)
    cli("compare", graphs.saved(graphs.mlp(), "m.onnx")).assert_refused("convcheck.toml", words)
