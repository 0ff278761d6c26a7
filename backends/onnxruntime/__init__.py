"""The `onnxruntime` backend, and the plain evaluator, which is the same with optimizations off."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import onnx
import onnx_ir as ir

from convcheck.graph import storage
from convcheck.graph.model import Graph, name_of, weight_bytes
from convcheck.graph.origin import count_operators
from convcheck.graph.precision import compute_in_float32, reads_type
from convcheck.plugins import Backend, Build, Profiler

_FILE = "model.onnx"
_REPRODUCER = """def run(model, inputs):
    import onnxruntime

    print("ONNX Runtime", onnxruntime.__version__)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"]).run(None, inputs)
"""


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    libraries: ClassVar[tuple[str, ...]] = ("onnxruntime",)
    optimizes: ClassVar[bool] = True

    @property
    def newest_opset(self) -> int:
        from .session import newest_opset

        return newest_opset()

    def require(self) -> None:
        from . import session  # noqa: F401

    def reproducer(self) -> str:
        return _REPRODUCER.format(level="ORT_ENABLE_ALL" if self.optimizes else "ORT_DISABLE_ALL")

    def remarks(self, graph: Graph) -> tuple[str, ...]:
        """It has no table to ask, and refuses a graph as a whole."""
        self.build(graph)
        return ()

    def build(self, graph: Graph) -> Build:
        from .session import open_session

        graph, widened = compute_in_float32(graph, lambda node: reads_type(node, ir.DataType.BFLOAT16))
        notes = (
            [f"for lack of bfloat16 kernels, {count_operators(widened)} compute in float32 on rounded values"]
            if widened
            else []
        )
        if self.optimizes and any(reads_type(node, ir.DataType.FLOAT16) for node in graph.graph):
            notes.append("on the CPU, ONNX Runtime computes most float16 operators in float32")
        if weight_bytes(graph) <= storage.LARGEST_MESSAGE:
            return replace(
                open_session(storage.to_proto(graph).SerializeToString(), self.optimizes), notes=tuple(notes)
            )
        with tempfile.TemporaryDirectory() as folder:
            storage.save(graph, path := Path(folder, "graph.onnx"))
            return replace(open_session(str(path), self.optimizes), notes=tuple(notes))

    def profiler(self, graph: Graph) -> Profiler:
        from .session import profile

        model = storage.to_proto(graph).SerializeToString()
        # It names a kernel in its blocked layout after the result.
        makers = {f"{value.name}_nchwc": (name_of(node),) for node in graph.graph for value in node.outputs}
        return lambda inputs, _: [
            replace(event, nodes=makers.get(event.nodes[0], event.nodes))
            for event in profile(model, self.optimizes, inputs)
        ]

    def file_names(self) -> tuple[str, ...]:
        return _FILE, f"{_FILE}.data"

    def write(self, graph: Graph, folder: Path) -> Build:
        storage.export(graph, folder / _FILE)
        return self.build(storage.load(folder / _FILE))

    def open(self, folder: Path) -> onnx.ModelProto:
        return onnx.load(folder / _FILE)

    def build_from_source(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Build:
        """An ONNX file names its own inputs and outputs."""
        from .session import open_session

        return open_session(str(path), self.optimizes)


@dataclass(frozen=True)
class PlainOnnxRuntime(OnnxRuntime):
    optimizes: ClassVar[bool] = False
