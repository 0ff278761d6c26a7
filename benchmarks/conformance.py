"""How many of ONNX's own node tests each backend gets right, gets wrong without a word, or refuses.

python benchmarks/conformance.py [SPEC ...] [--match REGEX]
"""

import argparse
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from convcheck.errors import brief
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin
from convcheck.plugins import Backend
from convcheck.run.backends import make_backend
from convcheck.run.preparing import build
from convcheck.run.spec import parse_spec
from convcheck.tensors import Tensors

Outcome = Literal["right", "wrong", "refused"]

_LEFT_OUT = re.compile("_expanded|training|bernoulli")


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: onnx.ModelProto
    inputs: Tensors
    expected: Tensors
    rtol: float
    atol: float


def plain_cases() -> Iterator[NodeCase]:
    """The cases on tensors of standard types in the default domain, with inputs after the first made constant."""
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for case in collected:
        assert case.model is not None and case.data_sets is not None
        inputs, outputs = case.data_sets[0]
        arrays = [*inputs, *outputs]
        if _LEFT_OUT.search(case.name) or any(node.domain for node in case.model.graph.node):
            continue
        if not all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.isbuiltin == 1 and a.dtype.kind in "fiub" for a in arrays
        ):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        named = {value.name: np.asarray(array) for value, array in zip(model.graph.input, inputs, strict=True)}
        for name in list(named)[1:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(named.pop(name), name))
        del model.graph.input[1:]
        expected = {value.name: np.asarray(array) for value, array in zip(model.graph.output, outputs, strict=True)}
        yield NodeCase(case.name, model, named, expected, case.rtol, case.atol)


def attempt(backend: Backend, case: NodeCase) -> tuple[Outcome, str]:
    try:
        graph = finish(ir.serde.deserialize_model(case.model), lambda _: Origin())
        outputs = build(backend, graph, {name: array.shape for name, array in case.inputs.items()}).run(case.inputs)
    except Exception as error:
        return "refused", brief(error)
    for name, expected in case.expected.items():
        got = outputs.get(name)
        if got is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return "wrong", f"'{name}' is missing, or has another shape or type"
        if not np.allclose(got, expected, rtol=case.rtol, atol=case.atol, equal_nan=True):
            return "wrong", f"'{name}' has other values"
    return "right", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["torch", "onnxruntime", "relax"])
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each case that is not right")
    arguments = parser.parse_args()
    cases = [case for case in plain_cases() if re.search(arguments.match, case.name)]
    for spec in arguments.specs:
        backend, counts = make_backend(parse_spec(spec)), Counter[Outcome]()
        for case in cases:
            outcome, why = attempt(backend, case)
            counts[outcome] += 1
            if arguments.verbose and outcome != "right":
                print(f"  {outcome} {case.name}: {why}", flush=True)
        print(f"{spec}: {counts['right']} right, {counts['wrong']} wrong, {counts['refused']} refused, of {len(cases)}")


if __name__ == "__main__":
    main()
