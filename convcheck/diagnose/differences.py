"""One way in which two layers differ, with the edit that would undo it."""

from dataclasses import dataclass
from typing import Literal

from convcheck.diagnose.region import Edit
from convcheck.graph.model import Node


@dataclass(frozen=True)
class Difference:
    hint: str
    node: Node
    """The port's node that is to change."""
    topic: Literal["setting", "weights", "order"] = "setting"
    port_edits: tuple[Edit, ...] = ()
    source_edits: tuple[Edit, ...] = ()
    """Where the port's graph has nothing to edit, the same mistake is made in the source's."""
    subject: str = ""
    """For weights, which of them. `hint` then has `{}` in its place, so that several can share one hint."""
    is_evident: bool = True
    """Whether it is worth naming even if its edit alone does not mend the layer."""


def here_and_there(name: str, in_port: object, in_source: object) -> str:
    return f"{name} is {in_port} here, and {in_source} in the source"
