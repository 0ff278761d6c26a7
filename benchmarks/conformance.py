"""How many of ONNX's own node tests each backend gets right, gets wrong without a word, or refuses.

python benchmarks/conformance.py [SPEC ...] [--match REGEX] [--verbose]

`stock-tvm` and `stock-onnxruntime` are those libraries alone. A wrong result is also put to convcheck's judge, with
the case's stored outputs as the reference.
"""

import argparse
import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from convcheck.data.sample import Sample
from convcheck.errors import brief
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin
from convcheck.judge.case import Case
from convcheck.judge.envelope import Envelope, EnvelopeMaker
from convcheck.judge.gauge import Gauge
from convcheck.judge.rules import Rules
from convcheck.judge.tally import Tally
from convcheck.judge.verdict import Circumstances, conclude
from convcheck.results import Check
from convcheck.run import registry
from convcheck.run.backends import make_backend
from convcheck.run.preparing import build
from convcheck.run.spec import parse_spec
from convcheck.tensors import Tensors

Outcome = Literal["right", "wrong", "unnoticed", "refused"]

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


def outputs_of(spec: str, case: NodeCase) -> Tensors:
    if spec == "stock-onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        return dict(zip(case.expected, session.run(None, case.inputs), strict=True))
    if spec == "stock-tvm":
        import tvm
        from tvm.relax.frontend.onnx import from_onnx

        with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
            machine = tvm.relax.VirtualMachine(tvm.compile(from_onnx(case.model), target="llvm"), tvm.cpu())
        results = machine["main"](*map(tvm.runtime.tensor, case.inputs.values()))
        results = [results] if len(case.expected) == 1 else results
        return {
            name: np.array(y.numpy() if hasattr(y, "numpy") else y)
            for name, y in zip(case.expected, results, strict=False)
        }
    shapes = {name: array.shape for name, array in case.inputs.items()}
    return build(make_backend(parse_spec(spec)), _graph(case), shapes).run(case.inputs)


def _graph(case: NodeCase) -> Graph:
    return finish(ir.serde.deserialize_model(case.model), lambda _: Origin())


def attempt(spec: str, case: NodeCase) -> tuple[Outcome, str]:
    try:
        outputs = outputs_of(spec, case)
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
            return EnvelopeMaker(registry.role("envelope"), _graph(case)).make(inputs, thorough, any_order)
        except Exception as error:
            return brief(error)

    tally = Tally(Gauge(envelope, Rules()))
    tally.take(Case(Sample(case.inputs, case.name), case.expected), outputs)
    return conclude(Check(case.name, "inconclusive"), tally, Circumstances())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["stock-tvm", "stock-onnxruntime", "relax", "torch", "tensorflow"])
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each case that is not right")
    arguments = parser.parse_args()
    cases = [case for case in plain_cases() if re.search(arguments.match, case.name)]
    rows = []
    for spec in arguments.specs:
        counts = Counter[Outcome]()
        for case in cases:
            outcome, why = attempt(spec, case)
            counts[outcome] += 1
            if arguments.verbose and outcome != "right":
                print(f"  {spec} {outcome} {case.name}: {why}", flush=True)
        figures = (counts["right"], counts["refused"], counts["wrong"] + counts["unnoticed"], counts["wrong"])
        rows.append(f"| {spec} | {' | '.join(f'{figure:,}' for figure in figures)} |")
    print(
        f"| Of {len(cases):,} cases | Right | Refused | Wrong | Of those, failed by the judge |",
        "|---|--:|--:|--:|--:|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
