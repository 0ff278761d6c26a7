"""ONNX Runtime sessions on the CPU."""

import contextlib
import ctypes
import functools
import os

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as status

from convcheck.errors import Unsupported, brief
from convcheck.plugins import Runner
from convcheck.tensors import BFLOAT16, Array, Tensors

ort.disable_telemetry_events()

_REFUSALS = (status.NotImplemented, status.InvalidGraph, status.InvalidArgument, status.Fail)
_FATAL_ONLY = 4


def open_session(model: bytes | str, optimize: bool) -> Runner:
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    # Its errors are raised too, and its logger writes past Python's to the caller's terminal.
    options.log_severity_level = _FATAL_ONLY
    # Other workers need the cores while this one waits.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except _REFUSALS as error:
        raise Unsupported(f"ONNX Runtime refuses the graph: {brief(error).split(' : ')[-1]}") from error
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def run(arrays: Tensors) -> Tensors:
        results = session.run_with_ort_values(outputs, {name: _to_value(arrays[name]) for name in inputs})
        return dict(zip(outputs, map(_to_array, results), strict=True))

    return run


@functools.cache
def newest_opset() -> int:
    """It does not say, except by refusing."""
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        text = f'<ir_version: 10, opset_import: ["": {version}]> probe (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
        with contextlib.suppress(Unsupported):
            open_session(onnx.parser.parse_model(text).SerializeToString(), optimize=False)
            return version
    raise Unsupported("ONNX Runtime refuses every opset")


def _to_value(array: Array) -> ort.OrtValue:
    array = np.asarray(array, order="C")
    if array.dtype == BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: ort.OrtValue) -> Array:
    if not value.is_tensor():
        raise Unsupported(f"an output is a {value.data_type()}, and only tensors can be compared")
    if value.element_type() == onnx.TensorProto.BFLOAT16:  # `numpy()` has no type for it
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, BFLOAT16).reshape(value.shape())
    return np.array(value.numpy())
