"""TensorRT engines, built and run through Polygraphy. These calls are the same in versions 10 and 11."""

import contextlib
import ctypes
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.exception import PolygraphyException

from convcheck.errors import Unavailable, Unsupported, UsageError, brief
from convcheck.graph import storage
from convcheck.graph.model import Graph, name_of
from convcheck.plugins import Runner
from convcheck.tensors import BFLOAT16, Tensors, TensorSpec, to_array

_OLDEST_MAJOR_VERSION = 10
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
}


def require_device() -> None:
    """Raise `Unavailable` unless TensorRT is recent enough and finds a GPU."""
    try:
        import tensorrt

        if int(tensorrt.__version__.partition(".")[0]) < _OLDEST_MAJOR_VERSION:
            raise Unavailable(f"TensorRT did not run: {tensorrt.__version__} is too old. Install version 10 or 11")
        # Without a driver this raises a TypeError about a null pointer.
        tensorrt.Builder(polygraphy_trt.get_trt_logger())
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        raise Unavailable(
            f"TensorRT did not run: it found no usable GPU ({brief(error)}). Check the driver with nvidia-smi"
        ) from error


def device_name() -> str | None:
    """Return the first GPU's name, or None if there is none. An engine runs only on the kind of GPU that built it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    # Each call returns 0 on success.
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device):
        return None
    return name.value.decode()


@contextlib.contextmanager
def _as_file(region: Graph) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "region.onnx")
        storage.save(region, path)
        yield path


def refused_nodes(region: Graph) -> dict[str, str]:
    """Return the id of each node that TensorRT's parser refuses, with the reason.

    The parser lists subgraphs that it takes. It marks one "not supported" even where it cannot tell, so only a node
    that is in no subgraph counts as refused.
    """
    import tensorrt

    _, network = polygraphy_trt.create_network(strongly_typed=True)
    parser = tensorrt.OnnxParser(network, polygraphy_trt.get_trt_logger())
    with _as_file(region) as path:
        if parser.supports_model_v2(path.read_bytes(), str(path)):
            return {}
    accepted = set()
    for subgraph in range(parser.num_subgraphs):
        accepted.update(parser.get_subgraph_nodes(subgraph))
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    details = {error.node(): error.desc().strip() for error in errors}
    reasons = {}
    for index, node in enumerate(region.graph):
        if index not in accepted:
            reason = "TensorRT's parser refuses it"
            if details.get(index):
                reason += f": {details[index]}"
            reasons[name_of(node)] = reason
    return reasons


def build_engine(region: Graph, tf32: bool) -> Any:
    """Build a region's engine. It is strongly typed, since version 11 has no precision flags other than TF32."""
    with _as_file(region) as path:
        try:
            network = polygraphy_trt.network_from_onnx_path(str(path), strongly_typed=True)
            return polygraphy_trt.engine_from_network(network, polygraphy_trt.CreateConfig(tf32=tf32))
        except PolygraphyException as error:
            raise Unsupported(brief(error)) from error


def save_engine(engine: Any, path: Path) -> None:
    path.write_bytes(polygraphy_trt.bytes_from_engine(engine))


def load_engine(path: Path, trust_code: bool = False) -> tuple[Any, Any]:
    """Return the engine in a file, and its runtime, which must outlive it.

    This avoids Polygraphy's loader, which would always let an engine run host code.
    """
    import tensorrt

    tensorrt.init_libnvinfer_plugins(polygraphy_trt.get_trt_logger(), "")
    runtime = tensorrt.Runtime(polygraphy_trt.get_trt_logger())
    runtime.engine_host_code_allowed = trust_code
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise UsageError(
            f"TensorRT {tensorrt.__version__} cannot load {path}. Build it with this version, on this kind of GPU. "
            "If it is version-compatible, and so holds code, pass --trust-code."
        )
    return engine, runtime


def io_specs(engine: Any) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Return the engine's inputs and its outputs."""
    inputs = []
    outputs = []
    for index in range(engine.num_io_tensors):
        name = engine.get_tensor_name(index)
        # TensorRT gives a dynamic size as -1.
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        spec = TensorSpec(name, shape, _DTYPES.get(engine.get_tensor_dtype(name).name))
        if engine.get_tensor_mode(name).name == "OUTPUT":
            outputs.append(spec)
        else:
            inputs.append(spec)
    return inputs, outputs


def make_runner(engine: Any, runtime: Any = None) -> Runner:
    """Return a function that runs the engine, and that keeps `runtime` alive for as long as it lives."""
    inputs, outputs = io_specs(engine)
    runner = polygraphy_trt.TrtRunner(engine)
    runner.activate()
    # Polygraphy can hold bfloat16 only in torch tensors, and returns those only if it is given them.
    needs_torch = any(spec.dtype == BFLOAT16.name for spec in [*inputs, *outputs])

    def run(arrays: Tensors) -> Tensors:
        feed = {spec.name: _as_torch(arrays[spec.name]) if needs_torch else arrays[spec.name] for spec in inputs}
        # The runner reuses its output buffers.
        return {name: np.array(to_array(result)) for name, result in runner.infer(feed).items()}

    weakref.finalize(run, lambda _runtime: runner.deactivate(), runtime)
    return run


def _as_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
