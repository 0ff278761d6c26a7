"""ONNX Runtime sessions on the CPU."""

import contextlib
import ctypes
import dataclasses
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

from convcheck.errors import Unavailable, Unsupported, UsageError, brief, counted, listing, suggestion
from convcheck.plugins import Build, Event
from convcheck.tensors import BFLOAT16, Array, Tensors, spell_shape

from .private import KERNEL_EVENT_SUFFIX, refusal_errors

ort.disable_telemetry_events()

CPU = "CPUExecutionProvider"
_REFUSALS = refusal_errors()
_LOG_FATAL_ONLY = 4


def find_provider(name: str) -> str:
    """Get a provider's whole name from one such as `cuda`. Raise `Unavailable` if this build lacks it."""

    def short(provider: str) -> str:
        return provider.lower().removesuffix("executionprovider")

    known = {short(provider): str(provider) for provider in ort.get_all_providers()}
    if short(name) not in known:
        raise UsageError(
            f"ONNX Runtime has no provider '{name}'.{suggestion(short(name), known)} It has: {listing(known, 30)}."
        )
    provider = known[short(name)]
    if provider not in ort.get_available_providers():
        raise Unavailable(
            f"this build of ONNX Runtime lacks {provider}. Install one that has it, as onnxruntime-gpu has CUDA"
        )
    return provider


def open_session(model: bytes | str, optimize: bool, provider: str = CPU, exact_products: bool = False) -> Build:
    """Load a serialized ONNX model, or the file at a path. Raise `Unsupported` if ONNX Runtime refuses it."""
    options = _options(exact_products)
    if provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = _create_session(model, optimize, options, provider)
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def resident(arrays: Tensors) -> Callable[[], Any]:
        values = {name: _to_ort_value(arrays[name]) for name in inputs}
        return lambda: session.run_with_ort_values(outputs, values)

    def run(arrays: Tensors) -> Tensors:
        results = resident(arrays)()
        return dict(zip(outputs, map(_to_array, results), strict=True))

    build = Build(run, resident=resident)
    return build if provider == CPU else _with_fallbacks(build, session, provider)


def _with_fallbacks(build: Build, session: ort.InferenceSession, provider: str) -> Build:
    """Say which nodes the provider has left to the CPU. Their names are those after ONNX Runtime's optimizer."""
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [f"{node.op_type} '{node.name}'" for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    notes = (f"{counted(len(on_cpu), 'node')} fell back to the CPU: {listing(on_cpu, 100)}",) if on_cpu else ()
    if all(part.ep_name == CPU for part in parts):
        return dataclasses.replace(build, notes=notes, proves_nothing=f"{provider} took no node, so it was not checked")
    return dataclasses.replace(build, notes=notes or (f"every node ran on {provider}",))


def profile(
    model: bytes | str, optimize: bool, arrays: Tensors, provider: str = CPU, exact_products: bool = False
) -> list[Event]:
    """Return the kernel events of one run, after a warm-up run.

    ONNX Runtime writes a profile only when a session ends profiling, so each call needs a new session.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = _options(exact_products)
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        session = _create_session(model, optimize, options, provider)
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


def _options(exact_products: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    if exact_products:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def _create_session(
    model: bytes | str, optimize: bool, options: ort.SessionOptions, provider: str
) -> ort.InferenceSession:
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
        session = ort.InferenceSession(model, options, providers=list(dict.fromkeys([provider, CPU])))
    except _REFUSALS as error:
        raise Unsupported(f"ONNX Runtime refuses the graph: {brief(error).split(' : ')[-1]}") from error
    # ONNX Runtime goes on without a provider that cannot start, and without one that fails in a run.
    session.disable_fallback()
    if provider not in session.get_providers():
        raise Unavailable(f"{provider} could not start. Check its device and its libraries")
    return session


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
