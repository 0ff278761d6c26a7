"""The `torch` backend: generates the source of an `nn.Module`, and runs that source."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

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
        from .runner import make_module, runner_of

        return Build(runner_of(make_module(graph), graph))

    def file_names(self) -> tuple[str, ...]:
        return "model.py", "weights.safetensors"

    def write(self, graph: Graph, folder: Path) -> Build:
        from .runner import runner_of, write_module

        write_module(graph, folder)
        return Build(runner_of(self.open(folder), graph))

    def open(self, folder: Path) -> Any:
        from .runner import open_module

        return open_module(folder)
