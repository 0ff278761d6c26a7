"""ONNX's own node cases: all of them for torch, and a quick part for the other backends."""

import functools

import pytest

from convcheck.kit.attempts import attempt, outputs_of
from convcheck.kit.cases import plain_cases

# Every so many cases, and the share of them that must be right.
QUICK = {
    "relax": (24, 0.75),
    "onnxruntime": (4, 0.85),
    "tensorrt:simulate": (30, 0.5),
    "openvino": (30, 0.6),
    "tensorflow": (8, 0.5),
}


@functools.cache
def cases():
    return list(plain_cases())


def test_torch_gets_none_wrong():
    outcomes = {case.name: attempt(functools.partial(outputs_of, "torch"), case)[0] for case in cases()}
    assert [name for name, outcome in outcomes.items() if outcome in ("wrong", "unnoticed")] == []
    assert sum(outcome == "right" for outcome in outcomes.values()) >= 1200


@pytest.mark.parametrize("spec", QUICK)
def test_a_part_of_the_cases(spec):
    step, least = QUICK[spec]
    outcomes = {case.name: attempt(functools.partial(outputs_of, spec), case)[0] for case in cases()[::step]}
    assert sum(outcome == "right" for outcome in outcomes.values()) >= least * len(outcomes), outcomes
    if spec == "tensorflow":
        assert "wrong" not in outcomes.values(), outcomes
