"""Plans: the precision or the place in which some nodes must run, for one model and one backend.

`marked` applies a plan by marking its nodes. The passes and builds read those marks.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from convcheck.errors import UsageError, listing
from convcheck.files import read_model, require_readable
from convcheck.graph.model import Graph, Node

Action = Literal["float32", "host", "unfuse", "rewrite", "onnxruntime", "torch"]
ENGINES: tuple[Action, ...] = ("onnxruntime", "torch")
WORDS: dict[Action, str] = {
    "float32": "keep in float32",
    "host": "keep off the accelerator",
    "unfuse": "stop fusion after",
    "rewrite": "rewrite into equivalent operators",
    "onnxruntime": "run on ONNX Runtime",
    "torch": "run on torch",
}
VERSION = 1
Magnitude = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class Remedy(_Record):
    """One step of a plan: an action, and the ids of the nodes that it applies to."""

    action: Action
    nodes: tuple[str, ...]
    what: tuple[str, ...] = ()
    """A description of each node, for people to read."""
    why: str = ""
    """The reason for the step, for people to read."""


class Plan(_Record):
    """The contents of a plan file."""

    format: Literal["convcheck-plan"] = "convcheck-plan"
    version: int = VERSION
    model: str
    fingerprint: str
    backend: str
    steps: tuple[Remedy, ...] = ()
    ranges: tuple[tuple[str, Magnitude], ...] = pydantic.Field(default=(), exclude_if=lambda ranges: not ranges)
    """For int8, each calibrated tensor with the magnitude that it is clipped at. Other plans lack the key."""

    def nodes(self, action: Action) -> set[str]:
        """Get the ids of the nodes that `action` applies to."""
        return {name for step in self.steps if step.action == action for name in step.nodes}

    def with_step(self, step: Remedy) -> Self:
        return self.model_copy(update={"steps": (*self.steps, step)})

    def summary(self) -> list[str]:
        """Describe each step in one line."""
        return [f"{WORDS[step.action]}: {listing(step.what or step.nodes, 4)}" for step in self.steps]

    def require_model(self, fingerprint: str, graph: Graph | None, label: str) -> None:
        """Raise `UsageError` unless the plan was made for this model, and the graph has all of the plan's nodes."""
        if fingerprint != self.fingerprint:
            raise UsageError(
                f"the plan was made for another model ({self.model}), or {label} has changed since. Run repair again."
            )
        if graph is None:
            return
        planned = {name for step in self.steps for name in step.nodes}
        missing = planned - {node.name for node in graph.graph}
        if missing:
            raise UsageError(
                f"the plan names nodes that the graph for these inputs lacks: {listing(sorted(missing))}. "
                "Run repair again."
            )


def read_plan(path: Path) -> Plan:
    class Header(pydantic.BaseModel):
        format: Literal["convcheck-plan"]
        version: int

    require_readable(path, "--plan")
    version = read_model(path, Header).version
    if version != VERSION:
        raise UsageError(
            f"{path} is a plan of version {version}, and this convcheck reads {VERSION}. Upgrade convcheck."
        )
    return read_model(path, Plan)


def marked(graph: Graph, plan: Plan | None) -> Graph:
    """Copy the graph, and mark each node with the plan's actions for it.

    The marks are node metadata, so passes copy them with the origin to the nodes that replace a marked node.
    """
    if plan is None:
        return graph
    graph = graph.clone()
    for action in WORDS:
        names = plan.nodes(action)
        for node in graph.graph:
            if node.name in names:
                node.metadata_props[f"convcheck.plan.{action}"] = "1"
    return graph


def is_marked(node: Node, action: Action) -> bool:
    return f"convcheck.plan.{action}" in node.metadata_props
