"""The `tensorflow` backend: generates the source of a `tf.Module`, and runs that source or its SavedModel."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph
from convcheck.plugins import Backend, Build

from .source import SAVED_MODEL, SOURCE, WEIGHTS, lacks


@dataclass(frozen=True)
class TensorFlow(Backend):
    libraries: ClassVar[tuple[str, ...]] = ("tensorflow", "tensorflow-cpu")
    needs_fixed_shapes: ClassVar[bool] = True

    def require(self) -> None:
        if importlib.util.find_spec("tensorflow") is None:
            raise Unavailable('TensorFlow is not installed. Run pip install ".[tensorflow]" in the convcheck checkout')
        from . import runner  # noqa: F401

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        return lacks(graph)

    def build(self, graph: Graph) -> Build:
        from .runner import make_module, runner_of

        return Build(runner_of(make_module(graph), graph))

    def file_names(self) -> tuple[str, ...]:
        return SOURCE, WEIGHTS, SAVED_MODEL

    def write(self, graph: Graph, folder: Path) -> Build:
        from .runner import runner_of, write_module

        return Build(runner_of(write_module(graph, folder), graph))

    def open(self, folder: Path) -> Any:
        from .runner import open_module

        return open_module(folder)
