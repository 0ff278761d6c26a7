"""The `openvino` accelerator, on the CPU."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import onnx_ir as ir

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph, Node, reads
from convcheck.plugins import Accelerator, Runner

_NEWEST_OPSET = 23
_REPRODUCER = """def run(model, inputs):
    # Importing OpenVINO would otherwise send a usage event.
    sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None
    import openvino

    print("OpenVINO", openvino.__version__)
    compiled = openvino.Core().compile_model(str(model), "CPU", {{"INFERENCE_PRECISION_HINT": "{hint}"}})
    return list(compiled(list(inputs.values())).to_tuple())
"""


@dataclass(frozen=True)
class OpenVino(Accelerator):
    hint: str = field(default="f32", metadata={"option": False})

    libraries: ClassVar[tuple[str, ...]] = ("openvino",)

    @property
    def newest_opset(self) -> int:
        return _NEWEST_OPSET

    def require(self) -> None:
        if importlib.util.find_spec("openvino") is None:
            raise Unavailable('OpenVINO is not installed. Run pip install ".[openvino]" in the convcheck checkout')
        from . import engine  # noqa: F401

    def in_precision(self, precision: str) -> Self | None:
        from .engine import has_bfloat16

        return replace(self, hint="bf16") if precision == "bf16" and has_bfloat16() else None

    def reproducer(self) -> str:
        return _REPRODUCER.format(hint=self.hint)

    def declines(self, node: Node) -> str | None:
        is_wide = any(value.dtype == ir.DataType.DOUBLE for value in [*reads(node), *node.outputs])
        return "OpenVINO would compute float64 in float32" if is_wide else None

    def refuses(self, region: Graph) -> Mapping[str, str]:
        from .engine import unconverted

        return unconverted(region)

    def build_region(self, region: Graph) -> Runner:
        from .engine import build_engine

        return build_engine(region, self.hint)
