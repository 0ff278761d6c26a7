"""Finding what would run as code when TensorFlow or Keras loads a file."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from convcheck.errors import UsageError, listing

_OWN_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|initializers|regularizers|constraints|activations|dtype_policies"
    r"|mixed_precision|quantizers|ops|legacy\.layers|applications)(\.\w+)*)?"
)
_RUN_CODE = frozenset(
    {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TensorFlowOpLayer"}
)
# Keras 2 stores a call of a TensorFlow function under its public name.
_PURE_FUNCTION = re.compile(r"(compat\.v1\.)?((math|nn|linalg|image|signal|bitwise|__operators__)\.)?\w+")
_IMPURE = re.compile(r"py_function|numpy_function|print|load_\w*library|Print|py_func")
_REACH_OUT = frozenset(
    {"ReadFile", "WriteFile", "MatchingFiles", "PyFunc", "PyFuncStateless", "EagerPyFunc", "ImmutableConst", "Abort"}
    | {"Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "CreateSummaryFileWriter", "DebugIdentityV2"}
)
_SAVER = re.compile(r"__inference__traced_(save|restore)_\d+|(.*/)?save(_\d+)?/.*")


def vet_keras(path: Path, config: Any, known: Iterable[str]) -> None:
    """`known` is the names of Keras's own classes, which is all that an .h5 file says of a layer."""
    _refuse(path, list(_risks(config, frozenset(known))))


def _risks(value: Any, known: frozenset[str]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _risks(item, known)
    if not isinstance(value, dict):
        return
    kind, module, config = value.get("class_name"), value.get("module"), value.get("config")
    name = f" '{config['name']}'" if isinstance(config, dict) and "name" in config else ""
    if kind in _RUN_CODE:
        yield f"the {str(kind).strip('_')} layer{name}"
        return
    if kind == "function":
        if not _OWN_MODULE.fullmatch(module or "") or not re.search(r"activations|ops", str(module)):
            yield f"the function {config}"
    elif kind in ("TFOpLambda", "SlicingOpLambda") and isinstance(config, dict):
        if not _PURE_FUNCTION.fullmatch(function := str(config.get("function"))) or _IMPURE.search(function):
            yield f"the function tf.{function}"
    elif isinstance(kind, str) and not kind.startswith("__"):
        is_own = _OWN_MODULE.fullmatch(module) if isinstance(module, str) else kind in known
        if not is_own:
            yield f"the custom object {kind}{name}"
    for key, item in value.items():
        if key != "compile_config":  # It is never compiled.
            yield from _risks(item, known)


def vet_graph(path: Path, graph: Any) -> None:
    """A GraphDef runs in TensorFlow's interpreter, where only a few operators reach outside their tensors."""
    owned = [(node.name, node) for node in graph.node]
    owned += [(function.signature.name, node) for function in graph.library.function for node in function.node_def]
    risky = (
        node.op
        for owner, node in owned
        if (node.op in _REACH_OUT and not (_SAVER.fullmatch(owner) and node.op in ("SaveV2", "MergeV2Checkpoints")))
        or (node.op == "PrintV2" and node.attr["output_stream"].s.startswith(b"file:"))
    )
    _refuse(path, [f"the operator {name}" for name in risky])


def _refuse(path: Path, risks: list[str]) -> None:
    if risks:
        raise UsageError(
            f"{path} holds code, or can reach other files: {listing(dict.fromkeys(risks))}. "
            "If you trust the file, pass --trust-code."
        )
