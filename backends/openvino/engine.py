"""OpenVINO's compiled models."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Importing OpenVINO sends a usage event through the first, which the second imports.
for _module in ("openvino_telemetry", "openvino.tools.ovc"):
    sys.modules.setdefault(_module, None)  # type: ignore[arg-type]

import numpy as np  # noqa: E402
import openvino  # noqa: E402
from openvino.frontend import FrontEndManager  # noqa: E402

from convcheck.errors import Unsupported, brief  # noqa: E402
from convcheck.graph import storage  # noqa: E402
from convcheck.graph.model import Graph, input_specs, name_of, output_specs  # noqa: E402
from convcheck.plugins import Runner  # noqa: E402
from convcheck.tensors import BFLOAT16, Array, Tensors  # noqa: E402

_TYPES = {"f32": openvino.Type.f32, "bf16": openvino.Type.bf16}


@functools.cache
def _core() -> openvino.Core:
    return openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@contextlib.contextmanager
def _as_file(region: Graph) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        storage.save(region, path := Path(folder, "region.onnx"))
        yield str(path)


def unconverted(region: Graph) -> dict[str, str]:
    """Its ONNX frontend leaves a placeholder, with the node's output names, for each node that it cannot convert."""
    frontend = FrontEndManager().load_by_framework("onnx")
    try:
        with _as_file(region) as path:
            operators = frontend.convert_partially(frontend.load(path)).get_ordered_ops()
    except Exception:  # Building the region reports it.
        return {}
    left = (
        operator
        for operator in operators
        if "FrameworkNode" in operator.get_type_name() or "NotSupported" in operator.get_type_name()
    )
    names = {name for operator in left for output in operator.outputs() for name in output.get_names()}
    return {
        name_of(node): "OpenVINO's ONNX frontend cannot convert it"
        for node in region.graph
        if any(v.name in names for v in node.outputs)
    }


def build_engine(region: Graph, hint: str) -> Runner:
    """Unasked, a CPU that has bfloat16 computes in it. So the precision is set, and read back."""
    settings = {"INFERENCE_PRECISION_HINT": hint, "ENABLE_CPU_PINNING": "NO", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    threads = os.environ.get("OMP_NUM_THREADS", "")
    try:
        with _as_file(region) as path:
            compiled = _core().compile_model(
                path, "CPU", settings | ({"INFERENCE_NUM_THREADS": threads} if threads.isdigit() else {})
            )
    except RuntimeError as error:
        raise Unsupported(str(error).strip().splitlines()[-1] or brief(error)) from error
    if (used := compiled.get_property("INFERENCE_PRECISION_HINT")) != _TYPES[hint]:
        raise Unsupported(f"OpenVINO would compute in {used.get_type_name()}, not in {hint}")
    request, names = compiled.create_infer_request(), {spec.name for spec in input_specs(region)}
    # An input that goes straight into an output has the names of both.
    inputs, outputs = [min(port.get_names() & names) for port in compiled.inputs], output_specs(region)

    def run(arrays: Tensors) -> Tensors:
        request.infer([_given(arrays[name]) for name in inputs], share_inputs=True, share_outputs=True)
        results = (request.get_output_tensor(number).data for number in range(len(outputs)))
        return {
            s.name: np.array(y.view(BFLOAT16) if s.dtype == BFLOAT16.name else y)
            for s, y in zip(outputs, results, strict=True)
        }

    return run


def _given(array: Array) -> Array | openvino.Tensor:
    """NumPy has no bfloat16 of its own."""
    return (
        openvino.Tensor(array.view(np.float16).copy(), openvino.Shape(array.shape), openvino.Type.bf16)
        if array.dtype == BFLOAT16
        else array
    )
