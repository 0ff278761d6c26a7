"""How one case comes out on one backend."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from convcheck import registry
from convcheck.build.backends import make_backend, precision_of
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.data.sample import Sample
from convcheck.errors import Unsupported, brief
from convcheck.judge.case import Case
from convcheck.judge.envelope import Envelope, EnvelopeMaker
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.kit.cases import NodeCase
from convcheck.results import Check
from convcheck.tensors import Tensors

Outcome = Literal["right", "wrong", "unnoticed", "refused"]
"""`wrong` and `unnoticed` both miss the case's own tolerance. The judge fails the first, and finds the second within
the envelope."""


def outputs_of(spec: str, case: NodeCase) -> Tensors:
    parsed, shapes = parse_spec(spec), {name: array.shape for name, array in case.inputs.items()}
    built = build(make_backend(parsed), case.graph(), shapes, precision_of(parsed))
    if built.proves_nothing:
        raise Unsupported(built.proves_nothing)
    return built.run(case.inputs)


def attempt(run: Callable[[NodeCase], Tensors], case: NodeCase) -> tuple[Outcome, str]:
    try:
        outputs = run(case)
    except Exception as error:
        return "refused", brief(error)
    if all(
        name in outputs
        and (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
        and np.allclose(outputs[name], expected, rtol=case.rtol, atol=case.atol, equal_nan=True)
        for name, expected in case.expected.items()
    ):
        return "right", ""
    check = _judged(case, outputs)
    return "wrong" if check.status == "fail" else "unnoticed", f"{check.status}: {check.message}"


def _judged(case: NodeCase, outputs: Tensors) -> Check:
    def envelope(inputs: Tensors, thorough: bool, any_order: Sequence[str]) -> Envelope | str:
        try:
            return EnvelopeMaker(registry.role("envelope"), case.graph()).make(inputs, thorough, any_order)
        except Exception as error:
            return brief(error)

    judge = Judge(ErrorModel(envelope, Rules()))
    judge.take(Case(Sample(case.inputs, case.name), case.expected), outputs)
    return conclude(Check(case.name, "inconclusive"), judge, CheckContext())
