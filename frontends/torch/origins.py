"""Reading a node's origin from the metadata that torch's exporters leave on it."""

import ast
import re

import torch

from convcheck.graph.model import Node
from convcheck.graph.origin import Origin, own_line

from . import private

WRAPPED = "_source"
"""The name of the user's model inside the wrapper that is exported."""


def exported_origin(node: Node) -> Origin:
    """Get the origin of an ONNX node from the exporter that is built on torch.export."""
    metadata = node.metadata_props
    # Both lists run from the outermost module to the innermost, and end with the operator itself.
    scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
    classes = ast.literal_eval(metadata.get("pkg.torch.onnx.class_hierarchy", "[]"))
    modules = scopes[:-1]
    module = modules[-1] if modules and private.PLACEHOLDER_SCOPE not in modules[-1] else ""
    line = _line_in(metadata.get("pkg.torch.onnx.stack_trace", ""))
    operator = classes[-1] if classes else node.op_type
    return Origin(_without_wrapper(module), line, operator)


def fx_origin(node: torch.fx.Node) -> Origin:
    """Get the origin of a node in an exported program."""
    module_stack = node.meta.get("nn_module_stack") or {}
    modules = [path for path, _ in module_stack.values()]
    module = modules[-1] if modules else ""
    line = _line_in(node.meta.get("stack_trace") or "")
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


def _line_in(stack_trace: str) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)(?:, in (\S+))?', stack_trace)
    return own_line([(file, int(line), function) for file, line, function in frames])


def _without_wrapper(module: str) -> str:
    return module.removeprefix(WRAPPED).removeprefix(".")
