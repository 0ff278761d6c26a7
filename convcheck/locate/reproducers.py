"""Writing reproducers: a small model, its inputs and expected outputs, and a script that shows the difference."""

import io
import zipfile
from collections.abc import Mapping

import numpy as np

from convcheck.build.backends import GRAPH_SPEC
from convcheck.build.spec import Spec
from convcheck.codegen.spelling import literal, remark
from convcheck.envelopes.allowance import LIMIT, by_scale
from convcheck.graph import storage
from convcheck.graph.model import input_specs
from convcheck.locate.outcome import Files
from convcheck.locate.parts import Part
from convcheck.locate.runner import Finding
from convcheck.sources.loaded import Excerpt
from convcheck.tensors import BFLOAT16, Array, Tensors

_SCRIPT = '''"""{title}

Exits 1 on the mismatch, 0 once that is gone, and 2 if it cannot run. allowed.npz holds, for each element, the
error that rounding can explain.
"""

import subprocess
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
CRASHES = {crashes}


{runner}


def main():
    import numpy as np

    inputs, expected, allowed = (dict(np.load(HERE / f"{{name}}.npz")) for name in ("inputs", "expected", "allowed"))
    outputs = run(HERE / "{model}", inputs)
    if len(outputs) < len(expected):
        print(f"MISMATCH: {{len(outputs)}} outputs, expected {{len(expected)}}")
        return 1
    status = 0
    for (name, wanted), got in zip(expected.items(), map(np.asarray, outputs)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            print(f"MISMATCH in {{name!r}}: {{got.dtype}} {{got.shape}}, expected {{wanted.dtype}} {{wanted.shape}}")
            status = 1
            continue
        with np.errstate(invalid="ignore"):
            error = np.abs(got.astype(np.float64) - wanted)
        both_nan = (got != got) & (wanted != wanted)
        wrong = ~((got == wanted) | both_nan | (error <= allowed[name]))
        if wrong.any():
            worst = tuple(map(int, np.unravel_index(np.where(wrong, error, -1).argmax(), wrong.shape)))
            print(f"MISMATCH in {{name!r}}: {{wrong.sum()}} of {{wrong.size}} elements")
            print(f"  at {{worst}}: got {{got[worst]}}, expected {{wanted[worst]}}")
            status = 1
    print("the outputs differ" if status else "the outputs match")
    return status


if __name__ == "__main__":
    if CRASHES and not sys.argv[1:]:  # A segfault or a hang must still end as status 1.
        try:
            code = subprocess.run([sys.executable, __file__, "inner"], timeout=600, check=False).returncode
        except subprocess.TimeoutExpired:
            code = "a timeout"
        print("it ran to its end" if code == 0 else f"it ended with {{code}}")
        sys.exit(code if code in (0, 2) else 1)
    try:
        sys.exit(main())
    except Exception as error:
        traceback.print_exc()
        sys.exit(1 if CRASHES and not isinstance(error, (ImportError, FileNotFoundError)) else 2)
'''
_THROUGH_CONVCHECK = '''"""{title}

The fault is in convcheck or in the precision, or the backend has no script of its own, so this needs convcheck.
Exits 1 on the mismatch, 0 once that is gone, and 2 if it cannot run.
"""

import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    try:
        import numpy as np

        import convcheck

        inputs = dict(np.load(HERE / "inputs.npz"))
        report = convcheck.compare(HERE / "model.onnx", inputs or None, backends={backends}, locate=False)
    except Exception:
        traceback.print_exc()
        sys.exit(2)
    print(report)
    if any(check.status in ("fail", "crashed") for check in report.checks):
        sys.exit(1)
    sys.exit(0 if report.passed else 2)
'''


def of_graph(part: Part, finding: Finding, title: str, runner: str | None, spec: Spec) -> Files:
    """Write a reproducer for a part of the graph.

    `runner` is a backend's `reproducer`, the code that runs the model. Without one, the script calls convcheck.
    """
    inputs = {tensor.name: part.inputs[tensor.name] for tensor in input_specs(part.graph)}
    files = {"model.onnx": storage.to_proto(part.graph).SerializeToString()}
    # NumPy's files cannot hold bfloat16.
    has_bfloat16 = any(array.dtype == BFLOAT16 for array in (*inputs.values(), *part.expected.values()))
    if runner is not None and not has_bfloat16:
        return files | _standalone_files("model.onnx", inputs, part.expected, finding, title, runner)
    backend = "onnx" if spec == GRAPH_SPEC else spec.absolute()  # The `graph` check comes along with any backend.
    script = _THROUGH_CONVCHECK.format(title=remark(title), backends=literal([backend]))
    return files | {
        "inputs.npz": npz_bytes(inputs),
        "expected.npz": npz_bytes(part.expected),
        "repro.py": script.encode(),
    }


def of_excerpt(excerpt: Excerpt, finding: Finding, title: str, runner: str) -> Files:
    """Write a reproducer whose model is code in the source's own framework."""
    files = _standalone_files("model.py", excerpt.inputs, excerpt.expected, finding, title, runner)
    return {"model.py": excerpt.code.encode(), **files}


def npy_bytes(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
    return buffer.getvalue()


def _standalone_files(
    model: str, inputs: Tensors, expected: Tensors, finding: Finding, title: str, runner: str
) -> Files:
    """Write the data, and a script that needs only the library at fault."""
    allowed = {}
    for name, array in expected.items():
        allowance = finding.allowances.get(name) or by_scale(array)
        allowed[name] = np.asarray(LIMIT * allowance.unit)
    crashes = finding.status not in ("fail", "pass")
    script = _SCRIPT.format(title=remark(title), crashes=crashes, runner=runner.strip(), model=model)
    return {
        "inputs.npz": npz_bytes(inputs),
        "expected.npz": npz_bytes(expected),
        "allowed.npz": npz_bytes(allowed),
        "repro.py": script.encode(),
    }


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """Write an .npz file. `numpy.savez` would mistake an array named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", npy_bytes(array))
    return buffer.getvalue()
