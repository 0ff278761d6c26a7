"""The `relax` backend: TVM's Relax virtual machine on the CPU. It is also the host for accelerators' regions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, Literal

import onnx_ir as ir

from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.graph.origin import count_operators
from convcheck.graph.precision import SUMS, compute_in_float32, reads_type
from convcheck.plugins import Backend, Build, Runner


@dataclass(frozen=True)
class Relax(Backend):
    pipeline: Literal["default", "stock"] = "default"
    importer: Literal["graph", "torch"] = "graph"

    libraries: ClassVar[tuple[str, ...]] = ("apache-tvm", "apache-tvm-ffi")
    needs_fixed_shapes: ClassVar[bool] = True

    @property
    def source_form(self) -> str | None:
        return "torch.export" if self.importer == "torch" else None

    def require(self) -> None:
        from . import importer, machine  # noqa: F401

    def lacks(self, graph: Graph) -> Mapping[str, str]:
        from .importer import lacks

        return lacks(graph)

    def build(self, graph: Graph, engines: Mapping[str, Runner] = MappingProxyType({})) -> Build:
        from .importer import import_graph
        from .machine import compile_module, start
        from .regions import Regions

        notes = []
        if self.pipeline != "stock":
            # TVM's kernels accumulate in the type of their inputs, and its importer has few operators for bfloat16.
            graph, widened = compute_in_float32(
                graph, lambda n: n.op_type in SUMS or reads_type(n, ir.DataType.BFLOAT16)
            )
            if widened:
                notes.append(f"{count_operators(widened)} compute and accumulate in float32, and round their results")
        with Regions(graph, engines) as regions:
            executable = compile_module(import_graph(graph, regions.functions), stock=self.pipeline == "stock")
            run = start(executable, [s.name for s in input_specs(graph)], [s.name for s in output_specs(graph)])
        return Build(functools.partial(regions.run, run), tuple(notes))

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        from .importer import import_program
        from .machine import compile_module, start

        executable = compile_module(import_program(path), stock=self.pipeline == "stock")
        return Build(start(executable, inputs, outputs), ("built by TVM's torch importer, not from the graph",))
