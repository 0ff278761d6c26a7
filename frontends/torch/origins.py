"""Reading a node's origin from the metadata that torch's exporters leave on it."""

import ast
import re
from pathlib import Path

import torch

from convcheck.graph.model import Node
from convcheck.graph.origin import Origin

from . import private

WRAPPED = "_source"
"""The name of the user's model inside the wrapper that is exported."""

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)


def exported_origin(node: Node) -> Origin:
    """Get the origin of an ONNX node from the exporter that is built on torch.export."""
    metadata = node.metadata_props
    # Both lists run from the outermost module to the innermost, and end with the operator itself.
    scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
    classes = ast.literal_eval(metadata.get("pkg.torch.onnx.class_hierarchy", "[]"))
    modules = scopes[:-1]
    module = modules[-1] if modules and private.PLACEHOLDER_SCOPE not in modules[-1] else ""
    line = _innermost_user_line(metadata.get("pkg.torch.onnx.stack_trace", ""))
    operator = classes[-1] if classes else node.op_type
    return Origin(_without_wrapper(module), line, operator)


def fx_origin(node: torch.fx.Node) -> Origin:
    """Get the origin of a node in an exported program."""
    module_stack = node.meta.get("nn_module_stack") or {}
    modules = [path for path, _ in module_stack.values()]
    module = modules[-1] if modules else ""
    line = _innermost_user_line(node.meta.get("stack_trace") or "")
    return Origin(_without_wrapper(module), line, str(node.target))


def traced_origin(node: Node) -> Origin:
    """Get the origin of an ONNX node from the tracing exporter, which records only a module path in the name.

    A scope may repeat its parent's name: `/layer1/layer1.0/conv1/Conv` is the module `layer1.0.conv1`.
    """
    parts: list[str] = []
    for scope in (node.name or "").strip("/").split("/")[:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return Origin(_without_wrapper(".".join(parts)), operator=node.op_type)


def _innermost_user_line(stack_trace: str) -> str:
    """Find the last frame that is in the user's code, as `file:line`."""
    for file, line in reversed(re.findall(r'File "(.+?)", line (\d+)', stack_trace)):
        if _is_user_file(file):
            return f"{Path(file).name}:{line}"
    return ""


def _is_user_file(file: str) -> bool:
    # An exported program may have been saved on another machine, where torch was installed in another folder.
    in_torch = re.search(r"(^|-packages/)torch/|^<", file.replace("\\", "/"))
    return not in_torch and not any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _without_wrapper(module: str) -> str:
    return module.removeprefix(WRAPPED).removeprefix(".")
