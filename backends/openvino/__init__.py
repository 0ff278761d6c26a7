"""The `openvino` accelerator, on the CPU."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import onnx_ir as ir

from convcheck.errors import Unavailable
from convcheck.graph.model import Graph, Node, reads
from convcheck.plugins import Accelerator, Runner

from .private import BLOCKED_MODULES

_NEWEST_OPSET = 23
_REPRODUCER = """def run(model, inputs):
    # Importing OpenVINO would otherwise send a usage event.
    {blocked_modules} = None
    import openvino

    print("OpenVINO", openvino.__version__)
    compiled = openvino.Core().compile_model(str(model), "CPU", {{"INFERENCE_PRECISION_HINT": "{hint}"}})
    return list(compiled(list(inputs.values())).to_tuple())
"""


@dataclass(frozen=True)
class OpenVino(Accelerator):
    hint: str = field(default="f32", metadata={"option": False})
    """OpenVINO's INFERENCE_PRECISION_HINT."""

    libraries: ClassVar[tuple[str, ...]] = ("openvino",)

    @property
    def newest_opset(self) -> int:
        return _NEWEST_OPSET

    @property
    def takes_symbolic_shapes(self) -> bool:
        return True

    def require(self) -> None:
        if importlib.util.find_spec("openvino") is None:
            raise Unavailable('OpenVINO is not installed. Run pip install ".[openvino]" in the convcheck checkout')
        from . import engine  # noqa: F401

    def in_precision(self, precision: str) -> Self | None:
        from .engine import has_bfloat16

        return replace(self, hint="bf16") if precision == "bf16" and has_bfloat16() else None

    def reproducer(self) -> str:
        blocked_modules = " = ".join(f'sys.modules["{name}"]' for name in BLOCKED_MODULES)
        return _REPRODUCER.format(blocked_modules=blocked_modules, hint=self.hint)

    def declines(self, node: Node) -> str | None:
        uses_float64 = any(value.dtype == ir.DataType.DOUBLE for value in [*reads(node), *node.outputs])
        return "OpenVINO would compute float64 in float32" if uses_float64 else None

    def refuses(self, region: Graph) -> Mapping[str, str]:
        from .engine import unconverted_nodes

        return unconverted_nodes(region)

    def region_notes(self, region: Graph) -> tuple[str, ...]:
        from .engine import avoids_int8_kernels

        if not avoids_int8_kernels(region):
            return ()
        return ("OpenVINO's int8 kernels saturate on this CPU, which lacks VNNI, so it multiplies in float",)

    def build_region(self, region: Graph) -> Runner:
        from .engine import compile_region

        return compile_region(region, self.hint)
