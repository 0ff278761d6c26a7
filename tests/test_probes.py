"""Probes find the faults that ordinary samples miss, fail nothing without evidence, and say what they covered."""

from pathlib import Path

import numpy as np
import pytest
import torch

import convcheck
from convcheck.data.domains import Domain, compared_values, input_domains
from convcheck.data.probes.probe import Axis, Base
from convcheck.data.probes.sizes import Declared, free_axes
from convcheck.engine.probing.narrowing import narrow_size
from convcheck.envelopes.allowance import Allowance
from convcheck.envelopes.estimate import EnvelopeEstimate
from convcheck.graph.edges import size_limits
from convcheck.judge.error_model import ErrorModel, ErrorStats
from convcheck.judge.evidence import LOOKS_RIGHT, rough_scores
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.plugins import ShapeRange
from support import graphs
from support.graphs import normal

ROWS = "(float[batch, seq, 4] x) => (y)"


def saved(path, body, head=ROWS, **weights):
    return graphs.saved(graphs.model(f"{head} {{ {body} }}", **weights), path)


def check_of(source, port, data=None, **arguments):
    return convcheck.compare(source, data, against=[port], **{"locate": False, "samples": 2} | arguments).checks[0]


def test_a_fault_beyond_a_size_is_narrowed_down_located_and_can_be_left_out(cli):
    numbers = {"zero": np.array([0]), "end": np.array([32]), "axis": np.array([1])}
    port = saved("port.onnx", "a = Tanh(x)  b = Slice(a, zero, end, axis)  y = ReduceMean(b, axis)", **numbers)
    source = saved("m.onnx", "a = Tanh(x)  y = ReduceMean(a, axis)", **numbers)
    outcome = cli("compare", source, "--against", port)
    check = outcome.checks[port]
    assert (outcome.status, check["samples"]) == (1, 8)
    assert "only where seq > 32: on the probe 'seq=33'" in check["message"] and "--input x:2x16x4" in check["message"]
    assert check["probes"][-1] == {"name": "seq=33", "status": "fail", "message": ""}
    assert (check["search"]["sample"], check["culprits"][0]["ops"]) == ("probe 'seq=33'", ["ReduceMean"])
    assert "seq=33" in Path("convcheck-out/report.html").read_text()
    for option in (("--input", "x:2x16x4"), ("--input", "x:1..4x1..32x4"), ("--no-probe",)):
        assert cli("compare", source, "--against", port, "--samples", 1, *option).status == 0, option


@pytest.mark.parametrize(
    ("fails", "smallest", "phrase"),
    [
        (lambda size: size > 100, 101, "only where n > 100"),
        (lambda size: size < 7, 1, "only where n < 7"),
        (lambda size: size == 1, 1, "only where n is 1"),
        (lambda size: size != 16, 1, "wherever n is not 16"),
        (lambda size: size % 2 == 1, 1, "only where n is odd"),
        (lambda size: size in (2, 17), 2, "where n is 2, 17, but not 1, 16, 515"),
    ],
)
def test_the_phrase_fits_the_sizes_that_fail(fails, smallest, phrase):
    assert narrow_size(Axis("n", (), 16), {size: fails(size) for size in (1, 2, 17, 515)}, fails) == (smallest, phrase)


def test_an_axis_is_free_if_one_side_declares_it_and_none_fixes_it():
    base = Base({"ids": np.zeros((2, 16)), "mask": np.zeros((2, 16))}, {}, 0)

    def names(source, check, base=base):
        return [(axis.name, len(axis.places), axis.is_promised) for axis in free_axes(base, source, check)]

    named = Declared(dict.fromkeys(base.inputs, ("n", "seq")))
    assert names(Declared({}), Declared({})) == []
    assert names(Declared({}), named) == [("n", 2, True), ("seq", 2, True)]
    assert names(named, Declared({})) == [("n", 2, False), ("seq", 2, False)]
    assert names(named, Declared(dict.fromkeys(base.inputs, (2, None)))) == [("seq", 2, True)]
    assert names(named, named, Base(base.inputs, {}, 0, frozenset({("ids", 0)}))) == [("seq", 2, True)]
    ranged = Base(base.inputs, {}, 0, ranges={"ids": ShapeRange((2, 4), (2, 16), (2, 40))})
    assert [(axis.smallest, axis.largest) for axis in free_axes(ranged, Declared({}), Declared({}))] == [(4, 40)]


def test_an_error_fails_a_port_only_at_sizes_that_it_has_declared():
    source = saved("m.onnx", "y = Tanh(x)")
    baked = saved("port.onnx", "a = Reshape(x, shape)  y = Tanh(a)", shape=np.array([-1, 16, 4]))
    assert "raises an error where the source does not" in check_of(source, baked).message

    def for_one_length(x):
        assert x.shape[1] == 16
        return np.tanh(x)

    check = check_of(source, for_one_length)
    assert check.passed and {probe.status for probe in check.probes if "seq" in probe.name} == {"skipped"}
    assert "batch went from 1 to 67, seq was always 16" in check.coverage


def test_an_exported_programs_own_limits_are_not_faults():
    dynamic = ({1: torch.export.Dim("seq", min=3, max=40)},)
    torch.export.save(torch.export.export(torch.nn.Tanh(), (torch.ones(2, 16, 4),), dynamic_shapes=dynamic), "port.pt2")
    check = check_of(saved("m.onnx", "y = Tanh(x)"), "port.pt2")
    assert check.passed and "skipped" in {probe.status for probe in check.probes}, check


@pytest.mark.parametrize("is_in_source", [True, False])
def test_values_are_aimed_at_a_far_bound_of_either_model(is_in_source):
    models = [saved("a.onnx", "y = Min(x, top)", top=np.float32(30000)), saved("b.onnx", "y = Identity(x)")]
    source, port = models if is_in_source else models[::-1]
    assert "only where x goes beyond" in check_of(source, port).message
    check = convcheck.compare(source, against=port, range={"x": (-50, 50)}, samples=2)
    assert check.passed and "never reached" in str(check) and "the bound 30000 of Min 'n0'" in str(check)


def test_a_lost_epsilon_and_an_overflowing_softmax_fail():
    softmax = saved("softmax.onnx", "a = Div(x, n)  y = Softmax(a)", n=np.float32(64))
    with np.errstate(all="ignore"):
        assert "NaN" in check_of(softmax, lambda x: np.exp(x / 64) / np.exp(x / 64).sum(-1, keepdims=True)).message
    norm = saved("norm.onnx", "y = LayerNormalization <epsilon = 1e-9> (x, w)", w=np.ones(4, np.float32))
    check = check_of(norm, lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12))
    assert "only where all of x is below" in check.message


def test_an_element_that_is_tiny_by_chance_needs_no_envelope():
    usual = np.float32([[1, -2, 3, 0.5]])
    estimate = EnvelopeEstimate()
    estimate.learn(usual, Allowance("envelope", np.full(usual.shape, 1e-6)))
    judge = Judge(ErrorModel(None, Rules(), stats=ErrorStats(estimates={"y": estimate})))
    reference = np.float32([[1, -2, 3, 1e-20]])

    def score(error):
        return rough_scores(judge, {"y": usual}, {"y": reference}, {"y": reference + np.float32(error)})["y"]

    assert score(1e-6) < LOOKS_RIGHT < score(1e-3)


def test_a_tolerance_that_suits_ordinary_values_fails_no_probe():
    source = saved("m.onnx", "y = Mul(x, x)")
    assert check_of(source, lambda x: x * x * np.float32(1.00002), atol=1e-3).passed
    assert not check_of(source, lambda x: np.minimum(x * x, 50), atol=1e-3).passed


def test_a_probe_beyond_float16_or_with_tied_scores_is_skipped():
    fourth_power = saved("m.onnx", "a = Mul(x, x)  y = Mul(a, a)")
    check = convcheck.compare(fourth_power, backends="torch:precision=fp16", samples=2)["torch:precision=fp16"]
    assert check.passed and any("range of fp16" in probe.message for probe in check.probes), check

    top = saved("top.onnx", "v, y = TopK(x, k)", k=np.array([2]))
    check = check_of(top, lambda x: np.argsort(x, kind="stable")[..., :-3:-1].copy())
    assert check.passed and any("equal scores" in probe.message for probe in check.probes), check


def test_ids_that_the_port_alone_compares_with_are_tried():
    head = "(int64[batch, seq] ids) => (y)"
    weights = {"table": (5000, 3), "special": np.array(4321), "zero": np.array(0)}
    source = saved("m.onnx", "y = Gather(table, ids)", head, **weights)
    port = saved("port.onnx", "e = Equal(ids, special) i = Where(e, zero, ids) y = Gather(table, i)", head, **weights)
    assert "on the probe 'ids with 4321'" in check_of(source, port).message


def test_the_edges_of_a_graph_are_read():
    text = """(int32[n, seq] ids) => (y) {
        wrapped = Add(ids, size)  is_low = Less(ids, zero)  is_high = Not(is_low)
        low = Cast <to = 6> (is_low)  high = Cast <to = 6> (is_high)  a = Mul(low, wrapped)  b = Mul(ids, high)
        index = Add(a, b)  rows = Gather(table, index)
        length = Shape <start = 1> (ids)  cut = Min(length, most)  places = Slice(positions, start, cut, start)
        y = Add(rows, places) }"""
    numbers = {"size": np.int32(500), "zero": np.int32(0), "most": np.array([77]), "start": np.array([0])}
    graph = graphs.graph(text, table=(500, 2), positions=(128, 2), **numbers)
    assert input_domains(graph) == {"ids": Domain(0, 499)}, "this is how tf2onnx writes a Keras Embedding"
    assert (compared_values(graph), size_limits(graph)) == ({"ids": {0}}, {77, 128})


class Pooler(torch.nn.Module):
    def __init__(self, uses_mask=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.uses_mask = torch.nn.Embedding(50, 4), uses_mask

    def forward(self, input_ids, attention_mask=None, labels=None):
        h = self.table(input_ids)
        return (h * attention_mask[..., None] if self.uses_mask and attention_mask is not None else h).sum(1)


def test_optional_inputs_are_fed_or_reported():
    assert "on the probe 'attention_mask fed'" in check_of(Pooler().eval(), Pooler(uses_mask=False).eval()).message
    report = convcheck.compare(Pooler().eval(), against=Pooler().eval(), samples=1)
    assert report.passed and report.coverage == ("optional inputs that were never fed: labels",)


def test_an_optional_input_that_the_port_requires_is_generated():
    example = (torch.ones(2, 5, dtype=torch.int64),) * 2
    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "seq"} for name in names}
    torch.onnx.export(Pooler().eval(), example, "port.onnx", dynamo=False, input_names=names, dynamic_axes=axes)
    report = convcheck.compare(Pooler().eval(), against="port.onnx", samples=2)
    assert report.passed and [spec.partition(":")[0] for spec in report.inputs] == names, report


def test_a_port_that_keeps_state_or_ignores_strides_fails():
    source, calls = saved("m.onnx", "y = Neg(x)"), []

    def wearing_out(x):
        calls.append(x)
        return -x if len(calls) == 1 else x

    assert "keeps state" in check_of(source, wearing_out, [normal(1, 3, 4)]).message
    assert "column-major" in check_of(source, lambda x: -x.ravel("K").reshape(x.shape)).message


def test_with_data_nothing_is_probed_unless_asked_and_the_report_says_what_was_seen():
    source = saved("m.onnx", "y = Clip(x, low, high)", low=np.float32(0), high=np.float32(6))
    port = saved("port.onnx", "y = Relu(x)")
    data = [normal(1, 5, 4), normal(3, 5, 4)]
    report = convcheck.compare(source, data, against=port)
    assert report.passed and report.inputs == ("x:1..3x5x4:float32",)
    assert report[port].coverage == ("batch went from 1 to 3, seq was always 5; --probe tries other sizes",)
    assert report.coverage == ("never reached in the source: the bound 6 of Clip 'n0'",)
    assert not convcheck.compare(source, data, against=port, probe=True, locate=False).passed


class Tempered(torch.nn.Linear):
    def forward(self, x, temperature: float, scale: float = 2.0):
        assert torch.as_tensor(temperature).dim() == 0 and scale == 2.0
        return super().forward(x) * scale / temperature


def test_a_number_is_asked_for_and_never_fed_an_image():
    model = Tempered(4, 3).eval()
    with pytest.raises(convcheck.UsageError, match=r"'temperature' is a number.*--range temperature:LOW\.\.HIGH"):
        convcheck.compare(model, against=model)
    report = convcheck.compare(model, against=model, range="temperature:0.5..2", samples=2)
    assert report.passed and "temperature:scalar:float32" in report.inputs, report


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (("--range", "x:2..1"), "not a range"),
        (("--range", "nan..1"), "not a range"),
        (("--range", "y:0..1"), "no input 'y'"),
        (("--input", "x:8..2x3x4"), "ends before it starts"),
        (("--input", "x:1x3x4..5"), "the model wants"),
    ],
)
def test_a_bad_range_is_refused(cli, option, words):
    outcome = cli("compare", saved("m.onnx", "y = Neg(x)"), "--backends", "onnxruntime", *option)
    assert outcome.status == 2 and words in outcome.err
