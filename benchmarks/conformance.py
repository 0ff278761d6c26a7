"""How many of ONNX's own node tests each backend gets right, gets silently wrong, or refuses.

python benchmarks/conformance.py [SPEC ...] [--match REGEX] [--verbose]

`stock-tvm` and `stock-onnxruntime` are those libraries without convcheck. convcheck's judge also checks each wrong
result, with the case's stored outputs as the reference.
"""

import argparse
import contextlib
import functools
import re
import warnings
from collections import Counter

import numpy as np

from convcheck.kit import attempts
from convcheck.kit.cases import NodeCase, plain_cases
from convcheck.tensors import Tensors


def _run_stock_onnxruntime(case: NodeCase) -> Tensors:
    import onnxruntime

    session = onnxruntime.InferenceSession(case.model.SerializeToString())
    return dict(zip(case.expected, session.run(None, case.inputs), strict=True))


def _run_stock_tvm(case: NodeCase) -> Tensors:
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
        executable = tvm.compile(from_onnx(case.model), target="llvm")
        machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, case.inputs.values()))
    if len(case.expected) == 1:
        results = [results]
    arrays = (np.array(result.numpy() if hasattr(result, "numpy") else result) for result in results)
    return dict(zip(case.expected, arrays, strict=False))


def outputs_of(spec: str, case: NodeCase) -> Tensors:
    if spec == "stock-onnxruntime":
        return _run_stock_onnxruntime(case)
    if spec == "stock-tvm":
        return _run_stock_tvm(case)
    return attempts.outputs_of(spec, case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["stock-tvm", "stock-onnxruntime", "relax", "torch", "tensorflow"])
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each case that is not right")
    arguments = parser.parse_args()
    cases = [case for case in plain_cases() if re.search(arguments.match, case.name)]
    rows = []
    for spec in arguments.specs:
        counts = Counter[str]()
        for case in cases:
            outcome, message = attempts.attempt(functools.partial(outputs_of, spec), case)
            counts[outcome] += 1
            if arguments.verbose and outcome != "right":
                print(f"  {spec} {outcome} {case.name}: {message}", flush=True)
        figures = (counts["right"], counts["refused"], counts["wrong"] + counts["unnoticed"], counts["wrong"])
        rows.append(f"| {spec} | {' | '.join(f'{figure:,}' for figure in figures)} |")
    print(f"| Of {len(cases):,} cases | Right | Refused | Wrong | Of those, failed by the judge |")
    print("|---|--:|--:|--:|--:|")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
