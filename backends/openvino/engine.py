"""Compiling and running regions with OpenVINO."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from convcheck.errors import Unsupported, brief
from convcheck.graph import storage
from convcheck.graph.model import Graph, input_specs, name_of, output_specs
from convcheck.graph.quantized.int8 import served_by
from convcheck.plugins import Runner
from convcheck.tensors import BFLOAT16, Array, Tensors

from .private import block_telemetry, is_placeholder

block_telemetry()

import openvino  # noqa: E402
from openvino.frontend import FrontEndManager  # noqa: E402

_PRECISIONS = {"f32": openvino.Type.f32, "bf16": openvino.Type.bf16}
_SATURATING = """<ir_version: 10, opset_import: ["": 18]> probe (float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y)
    <float scale = {1}, int8 zero = {0}> {
    steps = QuantizeLinear(x, scale, zero)
    data = DequantizeLinear(steps, scale, zero)
    weight = DequantizeLinear(w, scale, zero)
    y = Conv(data, weight) }"""


@functools.cache
def _core() -> openvino.Core:
    return openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def avoids_int8_kernels(region: Graph) -> bool:
    """A model that the user has quantized runs as it would without us, so that its saturation shows."""
    return any(map(served_by, region.graph)) and _saturates()


@functools.cache
def _saturates() -> bool:
    """Tell whether its int8 kernels saturate sums of two products at 16 bits, as they do on x86 without VNNI."""
    model = onnx.parser.parse_model(_SATURATING)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((16, 16, 1, 1), 127, np.int8), "w"))
    result = compile_region(ir.from_proto(model), "f32")({"x": np.full((1, 16, 4, 4), 127, np.float32)})["y"]
    return bool((result != 16 * 127 * 127).any())


@contextlib.contextmanager
def _as_file(region: Graph) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "region.onnx")
        storage.save(region, path)
        yield str(path)


def unconverted_nodes(region: Graph) -> dict[str, str]:
    """Return the id of each node that OpenVINO's ONNX frontend cannot convert, with the reason."""
    frontend = FrontEndManager().load_by_framework("onnx")
    try:
        with _as_file(region) as path:
            operators = frontend.convert_partially(frontend.load(path)).get_ordered_ops()
    except Exception:  # Building the region reports it.
        return {}
    # A placeholder keeps the output names of its node.
    names = set()
    for placeholder in filter(is_placeholder, operators):
        for output in placeholder.outputs():
            names.update(output.get_names())
    return {
        name_of(node): "OpenVINO's ONNX frontend cannot convert it"
        for node in region.graph
        if any(value.name in names for value in node.outputs)
    }


def compile_region(region: Graph, hint: str) -> Runner:
    """Compile a region for the CPU in the precision `hint`, and return the function that runs it."""
    compiled = _compile(region, hint)
    request = compiled.create_infer_request()
    graph_inputs = {spec.name for spec in input_specs(region)}
    # An input that goes straight into an output has the names of both.
    input_names = [min(port.get_names() & graph_inputs) for port in compiled.inputs]
    outputs = output_specs(region)

    def run(arrays: Tensors) -> Tensors:
        request.infer([_to_openvino(arrays[name]) for name in input_names], share_inputs=True, share_outputs=True)
        results = {}
        for index, spec in enumerate(outputs):
            data = request.get_output_tensor(index).data
            if spec.dtype == BFLOAT16.name:
                data = data.view(BFLOAT16)
            results[spec.name] = np.array(data)
        return results

    return run


def _compile(region: Graph, hint: str) -> openvino.CompiledModel:
    # By default, a CPU that has bfloat16 computes in it. So the precision is set, and then read back.
    settings = {"INFERENCE_PRECISION_HINT": hint, "ENABLE_CPU_PINNING": "NO", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    if avoids_int8_kernels(region):
        settings["LP_TRANSFORMS_MODE"] = "NO"
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():
        settings["INFERENCE_NUM_THREADS"] = threads
    try:
        with _as_file(region) as path:
            compiled = _core().compile_model(path, "CPU", settings)
    except RuntimeError as error:
        raise Unsupported(str(error).strip().splitlines()[-1] or brief(error)) from error
    precision = compiled.get_property("INFERENCE_PRECISION_HINT")
    if precision != _PRECISIONS[hint]:
        raise Unsupported(f"OpenVINO would compute in {precision.get_type_name()}, not in {hint}")
    return compiled


def _to_openvino(array: Array) -> Array | openvino.Tensor:
    """Wrap a bfloat16 array in a typed tensor, since NumPy has no bfloat16 of its own. Pass others through."""
    if array.dtype != BFLOAT16:
        return array
    return openvino.Tensor(array.view(np.float16).copy(), openvino.Shape(array.shape), openvino.Type.bf16)
