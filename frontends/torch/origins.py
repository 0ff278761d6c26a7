"""Origins, from what torch's exporters leave on each node."""

import ast
import re
from pathlib import Path

import torch

from convcheck.graph.model import Node
from convcheck.graph.origin import Origin

WRAPPED = "_source"
"""The name of the user's model inside the wrapper that is exported."""

_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent)


def exported_origin(node: Node) -> Origin:
    notes = node.metadata_props
    scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    module = scopes[-1] if scopes and "metadata_hook" not in scopes[-1] else ""
    classes = ast.literal_eval(notes.get("pkg.torch.onnx.class_hierarchy", "[]"))
    line = _users_line(notes.get("pkg.torch.onnx.stack_trace", ""))
    return Origin(_unwrapped(module), line, classes[-1] if classes else node.op_type)


def fx_origin(node: torch.fx.Node) -> Origin:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Origin(
        _unwrapped(paths[-1] if paths else ""), _users_line(node.meta.get("stack_trace") or ""), str(node.target)
    )


def _users_line(trace: str) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', trace)
    return next((f"{Path(file).name}:{line}" for file, line in reversed(frames) if _is_the_users(file)), "")


def _is_the_users(file: str) -> bool:
    """An exported program may have been saved on another machine, with torch in another place."""
    in_torch = re.search(r"(^|-packages/)torch/|^<", file.replace("\\", "/"))
    return not in_torch and not any(Path(file).is_relative_to(folder) for folder in _NOT_THE_USERS)


def traced_origin(node: Node) -> Origin:
    """The tracing exporter keeps only module paths, as in `/layer1/layer1.0/conv1/Conv`."""
    parts: list[str] = []
    for scope in (node.name or "").strip("/").split("/")[:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return Origin(_unwrapped(".".join(parts)), operator=node.op_type)


def _unwrapped(module: str) -> str:
    return module.removeprefix(WRAPPED).removeprefix(".")
