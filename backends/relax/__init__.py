"""The `relax` backend: TVM's Relax virtual machine. It is also the host for accelerators' regions."""

import importlib.util
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import onnx_ir as ir

from convcheck.errors import Unavailable, UsageError
from convcheck.graph.model import Graph, input_specs
from convcheck.graph.origin import count_operators
from convcheck.graph.precision import SUMS, compute_in_float32, reads_type
from convcheck.plugins import Backend, Build, Profiler, RegionCall, Runner, Tuning
from convcheck.tensors import Tensors

from .reproducers import script

_SCRIPT, _LIBRARY = "module.py", "model.so"
_HOST_SCRIPT, _HOST_LIBRARY = "host.py", "host.so"
_NO_CALLS: Mapping[str, RegionCall] = MappingProxyType({})


@dataclass(frozen=True)
class Relax(Backend):
    pipeline: Literal["default", "stock"] = "default"
    importer: Literal["graph", "torch"] = "graph"
    tuning: Path | None = None

    libraries: ClassVar[tuple[str, ...]] = ("apache-tvm", "apache-tvm-ffi")
    needs_fixed_shapes: ClassVar[bool] = True
    host_files: ClassVar[tuple[str, ...]] = (_HOST_SCRIPT, "host.safetensors", _HOST_LIBRARY)

    def __post_init__(self) -> None:
        if self.tuning is not None and self.pipeline == "stock":
            raise UsageError("relax:pipeline=stock is plain tvm.compile, so tuning cannot apply. Leave one option out.")
        if self.tuning is not None and not (self.tuning / "winners.json").is_file():
            raise UsageError(f"{self.tuning} holds no finished tuning. Give the folder that convcheck tune names.")

    @property
    def source_form(self) -> str | None:
        return "torch.export" if self.importer == "torch" else None

    @property
    def is_tunable(self) -> bool:
        return (self.pipeline, self.importer) == ("default", "graph")

    def require(self) -> None:
        # TVM imports torch if it can, which takes as long as the rest and serves only its torch importer.
        blocks_torch = "torch" not in sys.modules and "tvm" not in sys.modules and self.importer != "torch"
        if blocks_torch:
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            from . import building  # noqa: F401
        finally:
            if blocks_torch:
                del sys.modules["torch"]

    def reproducer(self) -> str:
        return script(self.importer)

    def without_our_kernels(self) -> dict[str, str] | None:
        return None if self.pipeline == "stock" else {"pipeline": "stock"}

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        from .importer import lacks

        return lacks(self._widened(graph)[0])

    def build(self, graph: Graph, calls: Mapping[str, RegionCall] = _NO_CALLS) -> Build:
        from .building import started

        program, notes = self._compiled(graph)
        return started(program, calls, notes)

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        from .building import compiled, started
        from .importer import import_program

        program, notes = compiled(self, import_program(path), (inputs, outputs))
        return started(program, {}, ("built by TVM's torch importer, not from the graph", *notes))

    def cache_key(self) -> object:
        from .keeping import can_link
        from .machine import this_cpu

        winners = self.tuning and (self.tuning / "winners.json").read_text()
        return (str(this_cpu()), platform.platform(), winners) if can_link() and self.is_tunable else None

    def keep(self, graph: Graph, folder: Path) -> Build:
        from .building import started
        from .keeping import keep

        program, notes = self._compiled(graph, lifts=True)
        return started(keep(program, folder), {}, notes)

    def restore(self, folder: Path) -> Build:
        from .building import started
        from .keeping import restore

        return started(restore(folder), {})

    def profiler(self, graph: Graph, calls: Mapping[str, RegionCall] = _NO_CALLS) -> Profiler:
        from .building import profiler

        return profiler(self, self._widened(graph)[0], calls)

    def tune(self, graph: Graph, inputs: Tensors, trials: int, folder: Path) -> Tuning:
        from .building import tune

        if importlib.util.find_spec("xgboost") is None:
            raise Unavailable('tuning needs XGBoost. Run pip install ".[tune]" in the convcheck checkout')
        return tune(self._widened(graph)[0], inputs, trials, folder)

    def file_names(self) -> tuple[str, ...]:
        return () if self.source_form else (_SCRIPT, "module.safetensors", _LIBRARY, "run.py")

    def write(self, graph: Graph, folder: Path) -> Build:
        from .building import ends_of, started
        from .machine import Program
        from .writing import write_runner

        notes = self._write(graph, folder / _SCRIPT, folder / _LIBRARY)
        write_runner(folder / "run.py", _LIBRARY, input_specs(graph), ends_of(graph)[1])
        return started(Program(folder / _LIBRARY, *ends_of(graph)), {}, notes)

    def open(self, folder: Path) -> Any:
        from .writing import open_script

        return open_script(folder / _SCRIPT)

    def write_host(self, graph: Graph, folder: Path) -> tuple[str, ...]:
        return self._write(graph, folder / _HOST_SCRIPT, folder / _HOST_LIBRARY)

    def load_host(
        self, folder: Path, inputs: Sequence[str], outputs: Sequence[str], calls: Mapping[str, RegionCall]
    ) -> Runner:
        from .building import started
        from .machine import Program

        return started(Program(folder / _HOST_LIBRARY, inputs, outputs), calls).run

    def _write(self, graph: Graph, script: Path, library: Path) -> tuple[str, ...]:
        """The library is compiled from the files, so that checking it checks them too."""
        from .building import compiled, ends_of
        from .importer import import_graph
        from .keeping import can_link
        from .writing import open_script, write_script

        if not can_link():
            raise Unavailable(f"{library.name} cannot be linked without a C++ compiler. Install g++ or clang")
        graph, notes = self._widened(graph)
        write_script(import_graph(graph), script)
        program, more = compiled(self, open_script(script), ends_of(graph))
        program.executable.export_library(str(library))
        return notes + more + (f"{library.name} is compiled for this CPU's instructions",) * (self.pipeline != "stock")

    def _compiled(self, graph: Graph, lifts: bool = False) -> tuple[Any, tuple[str, ...]]:
        from .building import compiled, ends_of
        from .importer import import_graph

        graph, notes = self._widened(graph)
        program, more = compiled(self, import_graph(graph).module, ends_of(graph), lifts)
        return program, notes + more

    def _widened(self, graph: Graph) -> tuple[Graph, tuple[str, ...]]:
        """TVM's kernels accumulate in the type of their inputs, and its importer has few operators for bfloat16."""
        if self.pipeline == "stock":
            return graph, ()
        graph, nodes = compute_in_float32(graph, lambda n: n.op_type in SUMS or reads_type(n, ir.DataType.BFLOAT16))
        note = f"{count_operators(nodes)} compute and accumulate in float32, and round their results"
        return graph, (note,) * bool(nodes)
