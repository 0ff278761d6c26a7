"""Where each node came from in the user's model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from convcheck.errors import counted, listing
from convcheck.graph.model import Graph, Node, Value, all_nodes, bodies, name_of

_FIELDS = ("module", "source", "operator")
_SOURCE_NAME = "convcheck.source_name"
_PARENT = "convcheck.parent"
_FRAMEWORKS = frozenset({"python", "convcheck", "torch", "tensorflow", "keras", "tf_keras", "numpy", "optree"})
# In a checkout, the plug-in folders lie beside the core.
_OUR_FOLDERS = tuple(f"{Path(__file__).parents[2] / name}/" for name in ("convcheck", "frontends", "backends"))


@dataclass(frozen=True)
class Origin:
    """The module, source line and operator that a node was translated from."""

    module: str = ""
    """A module path or a layer name."""
    source: str = ""
    """`file:line`."""
    operator: str = ""
    """The operator in the source's framework."""

    @property
    def place(self) -> str:
        """The module and the source line, as in `decoder.up, net.py:41`."""
        return ", ".join(filter(None, [self.module, self.source]))


def own_line(frames: Sequence[tuple[str, int, str]]) -> str:
    """Pick the model's own line, as `file:line`, from a stack of files, lines and functions. The outermost comes first.

    That is the innermost line in the package of the model's class. The files that are not installed count as one.
    """
    packages = [(package_of(file), file, line, function) for file, line, function in frames]
    outside = [frame for frame in packages if frame[0] not in _FRAMEWORKS]
    model = next((frame for frame in outside if frame[3] in ("forward", "call")), outside[0] if outside else None)
    for package, file, line, _ in reversed(outside):
        if model is not None and package == model[0]:
            return f"{PurePosixPath(_with_slashes(file)).name}:{line}"
    return ""


def package_of(file: str) -> str:
    """Name the installed package that a file is in, also on another machine. Return "" for a file of the user's."""
    file = _with_slashes(file)
    if found := re.search(r"-packages/([^/.]+)|^(torch)/", file):
        return found[1] or found[2]
    if file.startswith("<") and not file.startswith("<ipython"):
        return "python"
    if re.search(r"/lib/python3\.\d+/|__autograph_generated", file):
        return "python"
    return "convcheck" if file.startswith(_OUR_FOLDERS) else ""


def is_framework(file: str) -> bool:
    return package_of(file) in _FRAMEWORKS


def _with_slashes(file: str) -> str:
    return file.replace("\\", "/")


def origin_of(node: Node) -> Origin:
    return Origin(*(node.metadata_props.get(f"convcheck.{name}", "") for name in _FIELDS))


def set_origin(node: Node, origin: Origin) -> None:
    """Store the origin in the node's metadata, where it survives cloning and saving."""
    for name in _FIELDS:
        if text := getattr(origin, name):
            node.metadata_props[f"convcheck.{name}"] = text


def with_parents(graph: Graph) -> Graph:
    """Copy the graph, and make each node the parent of the nodes that passes will derive from it.

    The parent is node metadata, which passes hand on with the origin. An id cannot tell it, since ONNX names may
    hold any separator. The nodes in a branch or loop body have the top-level node as their parent.
    """
    graph = graph.clone()
    for node in graph.graph:
        nested = (inner for body in bodies(node) for inner in body.all_nodes())
        for member in (node, *nested):
            member.metadata_props[_PARENT] = name_of(node)
    return graph


def parent_of(node: Node) -> str:
    """Get the id of the node that `node` was derived from since `with_parents`, or else its own."""
    return node.metadata_props.get(_PARENT) or name_of(node)


def inherit_parent(node: Node, replaced: Node) -> None:
    """Give `node` the parent of the node that it replaces or serves, unless it has a parent already."""
    if _PARENT in replaced.metadata_props:
        node.metadata_props.setdefault(_PARENT, replaced.metadata_props[_PARENT])


def source_name_of(value: Value) -> str:
    """Get the name of the tensor in the source's own framework."""
    return value.metadata_props.get(_SOURCE_NAME) or name_of(value)


def keep_source_name(value: Value) -> None:
    """Record the value's current name for `source_name_of`. Call this before renaming the value."""
    value.metadata_props.setdefault(_SOURCE_NAME, value.name or "")


def describe(node: Node) -> str:
    """Describe a node for a message, as in `Resize 'n3' (decoder.up, net.py:41)`."""
    place = origin_of(node).place
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    text = f"{operator} '{node.name}'"
    return f"{text} ({place})" if place else text


def describe_reasons(graph: Graph, reasons: Mapping[str, str]) -> list[str]:
    """Write one line for each pair of operator and reason. `reasons` is keyed by node id."""
    groups: dict[tuple[str, str], list[Node]] = {}
    for node in all_nodes(graph):
        if node.name in reasons:
            groups.setdefault((node.op_type, reasons[name_of(node)]), []).append(node)
    return [f"{listing(map(describe, nodes), 2)}: {reason}" for (_, reason), nodes in groups.items()]


def count_operators(nodes: list[Node]) -> str:
    """Summarize nodes for a message, as in `3 nodes (Conv, Gemm)`."""
    return f"{counted(len(nodes), 'node')} ({listing(sorted({node.op_type for node in nodes}))})"
