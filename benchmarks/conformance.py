"""How many of ONNX's own node tests each backend gets right, gets wrong without a word, or refuses.

python benchmarks/conformance.py [SPEC ...] [--match REGEX] [--verbose]

`stock-tvm` and `stock-onnxruntime` are those libraries alone. A wrong result is also put to convcheck's judge, with
the case's stored outputs as the reference.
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
            outcome, why = attempts.attempt(functools.partial(outputs_of, spec), case)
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
