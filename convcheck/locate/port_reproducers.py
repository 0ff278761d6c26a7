"""The reproducer of a mistake in a port. It runs the port itself, so mending the port clears it."""

import os
from pathlib import Path

from convcheck.codegen.spelling import literal, remark
from convcheck.locate.outcome import Files
from convcheck.locate.reproducers import npz_bytes
from convcheck.results import Culprit
from convcheck.sources.identify import ModelRef
from convcheck.tensors import Tensors
from convcheck.user_code import split_reference

_SCRIPT = '''"""{title}

    python repro.py [PORT]

This runs the port again on the sample that it failed on. PORT is a file or file.py:function, if it has moved or was a
live object; a script can also call `check(port)`. Exits 1 while this mistake is there, 0 once it is gone, and 2 if it
cannot run.
"""

import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = {source}
PORT = {port}
OPTIONS = {options}
NODES = {nodes}
HINT = {hint}


def check(port):
    import numpy as np

    import convcheck

    inputs = dict(np.load(HERE / "inputs.npz"))
    report = convcheck.compare(SOURCE, inputs or None, against=[port], **OPTIONS)
    print(report)
    result = report.checks[-1]
    if result.status != "fail":
        return 0 if result.passed else 2
    is_explained = result.culprits and result.search.complete and all(culprit.hint for culprit in result.culprits)
    if not is_explained or not HINT or any(map(is_this_mistake, result.culprits)):
        return 1
    print("This mistake is gone, but the port has others.")
    return 0


def is_this_mistake(culprit):
    if NODES:
        return not set(NODES).isdisjoint(culprit.nodes)
    return not culprit.nodes and (culprit.hint == HINT or not culprit.port_places)


if __name__ == "__main__":
    port = sys.argv[1] if sys.argv[1:] else PORT
    if port is None:
        print("The port was a live object. Give it as an argument: a file, or file.py:function.")
        sys.exit(2)
    try:
        sys.exit(check(port))
    except Exception:
        traceback.print_exc()
        sys.exit(2)
'''


def of_port(
    culprit: Culprit, source: ModelRef, graph: bytes | None, port: ModelRef, inputs: Tensors, options: dict[str, object]
) -> Files:
    """Write a reproducer. A live source is stored as its serialized `graph`, and without one there is no reproducer."""
    files = {"inputs.npz": npz_bytes(inputs)}
    if not source.is_live:
        source_text = literal(_absolute(source))
        options = options | _load_options(source)
    elif graph is not None:
        source_text = 'HERE / "source.onnx"'
        files["source.onnx"] = graph
    else:
        return {}
    script = _SCRIPT.format(
        title=remark(culprit.message),
        source=source_text,
        port=None if port.is_live else literal(_absolute(port)),
        options=repr(options | ({"trust_code": True} if port.options.trust_code else {})),
        nodes=repr(list(culprit.nodes)),
        hint=repr(culprit.hint),
    )
    return files | {"repro.py": script.encode()}


def _absolute(model: ModelRef) -> str:
    if isinstance(model.given, Path):
        return os.fspath(model.given.absolute())
    reference = split_reference(str(model.given))
    return str(model.given) if reference is None else f"{reference[0].absolute()}:{reference[1]}"


def _load_options(source: ModelRef) -> dict[str, object]:
    options = source.options
    given = {
        "weights": options.weights and os.fspath(options.weights.absolute()),
        "training": options.training,
        "signature": options.signature,
        "outputs": list(options.outputs),
    }
    return {name: value for name, value in given.items() if value}
