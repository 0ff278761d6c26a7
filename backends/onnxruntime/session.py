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
from onnxruntime.capi import onnxruntime_pybind11_state as status

from convcheck.errors import Unsupported, brief
from convcheck.plugins import Build, Event
from convcheck.tensors import BFLOAT16, Array, Tensors, spell_shape

ort.disable_telemetry_events()

_REFUSALS = (status.NotImplemented, status.InvalidGraph, status.InvalidArgument, status.Fail)
_FATAL_ONLY = 4


def open_session(model: bytes | str, optimize: bool) -> Build:
    session = _session(model, optimize, ort.SessionOptions())
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def resident(arrays: Tensors) -> Callable[[], Any]:
        values = {name: _to_value(arrays[name]) for name in inputs}
        return lambda: session.run_with_ort_values(outputs, values)

    return Build(lambda arrays: dict(zip(outputs, map(_to_array, resident(arrays)()), strict=True)), resident=resident)


def profile(model: bytes | str, optimize: bool, arrays: Tensors) -> list[Event]:
    """It writes a profile only when a session ends it, so each takes a session, and its first run is left out."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = _session(model, optimize, options)
        for _ in range(2):
            session.run_with_ort_values(
                None, {value.name: _to_value(arrays[value.name]) for value in session.get_inputs()}
            )
        entries = [
            e for e in json.loads(Path(session.end_profiling()).read_text()) if e["name"].endswith("_kernel_time")
        ]

    def event(entry: dict[str, Any]) -> Event:
        name, arguments = entry["name"].removesuffix("_kernel_time"), entry["args"]
        shapes = (
            shape
            for side in ("input", "output")
            for typed in arguments.get(f"{side}_type_shape", ())
            for shape in typed.values()
        )
        return Event(
            f"{arguments['op_name']} {name}",
            entry["ts"] / 1e6,
            entry["dur"] / 1e6,
            " ".join(map(spell_shape, shapes)),
            (name,),
        )

    return list(map(event, entries[len(entries) // 2 :]))


def _session(model: bytes | str, optimize: bool, options: ort.SessionOptions) -> ort.InferenceSession:
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    # Its errors are raised too, and its logger writes past Python's to the caller's terminal.
    options.log_severity_level = _FATAL_ONLY
    # It reads neither of these, which say how many threads a worker has and whether they may spin between runs.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdigit() else 0
    may_spin = "OMP_NUM_THREADS" in os.environ and "OMP_WAIT_POLICY" not in os.environ
    options.add_session_config_entry("session.force_spinning_stop", str(int(not may_spin)))
    try:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except _REFUSALS as error:
        raise Unsupported(f"ONNX Runtime refuses the graph: {brief(error).split(' : ')[-1]}") from error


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
