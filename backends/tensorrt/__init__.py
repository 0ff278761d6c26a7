"""The `tensorrt` accelerator."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph, Node
from convcheck.plugins import Accelerator, Runner

from .support import NEWEST_OPSET, declines

_REPRODUCER = """def run(model, inputs):
    import onnx
    import tensorrt
    from polygraphy.backend import trt

    print("TensorRT", tensorrt.__version__)
    network = trt.network_from_onnx_path(str(model), strongly_typed=True)
    with trt.TrtRunner(trt.engine_from_network(network, trt.CreateConfig(tf32={tf32}))) as runner:
        results = runner.infer(inputs)
        return [results[output.name].copy() for output in onnx.load(model).graph.output]
"""


@dataclass(frozen=True)
class TensorRT(Accelerator):
    tf32: bool = field(default=False, metadata={"option": False})

    libraries: ClassVar[tuple[str, ...]] = ("tensorrt", "polygraphy")

    @property
    def newest_opset(self) -> int:
        return NEWEST_OPSET

    def require(self) -> None:
        # Polygraphy imports TensorRT lazily, and may try to install it.
        if not all(map(importlib.util.find_spec, ("tensorrt", "polygraphy"))):
            raise Unavailable(
                "TensorRT did not run: it is not installed. On a machine with an NVIDIA GPU, "
                'run pip install ".[tensorrt]" in the convcheck checkout'
            )
        from .engine import require_device

        require_device()

    def in_precision(self, precision: str) -> Self | None:
        return replace(self, tf32=True) if precision == "tf32" else None

    def cache_key(self) -> object:
        from .engine import device_name

        return device_name()

    def refuses(self, region: Graph) -> Mapping[str, str]:
        from .engine import refused_nodes

        return refused_nodes(region)

    def reproducer(self) -> str:
        return _REPRODUCER.format(tf32=self.tf32)

    def declines(self, node: Node) -> str | None:
        return declines(node)

    def build_region(self, region: Graph) -> Runner:
        from .engine import build_engine, make_runner

        return make_runner(build_engine(region, self.tf32))

    def save_region(self, region: Graph, path: Path) -> bool:
        from .engine import build_engine, save_engine

        save_engine(build_engine(region, self.tf32), path)
        return True

    def load_region(self, path: Path) -> Runner:
        from .engine import load_engine, make_runner

        engine, runtime = load_engine(path)
        return make_runner(engine, runtime)
