"""A plan pins nodes to a precision or a place, for one model and one backend. Applied, it is marks on the nodes."""

from pathlib import Path
from typing import Literal, Self

import pydantic

from convcheck.errors import UsageError, listing
from convcheck.files import read_model, require_readable
from convcheck.graph.model import Graph, Node

Action = Literal["float32", "host", "unfuse", "rewrite", "onnxruntime", "torch"]
ENGINES: tuple[Action, ...] = ("onnxruntime", "torch")
WORDS: dict[Action, str] = {
    "float32": "keep in float32",
    "host": "keep off the accelerator",
    "unfuse": "break the fusion behind",
    "rewrite": "rewrite into equivalent operators",
    "onnxruntime": "run on ONNX Runtime",
    "torch": "run on torch",
}
VERSION = 1


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class Remedy(_Record):
    action: Action
    nodes: tuple[str, ...]
    what: tuple[str, ...] = ()
    """The nodes in words, for the reader. So is `why`."""
    why: str = ""


class Plan(_Record):
    format: Literal["convcheck-plan"] = "convcheck-plan"
    version: int = VERSION
    model: str
    fingerprint: str
    backend: str
    steps: tuple[Remedy, ...] = ()

    def nodes(self, action: Action) -> set[str]:
        return {name for step in self.steps if step.action == action for name in step.nodes}

    def with_step(self, step: Remedy) -> Self:
        return self.model_copy(update={"steps": (*self.steps, step)})

    def summary(self) -> list[str]:
        return [f"{WORDS[step.action]}: {listing(step.what or step.nodes, 4)}" for step in self.steps]

    def require_model(self, fingerprint: str, graph: Graph | None, label: str) -> None:
        missing = {name for step in self.steps for name in step.nodes} - {
            node.name for node in (graph.graph if graph else ())
        }
        if fingerprint != self.fingerprint:
            raise UsageError(
                f"the plan was made for another model ({self.model}), or {label} has changed since. Run repair again."
            )
        if missing and graph is not None:
            raise UsageError(
                f"the plan names nodes that the graph for these inputs lacks: {listing(sorted(missing))}. "
                "Run repair again."
            )


def read_plan(path: Path) -> Plan:
    class Head(pydantic.BaseModel):
        format: Literal["convcheck-plan"]
        version: int

    require_readable(path, "--plan")
    if (version := read_model(path, Head).version) != VERSION:
        raise UsageError(
            f"{path} is a plan of version {version}, and this convcheck reads {VERSION}. Upgrade convcheck."
        )
    return read_model(path, Plan)


def marked(graph: Graph, plan: Plan | None) -> Graph:
    """The marks go with an origin to every node that a pass puts in a node's place."""
    if plan is None:
        return graph
    graph = graph.clone()
    for action in WORDS:
        names = plan.nodes(action)
        for node in (node for node in graph.graph if node.name in names):
            node.metadata_props[f"convcheck.plan.{action}"] = "1"
    return graph


def is_marked(node: Node, action: Action) -> bool:
    return f"convcheck.plan.{action}" in node.metadata_props
