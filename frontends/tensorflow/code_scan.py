"""Scanning a Keras config or a GraphDef for anything that would run code or access other files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from convcheck.errors import UsageError, listing

_ALLOWED_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|initializers|regularizers|constraints|activations|dtype_policies"
    r"|mixed_precision|quantizers|ops|legacy\.layers|applications)(\.\w+)*)?"
)
_CODE_LAYERS = frozenset(
    {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TensorFlowOpLayer"}
)
# Keras 2 stores a call of a TensorFlow function under its public name.
_ALLOWED_FUNCTION = re.compile(r"(compat\.v1\.)?((math|nn|linalg|image|signal|bitwise|__operators__)\.)?\w+")
_UNSAFE_FUNCTION = re.compile(r"py_function|numpy_function|print|load_\w*library|Print|py_func")
_UNSAFE_OPERATORS = frozenset(
    {"ReadFile", "WriteFile", "MatchingFiles", "PyFunc", "PyFuncStateless", "EagerPyFunc", "ImmutableConst", "Abort"}
    | {"Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "CreateSummaryFileWriter", "DebugIdentityV2"}
)
# The functions and nodes that TensorFlow itself adds to a model, to save and restore its variables.
_SAVER = re.compile(r"__inference__traced_(save|restore)_\d+|(.*/)?save(_\d+)?/.*")


def scan_keras_config(path: Path, config: Any, builtin_classes: Iterable[str]) -> None:
    """Raise `UsageError` if loading a Keras model with this config would run code that is not Keras's own.

    `builtin_classes` names Keras's own classes. An .h5 file records only a layer's class name, and not its module.
    """
    _refuse_if_any(path, list(_config_risks(config, frozenset(builtin_classes))))


def _config_risks(value: Any, builtin_classes: frozenset[str]) -> Iterator[str]:
    """Describe each unsafe layer, function or object in a config, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _config_risks(item, builtin_classes)
    if not isinstance(value, dict):
        return
    kind = value.get("class_name")
    module = value.get("module")
    config = value.get("config")
    name = f" '{config['name']}'" if isinstance(config, dict) and "name" in config else ""
    if kind in _CODE_LAYERS:
        yield f"the {str(kind).strip('_')} layer{name}"
        return
    if kind == "function":
        if not _ALLOWED_MODULE.fullmatch(module or "") or not re.search(r"activations|ops", str(module)):
            yield f"the function {config}"
    elif kind in ("TFOpLambda", "SlicingOpLambda") and isinstance(config, dict):
        function = str(config.get("function"))
        if not _ALLOWED_FUNCTION.fullmatch(function) or _UNSAFE_FUNCTION.search(function):
            yield f"the function tf.{function}"
    elif isinstance(kind, str) and not kind.startswith("__"):
        is_builtin = _ALLOWED_MODULE.fullmatch(module) if isinstance(module, str) else kind in builtin_classes
        if not is_builtin:
            yield f"the custom object {kind}{name}"
    for key, item in value.items():
        if key != "compile_config":  # The model is loaded with compile=False, so Keras never reads this.
            yield from _config_risks(item, builtin_classes)


def scan_graph_def(path: Path, graph: Any) -> None:
    """Raise `UsageError` if a GraphDef, or a function in its library, has an unsafe operator.

    A GraphDef runs in TensorFlow's interpreter, where only a few operators can touch anything but their tensors.
    """
    nodes = [(node.name, node) for node in graph.node]
    nodes += [(function.signature.name, node) for function in graph.library.function for node in function.node_def]
    _refuse_if_any(path, [f"the operator {node.op}" for owner, node in nodes if _is_unsafe(node, owner)])


def _is_unsafe(node: Any, owner: str) -> bool:
    """Check one node. `owner` is the name of the function that holds it, or its own name at the top level."""
    is_saver = _SAVER.fullmatch(owner) and node.op in ("SaveV2", "MergeV2Checkpoints")
    prints_to_file: bool = node.op == "PrintV2" and node.attr["output_stream"].s.startswith(b"file:")
    return (node.op in _UNSAFE_OPERATORS and not is_saver) or prints_to_file


def _refuse_if_any(path: Path, risks: list[str]) -> None:
    if risks:
        raise UsageError(
            f"{path} holds code, or can access other files: {listing(dict.fromkeys(risks))}. "
            "If you trust the file, pass --trust-code."
        )
