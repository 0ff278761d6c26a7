"""The `torch` backend: generates the source of an `nn.Module`, and runs that source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from convcheck.graph.model import Graph
from convcheck.plugins import Backend, Build


@dataclass(frozen=True)
class Torch(Backend):
    libraries: ClassVar[tuple[str, ...]] = ("torch",)

    def require(self) -> None:
        import torch  # noqa: F401

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        from .binding import lacks

        return lacks(graph)

    def build(self, graph: Graph) -> Build:
        from .runner import build

        return build(graph)
