"""The `relax` backend: TVM's Relax virtual machine. It is also the host for accelerators' regions."""

import importlib.util
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import onnx_ir as ir

from convcheck.errors import Unavailable, UsageError
from convcheck.graph.model import Graph, Node, input_specs
from convcheck.graph.origin import count_operators
from convcheck.graph.partition import REGION_DOMAIN
from convcheck.graph.precision import SUMS, compute_in_float32, reads_type
from convcheck.plugins import Backend, Build, Profiler, RegionCall, Runner, Tuning
from convcheck.tensors import Tensors

from .reproducers import script

if TYPE_CHECKING:
    from .building import Compiler

_SCRIPT, _HOST_SCRIPT, _HOST_LIBRARY = "module.py", "host.py", "host.so"
_DEVICE_FILES = ("kernels.cl", "kernels.cu", "kernels.metal", "launches.json", "launches.safetensors", "run_opencl.py")
_NO_CALLS: Mapping[str, RegionCall] = MappingProxyType({})
_USUAL_PORT = 9090


@dataclass(frozen=True)
class Relax(Backend):
    pipeline: Literal["default", "stock"] = "default"
    importer: Literal["graph", "torch"] = "graph"
    tuning: Path | None = None
    target: str = "llvm"
    mtriple: str = ""
    mcpu: str = ""
    mattr: tuple[str, ...] = ()
    host: str = ""
    port: int = _USUAL_PORT
    tracker: str = ""
    key: str = ""

    libraries: ClassVar[tuple[str, ...]] = ("apache-tvm", "apache-tvm-ffi")
    variants: ClassVar[tuple[str, ...]] = ("target=opencl", "target=cuda")
    needs_fixed_shapes: ClassVar[bool] = True
    host_files: ClassVar[tuple[str, ...]] = (_HOST_SCRIPT, "host.safetensors", _HOST_LIBRARY)

    def __post_init__(self) -> None:
        faults = {
            "pipeline=stock is plain tvm.compile, so tuning cannot apply. Leave one out": self.tuning
            and self.pipeline == "stock",
            f"{self.tuning} holds no finished tuning. Give the folder that convcheck tune names": self.tuning
            and not (self.tuning / "winners.json").is_file(),
            "mtriple, mcpu and mattr describe a CPU. Put them into the target's table in the config": self.target
            != "llvm"
            and (self.mtriple or self.mcpu or self.mattr),
            'a tracker needs a key and no host, as in relax:tracker="10.0.0.5:9190":key=pi': self.tracker
            and (self.host or not self.key),
            "key and port need a host or a tracker": not (self.host or self.tracker)
            and (self.key or self.port != _USUAL_PORT),
            "a port is a number from 1 to 65535": not 0 < (self.address or ("", 1))[1] < 1 << 16,
        }
        for fault in (fault for fault, applies in faults.items() if applies):
            raise UsageError(f"relax: {fault}.")

    @property
    def address(self) -> tuple[str, int] | None:
        """Of the server or the tracker. With a key, a tracker's port may be given by either option."""
        if found := re.fullmatch(r"(.+):(\d+)", self.tracker):
            return found[1], int(found[2])
        return (self.host or self.tracker, self.port) if self.host or self.tracker else None

    @property
    def exclusive(self) -> object:
        return self.address and (self.address, self.key)

    @property
    def source_form(self) -> str | None:
        return "torch.export" if self.importer == "torch" else None

    @property
    def is_tunable(self) -> bool:
        return (self.pipeline, self.importer, self.target, self.address) == ("default", "graph", "llvm", None)

    def require(self) -> None:
        # TVM imports torch if it can, which takes as long as the rest and serves only its torch importer.
        blocks_torch = "torch" not in sys.modules and "tvm" not in sys.modules and self.importer != "torch"
        if blocks_torch:
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            compiler = self._compiler()
        finally:
            if blocks_torch:
                del sys.modules["torch"]
        compiler.require()

    def reproducer(self) -> str | None:
        return script(self.importer) if self.target == "llvm" and self.address is None else None

    def without_our_kernels(self) -> dict[str, str] | None:
        return None if self.pipeline == "stock" or self.target != "llvm" or self.tuning else {"pipeline": "stock"}

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        from .importer import lacks

        return lacks(self._widened(graph)[0])

    def build(self, graph: Graph, calls: Mapping[str, RegionCall] = _NO_CALLS) -> Build:
        from .building import ends_of
        from .importer import import_graph

        graph, notes = self._widened(graph)
        return _noted(self._compiler().build(import_graph(graph).module, ends_of(graph), calls), notes)

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        from .importer import import_program

        built = self._compiler().build(import_program(path), (inputs, outputs), {})
        return _noted(built, ("built by TVM's torch importer, not from the graph",))

    def cache_key(self) -> object:
        from .keeping import can_link

        winners = self.tuning and (self.tuning / "winners.json").read_text()
        return (str(self._compiler().target), platform.platform(), winners) if self.is_tunable and can_link() else None

    def keep(self, graph: Graph, folder: Path) -> Build:
        from .building import ends_of
        from .importer import import_graph
        from .keeping import keep

        graph, notes = self._widened(graph)
        program, more = self._compiler().compiled(import_graph(graph).module, ends_of(graph), lifts=True)
        return self._compiler().started(keep(program, folder), notes + more, {})

    def restore(self, folder: Path) -> Build:
        from .keeping import restore

        return self._compiler().started(restore(folder), (), {})

    def profiler(self, graph: Graph, calls: Mapping[str, RegionCall] = _NO_CALLS) -> Profiler:
        return self._compiler().profiler(self._widened(graph)[0], calls)

    def tune(self, graph: Graph, inputs: Tensors, trials: int, folder: Path) -> Tuning:
        if importlib.util.find_spec("xgboost") is None:
            raise Unavailable('tuning needs XGBoost. Run pip install ".[tune]" in the convcheck checkout')
        return self._compiler().tune(self._widened(graph)[0], inputs, trials, folder)

    def file_names(self) -> tuple[str, ...]:
        return (
            ()
            if self.source_form
            else (_SCRIPT, "module.safetensors", "model.so", "model.tar", "run.py", *_DEVICE_FILES)
        )

    def write(self, graph: Graph, folder: Path) -> Build:
        """For a board, the objects are packed in model.tar, which TVM links there."""
        from .targets import needs_launcher
        from .writing import write_runner

        (graph, notes), compiler = self._widened(graph), self._compiler()
        if self.address is None and needs_launcher(compiler.target):
            return _noted(compiler.write_launches(graph, folder / _SCRIPT), notes)
        program, more = compiler.write(graph, folder / _SCRIPT, folder / ("model.tar" if self.address else "model.so"))
        write_runner(folder / "run.py", program, input_specs(graph))
        return compiler.started(program, notes + more, {})

    def open(self, folder: Path) -> Any:
        from .writing import open_script

        return open_script(folder / _SCRIPT)

    def write_host(self, graph: Graph, folder: Path) -> tuple[str, ...]:
        graph, notes = self._widened(graph)
        return notes + self._compiler().write(graph, folder / _HOST_SCRIPT, folder / _HOST_LIBRARY)[1]

    def load_host(
        self, folder: Path, inputs: Sequence[str], outputs: Sequence[str], calls: Mapping[str, RegionCall]
    ) -> Runner:
        from .machine import Program

        return self._compiler().started(Program(folder / _HOST_LIBRARY, inputs, outputs), (), calls).run

    def _compiler(self) -> "Compiler":
        from .building import Compiler

        return Compiler(self)

    def _widened(self, graph: Graph) -> tuple[Graph, tuple[str, ...]]:
        """TVM's kernels accumulate in the type of their inputs, and its importer has few operators for bfloat16."""
        if self.pipeline == "stock":
            return graph, ()
        graph, nodes = compute_in_float32(graph, _needs_float32)
        note = f"{count_operators(nodes)} compute and accumulate in float32, and round their results"
        return graph, (note,) * bool(nodes)


def _needs_float32(node: Node) -> bool:
    return node.domain != REGION_DOMAIN and (node.op_type in SUMS or reads_type(node, ir.DataType.BFLOAT16))


def _noted(built: Build, notes: tuple[str, ...]) -> Build:
    return replace(built, notes=notes + built.notes)
