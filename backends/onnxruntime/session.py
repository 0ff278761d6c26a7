"""ONNX Runtime sessions on the CPU."""

import contextlib
import ctypes
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from convcheck.errors import Unsupported, brief
from convcheck.plugins import Build, Event
from convcheck.tensors import BFLOAT16, Array, Tensors, spell_shape

from .private import KERNEL_EVENT_SUFFIX, refusal_errors

ort.disable_telemetry_events()

_REFUSALS = refusal_errors()
_LOG_FATAL_ONLY = 4


def open_session(model: bytes | str, optimize: bool) -> Build:
    """Load a serialized ONNX model, or the file at a path. Raise `Unsupported` if ONNX Runtime refuses it."""
    session = _create_session(model, optimize, ort.SessionOptions())
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def resident(arrays: Tensors) -> Callable[[], Any]:
        values = {name: _to_ort_value(arrays[name]) for name in inputs}
        return lambda: session.run_with_ort_values(outputs, values)

    def run(arrays: Tensors) -> Tensors:
        results = resident(arrays)()
        return dict(zip(outputs, map(_to_array, results), strict=True))

    return Build(run, resident=resident)


def profile(model: bytes | str, optimize: bool, arrays: Tensors) -> list[Event]:
    """Return the kernel events of one run, after a warm-up run.

    ONNX Runtime writes a profile only when a session ends profiling, so each call needs a new session.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        session = _create_session(model, optimize, options)
        for _ in range(2):
            values = {value.name: _to_ort_value(arrays[value.name]) for value in session.get_inputs()}
            session.run_with_ort_values(None, values)
        entries = json.loads(Path(session.end_profiling()).read_text())
    kernels = [entry for entry in entries if entry["name"].endswith(KERNEL_EVENT_SUFFIX)]
    second_run = kernels[len(kernels) // 2 :]
    return [_kernel_event(entry) for entry in second_run]


def _kernel_event(entry: dict[str, Any]) -> Event:
    node_name = entry["name"].removesuffix(KERNEL_EVENT_SUFFIX)
    details = entry["args"]
    # Each tensor is a dict from its type to its shape.
    tensors = [*details.get("input_type_shape", ()), *details.get("output_type_shape", ())]
    shapes = [spell_shape(shape) for tensor in tensors for shape in tensor.values()]
    return Event(
        name=f"{details['op_name']} {node_name}",
        start=entry["ts"] / 1e6,
        seconds=entry["dur"] / 1e6,
        shapes=" ".join(shapes),
        nodes=(node_name,),
    )


def _create_session(model: bytes | str, optimize: bool, options: ort.SessionOptions) -> ort.InferenceSession:
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    # ONNX Runtime's log bypasses Python and goes to the user's terminal. Its errors are raised as exceptions anyway.
    options.log_severity_level = _LOG_FATAL_ONLY
    # The OMP_ variables set a worker's thread count, and whether idle threads may spin. ONNX Runtime ignores them.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdigit() else 0
    may_spin = "OMP_NUM_THREADS" in os.environ and "OMP_WAIT_POLICY" not in os.environ
    options.add_session_config_entry("session.force_spinning_stop", "0" if may_spin else "1")
    try:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except _REFUSALS as error:
        raise Unsupported(f"ONNX Runtime refuses the graph: {brief(error).split(' : ')[-1]}") from error


@functools.cache
def newest_opset() -> int:
    """Find the newest opset that ONNX Runtime loads. It has no API for that, so try each in turn."""
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        text = f'<ir_version: 10, opset_import: ["": {version}]> probe (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
        with contextlib.suppress(Unsupported):
            open_session(onnx.parser.parse_model(text).SerializeToString(), optimize=False)
            return version
    raise Unsupported("ONNX Runtime refuses every opset")


def _to_ort_value(array: Array) -> ort.OrtValue:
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
