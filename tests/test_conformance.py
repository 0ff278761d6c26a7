"""ONNX's own operator cases. Each must be right, unless the backend's file in tests/conformance lists it.

A line there is a case's name and its outcome. If that varies, the line lists each one, as in `wrong or unnoticed`.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import convcheck
from convcheck.commands.conformance import Attempt
from convcheck.kit.cases import plain_cases

LISTS = Path(__file__).with_name("conformance")
INEXACT = {"wrong", "unnoticed"}
OUTCOMES = {*INEXACT, "refused", "skipped"}
# `make test` runs every nth case, and `make test-long` all the others.
STRIDES = {"torch": 1, "relax": 24, "onnxruntime": 4, "tensorflow": 8, "openvino": 30, "tensorrt:simulate": 30}


@dataclass(frozen=True)
class Line:
    number: int
    outcomes: set[str]


@functools.cache
def cases():
    """onnx seeds NumPy before it generates each case, so the data does not depend on the order of the tests."""
    return {case.name: case for case in plain_cases()}


def list_of(spec):
    return LISTS / f"{spec.replace(':', '-')}.txt"


def read_list(path):
    listed = {}
    for number, text in enumerate(path.read_text().splitlines(), start=1):
        if not text or text.startswith("#"):
            continue
        name, _, outcomes = text.partition(" ")
        line = Line(number, set(outcomes.strip().split(" or ")))
        assert name not in listed, f"{path}:{number}: {name} is listed twice"
        assert line.outcomes <= OUTCOMES, f"{path}:{number}: an outcome must be one of {sorted(OUTCOMES)}"
        listed[name] = line
    return listed


def allowed_outcomes(line, is_float16):
    """Rounding differs between CPUs, which is allowed for in two ways. Neither lets a wrong result pass."""
    if line is None:
        # The cases' tolerance is about one unit in the last place of float16. The envelope must still be met.
        return {"right", "unnoticed"} if is_float16 else {"right"}
    return line.outcomes | {"right"} if line.outcomes & INEXACT else line.outcomes


def edits_needed(path, attempts, float16_cases=()):
    """List the edits that would make the file agree with the attempts."""
    listed = read_list(path)
    edits = []
    for attempt in attempts:
        line = listed.get(attempt.case)
        if attempt.outcome in allowed_outcomes(line, attempt.case in float16_cases):
            continue
        entry = f"`{attempt.case} {attempt.outcome}` ({attempt.message})"
        if line is None:
            edits.append(f"{path}: add {entry}")
        elif attempt.outcome == "right":
            edits.append(f"{path}:{line.number}: remove the line of {attempt.case}, which is now right")
        else:
            edits.append(f"{path}:{line.number}: change the line to {entry}")
    return edits


def assert_outcomes_are_as_listed(spec, names):
    skipped = {name for name, line in read_list(list_of(spec)).items() if "skipped" in line.outcomes}
    names = [name for name in names if name not in skipped]
    attempts = convcheck.conformance(spec, f"^({'|'.join(map(re.escape, names))})$").attempts
    assert [attempt.case for attempt in attempts] == names
    float16_cases = {name for name in names if any(y.dtype == np.float16 for y in cases()[name].expected.values())}
    if edits := edits_needed(list_of(spec), attempts, float16_cases):
        pytest.fail("\n".join([f"{spec} has changed. Fix it, or if that was intended:", *edits]), pytrace=False)


@pytest.mark.parametrize("spec", STRIDES)
def test_every_nth_case(spec):
    assert_outcomes_are_as_listed(spec, list(cases())[:: STRIDES[spec]])


@pytest.mark.long
@pytest.mark.parametrize("spec", [spec for spec, stride in STRIDES.items() if stride > 1])
def test_the_other_cases(spec):
    assert_outcomes_are_as_listed(spec, [name for number, name in enumerate(cases()) if number % STRIDES[spec]])


@pytest.mark.parametrize("spec", STRIDES)
def test_every_listed_case_exists(spec):
    assert len(cases()) > 1300
    path = list_of(spec)
    assert [f"{path}:{line.number}: {name}" for name, line in read_list(path).items() if name not in cases()] == []


def test_a_changed_outcome_names_the_line_to_edit():
    path = Path("list.txt")
    path.write_text("# A reason.\nfixed refused\nworse refused\nmissed wrong\nsame wrong\n\nlucky unnoticed\n")
    outcomes = {"fixed": "right", "worse": "wrong", "missed": "unnoticed", "same": "wrong", "lucky": "right"}
    outcomes |= {"new": "unnoticed", "half": "unnoticed", "bad_half": "wrong", "ok": "right"}
    attempts = [Attempt(name, "Op", outcome, "why") for name, outcome in outcomes.items()]
    assert edits_needed(path, attempts, float16_cases={"half", "bad_half"}) == [
        "list.txt:2: remove the line of fixed, which is now right",
        "list.txt:3: change the line to `worse wrong` (why)",
        "list.txt:4: change the line to `missed unnoticed` (why)",
        "list.txt: add `new unnoticed` (why)",
        "list.txt: add `bad_half wrong` (why)",
    ]
