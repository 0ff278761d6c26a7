"""The `inductor` backend: `torch.compile` of the user's own module, with its graph breaks."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from convcheck.errors import Unavailable, Unsupported
from convcheck.graph.model import Graph
from convcheck.plugins import Backend, Build

_REPRODUCER = """def run(model, inputs):
    import runpy

    import torch

    print("torch", torch.__version__)
    module = runpy.run_path(str(model))["Model"]().eval()
    with torch.no_grad():
        return torch.compile(module, mode={mode!r})(*map(torch.from_numpy, inputs.values()))
"""


@dataclass(frozen=True)
class Inductor(Backend):
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"

    libraries: ClassVar[tuple[str, ...]] = ("torch",)

    @property
    def source_form(self) -> str:
        return "torch.module"

    def require(self) -> None:
        if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"])):
            raise Unavailable("torch.compile needs a C++ compiler. Install g++, or name another in CXX")
        from . import compiling  # noqa: F401

    def reproducer(self) -> str:
        return _REPRODUCER.format(mode=self.mode)

    def build(self, graph: Graph) -> Build:
        raise Unsupported("inductor compiles a torch module, and not the graph")

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        from .compiling import compile_module

        return compile_module(path, inputs, outputs, self.mode)
