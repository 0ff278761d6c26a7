"""ONNX's own node cases: all of them for torch, and a quick part for the other backends."""

import functools

import pytest
from conformance import attempt, plain_cases

# What the judge lets pass is within rounding of the stored result, so "unnoticed" never hides a wrong operator.
QUICK = {"relax": (24, 0.75), "onnxruntime": (4, 0.85), "tensorrt:simulate": (30, 0.75), "tensorflow": (8, 0.5)}


@functools.cache
def cases():
    return list(plain_cases())


def test_torch_gets_none_wrong():
    outcomes = {case.name: attempt("torch", case)[0] for case in cases()}
    assert [name for name, outcome in outcomes.items() if outcome in ("wrong", "unnoticed")] == []
    assert sum(outcome == "right" for outcome in outcomes.values()) >= 1200


@pytest.mark.parametrize("spec", QUICK)
def test_a_part_of_the_cases(spec):
    step, least = QUICK[spec]
    outcomes = {case.name: attempt(spec, case)[0] for case in cases()[::step]}
    assert sum(outcome == "right" for outcome in outcomes.values()) >= least * len(outcomes), outcomes
    if spec == "tensorflow":
        assert "wrong" not in outcomes.values(), outcomes
