"""Ties that rounding can decide either way, and detections in any order."""

import numpy as np
import pytest

import convcheck
from support import graphs
from support.judging import judge

# Columns 0 and 1 differ by one rounding error, and lead the others.
SCORES = [{"x": np.float32([[3, np.nextafter(np.float32(3), 4), n - 1, -n]])} for n in (1, 2)]
SCORES += [{"x": np.float32([[0, 1, 5, 2]])}]


def port_giving(graph, replacements):
    def port(inputs):
        outputs = graphs.plain(graph, inputs)
        return outputs | replacements if inputs is SCORES[0] else outputs

    return port


@pytest.mark.parametrize(("index", "status"), [(0, "pass"), (1, "pass"), (2, "fail"), (9, "fail"), (-3, "fail")])
def test_argmax_may_name_only_a_tied_candidate(index, status):
    text = "(float[1, 4] x) => (int64[1] y) { a = Mul(x, k) y = ArgMax<axis = 1, keepdims = 0>(a) }"
    graph = graphs.graph(text, k=np.float32(1.1))
    assert judge(graph, port_giving(graph, {"y": np.int64([index])}), SCORES).status == status


@pytest.mark.parametrize(
    ("indices", "status"), [([0, 1, 2], "pass"), ([1, 0, 2], "pass"), ([1, 1, 2], "fail"), ([1, 0, 3], "fail")]
)
def test_topk_may_swap_tied_candidates_but_not_repeat_one(indices, status):
    text = "(float[1, 4] x) => (float[1, 3] v, int64[1, 3] i) { a = Mul(x, s) v, i = TopK(a, k) }"
    graph = graphs.graph(text, s=np.float32(1.1), k=np.int64([3]))
    assert judge(graph, port_giving(graph, {"i": np.int64([indices])}), SCORES).status == status


@pytest.mark.parametrize(("column", "status"), [(0, "pass"), (2, "fail")])
def test_a_mask_may_differ_only_at_its_threshold(column, status):
    text = "(float[1, 4] x) => (bool[1, 4] y) { a = Mul(x, k) y = Greater(a, t) }"
    graph = graphs.graph(text, k=np.float32(1.1), t=np.float32(3.3))
    flipped = graphs.plain(graph, SCORES[0])["y"] ^ (np.arange(4) == column)
    check = judge(graph, port_giving(graph, {"y": flipped}), SCORES)
    assert check.status == status
    assert ("ties within the envelope were accepted: 1 element of 'y'" in check.notes) == (status == "pass")


@pytest.mark.parametrize(("kept", "status"), [([0, 1], "pass"), ([], "pass"), ([0, 1, 2], "fail")])
def test_a_row_at_the_threshold_may_come_or_go(kept, status):
    text = """(float[1, 4] x) => (float[N] y) {
        a = Mul(x, k)  flat = Reshape(a, all)  keep = Greater(flat, t)  y = Compress(flat, keep) }"""
    graph = graphs.graph(text, k=np.float32(1.1), t=np.float32(3.3), all=np.int64([-1]))
    rows = SCORES[0]["x"][0, kept] * np.float32(1.1)
    assert judge(graph, port_giving(graph, {"y": rows}), SCORES).status == status


DETECTOR = """(float[12, 4] x) => (float[12, 4] boxes, float[12] scores) {
    boxes = Mul(x, k)  s = ReduceSum<keepdims = 0>(x, last)  scores = Sigmoid(s) }"""


def test_detections_match_in_any_order_only_together_and_only_when_asked():
    graph = graphs.graph(DETECTOR, k=np.float32(100.1), last=np.int64([-1]))
    samples, order = [{"x": graphs.normal(12, 4, seed=n)} for n in range(3)], np.random.default_rng(0).permutation(12)

    def shuffling(*names):
        return lambda x: {name: y[order] if name in names else y for name, y in graphs.plain(graph, x).items()}

    both = ("boxes", "scores")
    assert judge(graph, shuffling(*both), samples, any_order=both).status == "pass"
    assert judge(graph, shuffling("boxes"), samples, any_order=both).status == "fail"
    assert judge(graph, shuffling(*both), samples).status == "fail"


def test_what_follows_a_suppression_is_matched_in_any_order_unasked():
    text = """(float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[N, 3] kept) {
        kept = NonMaxSuppression(boxes, scores, most, overlap) }"""
    model = graphs.model(text, most=np.int64([6]), overlap=np.float32([0.5]))
    graph = graphs.graph(text, most=np.int64([6]), overlap=np.float32([0.5]))
    report = convcheck.compare(model, against=lambda boxes, scores: graphs.plain(graph, locals())["kept"][::-1])
    assert report.passed, report
    assert "rows of kept (axis 0) are matched in any order" in report.notes


def test_a_reference_that_differs_from_itself_is_reported_as_such():
    random = np.random.default_rng(0)
    report = convcheck.compare(lambda x: x + random.random(x.shape, np.float32), graphs.normal(3, 4), against=np.copy)
    assert report.exit_code == 3
    assert report.checks[0].message.startswith("the reference differs between two runs on one sample, in 'output'")


def test_a_value_that_only_the_graph_gives_is_no_tie():
    graph = graphs.graph(
        "(float[64, 64] x) => (bool[64, 64] y) { a = Mul(x, k)  y = Greater(a, k) }", k=np.float32(1.1)
    )
    x = graphs.normal(64, 64)
    x[0, 0] = 1 + 1e-7  # One true tie, so that the noisy runs differ.
    faithful = lambda inputs: graphs.plain(graph, inputs)  # noqa: E731
    inverted = lambda inputs: {"y": ~faithful(inputs)["y"]}  # noqa: E731
    assert judge(graph, faithful, [{"x": x}], reference=inverted, graph_outputs=faithful).status == "fail"


@pytest.mark.parametrize("scores", ["a = Identity(x)", "m = Mul(x, k)  a = Clip(m, low, high)"])
def test_scores_that_were_never_rounded_have_no_ties(scores):
    text = "(float[32, 8] x) => (int64[32] y) { %s  y = ArgMax<axis = 1, keepdims = 0, select_last_index = %d>(a) }"
    numbers = {"k": np.float32(1.1), "low": np.float32(-9), "high": np.float32(1)}
    first, last = (graphs.graph(text % (scores, index), **numbers) for index in (0, 1))
    samples = [{"x": graphs.normal(32, 8).round()}]
    assert judge(first, lambda inputs: graphs.plain(last, inputs), samples).status == "fail"


@pytest.mark.parametrize("most", [1, 5])
def test_masks_behind_a_suppression_are_matched_along_the_detections_only(most):
    text = """(float[1, 5, 4] boxes, float[1, 1, 5] scores, float[5, 6, 6] x) => (float[K, 6, 6] y) {
        n = NonMaxSuppression(boxes, scores, most)  kept = Gather<axis = 1>(n, two)  y = Gather(x, kept) }"""
    graph = graphs.graph(text, most=np.int64([most]), two=np.int64(2))
    boxes = 10 * np.arange(5, dtype=np.float32)[None, :, None] + np.float32([0, 0, 5, 5])
    samples = [{"boxes": boxes, "scores": abs(graphs.normal(1, 1, 5)), "x": graphs.normal(5, 6, 6)}]
    for axis, status in ((0, "pass"), (1, "fail")):
        assert judge(graph, flipping(graph, axis), samples).status == status


def flipping(graph, axis):
    return lambda inputs: {"y": np.flip(graphs.plain(graph, inputs)["y"], axis)}


@pytest.mark.parametrize(
    ("shape", "entry", "rows"),
    [
        ((1, 9), "y", 1),
        ((9, 4), "y", 0),
        ((1, 9, 4), "y", 1),
        ((3, 9, 4), "y", 1),
        ((5, 6, 6), "y", 0),
        ((3, 9), "y@1", 1),
    ],
)
def test_any_order_takes_one_axis(shape, entry, rows):
    text = f"(float[1, {np.prod(shape)}] x) => (float{list(shape)} y) {{ y = Reshape(x, shape) }}"
    graph, samples = graphs.graph(text, shape=np.int64(shape)), [{"x": graphs.normal(1, np.prod(shape))}]
    for axis in np.flatnonzero(np.array(shape) > 1):
        assert judge(graph, flipping(graph, axis), samples, any_order=(entry,)).passed == (axis == rows)
