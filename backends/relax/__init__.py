"""The `relax` backend: TVM's Relax virtual machine on the CPU. It is also the host for accelerators' regions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import onnx_ir as ir

from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.graph.origin import count_operators
from convcheck.graph.precision import SUMS, compute_in_float32, reads_type
from convcheck.plugins import Backend, Build, RegionCall, Runner

from .reproducers import script

_SCRIPT, _LIBRARY = "module.py", "model.so"
_HOST_SCRIPT, _HOST_LIBRARY = "host.py", "host.so"


@dataclass(frozen=True)
class Relax(Backend):
    pipeline: Literal["default", "stock"] = "default"
    importer: Literal["graph", "torch"] = "graph"

    libraries: ClassVar[tuple[str, ...]] = ("apache-tvm", "apache-tvm-ffi")
    needs_fixed_shapes: ClassVar[bool] = True
    host_files: ClassVar[tuple[str, ...]] = (_HOST_SCRIPT, "host.safetensors", _HOST_LIBRARY)

    @property
    def source_form(self) -> str | None:
        return "torch.export" if self.importer == "torch" else None

    def require(self) -> None:
        from . import importer, machine  # noqa: F401

    def reproducer(self) -> str:
        return script(self.importer)

    def without_our_kernels(self) -> dict[str, str] | None:
        return None if self.pipeline == "stock" else {"pipeline": "stock"}

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        from .importer import lacks

        return lacks(self._widened(graph)[0])

    def build(self, graph: Graph, calls: Mapping[str, RegionCall] = MappingProxyType({})) -> Build:
        from .importer import import_graph

        graph, notes = self._widened(graph)
        return Build(_start(self._compile(import_graph(graph)[0]), *_ends(graph), calls), notes)

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        from .importer import import_program

        run = _start(self._compile(import_program(path)), inputs, outputs, {})
        return Build(run, ("built by TVM's torch importer, not from the graph",))

    def file_names(self) -> tuple[str, ...]:
        return () if self.source_form else (_SCRIPT, "module.safetensors", _LIBRARY, "run.py")

    def write(self, graph: Graph, folder: Path) -> Build:
        from .writing import write_runner

        notes = self._write(graph, folder / _SCRIPT, folder / _LIBRARY)
        write_runner(folder / "run.py", _LIBRARY, input_specs(graph), _ends(graph)[1])
        return Build(_start(folder / _LIBRARY, *_ends(graph), {}), notes)

    def open(self, folder: Path) -> Any:
        from .writing import open_script

        return open_script(folder / _SCRIPT)

    def write_host(self, graph: Graph, folder: Path) -> tuple[str, ...]:
        return self._write(graph, folder / _HOST_SCRIPT, folder / _HOST_LIBRARY)

    def load_host(
        self, folder: Path, inputs: Sequence[str], outputs: Sequence[str], calls: Mapping[str, RegionCall]
    ) -> Runner:
        return _start(folder / _HOST_LIBRARY, inputs, outputs, calls)

    def _write(self, graph: Graph, script: Path, library: Path) -> tuple[str, ...]:
        from .importer import import_graph
        from .writing import write_library, write_script

        graph, notes = self._widened(graph)
        write_script(*import_graph(graph), script)
        write_library(script, self._compile, library)
        return notes + (f"{library.name} is compiled for this CPU's instructions",) * (self.pipeline != "stock")

    def _compile(self, module: Any) -> Any:
        from .machine import compile_module

        return compile_module(module, stock=self.pipeline == "stock")

    def _widened(self, graph: Graph) -> tuple[Graph, tuple[str, ...]]:
        """TVM's kernels accumulate in the type of their inputs, and its importer has few operators for bfloat16."""
        if self.pipeline == "stock":
            return graph, ()
        graph, nodes = compute_in_float32(graph, lambda n: n.op_type in SUMS or reads_type(n, ir.DataType.BFLOAT16))
        note = f"{count_operators(nodes)} compute and accumulate in float32, and round their results"
        return graph, (note,) * bool(nodes)


def _ends(graph: Graph) -> tuple[list[str], list[str]]:
    return [spec.name for spec in input_specs(graph)], [spec.name for spec in output_specs(graph)]


def _start(executable: Any, inputs: Sequence[str], outputs: Sequence[str], calls: Mapping[str, RegionCall]) -> Runner:
    from .machine import start
    from .regions import Regions

    with Regions(calls) as regions:
        return functools.partial(regions.run, start(executable, inputs, outputs))
