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

_OLDEST = 10
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {name.upper(): name for name in ("int8", "uint8", "int32", "int64")}


def require_device() -> None:
    try:
        import tensorrt

        if int(tensorrt.__version__.partition(".")[0]) < _OLDEST:
            raise Unavailable(f"TensorRT did not run: {tensorrt.__version__} is too old. Install version 10 or 11")
        # Without a driver this raises a TypeError about a null pointer.
        tensorrt.Builder(polygraphy_trt.get_trt_logger())
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        raise Unavailable(
            f"TensorRT did not run: it found no usable GPU ({brief(error)}). Check the driver with nvidia-smi"
        ) from error


def device_name() -> str | None:
    """An engine is good for one kind of GPU only."""
    try:
        driver, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(256)
        failed = (
            driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device)
        )
    except OSError:
        return None
    return None if failed else name.value.decode()


@contextlib.contextmanager
def _as_file(region: Graph) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        storage.save(region, path := Path(folder, "region.onnx"))
        yield path


def unparsed(region: Graph) -> dict[str, str]:
    """The parser lists the stretches that it takes. It calls one "not supported" also where it cannot tell, so only
    a node that is in no stretch counts as refused.
    """
    import tensorrt

    _, network = polygraphy_trt.create_network(strongly_typed=True)
    parser = tensorrt.OnnxParser(network, polygraphy_trt.get_trt_logger())
    with _as_file(region) as path:
        if parser.supports_model_v2(path.read_bytes(), str(path)):
            return {}
    taken = {place for number in range(parser.num_subgraphs) for place in parser.get_subgraph_nodes(number)}
    reasons = {error.node(): error.desc() for error in map(parser.get_error, range(parser.num_errors))}
    return {
        name_of(node): ": ".join(filter(None, ["TensorRT's parser refuses it", reasons.get(place, "").strip()]))
        for place, node in enumerate(region.graph)
        if place not in taken
    }


def build_engine(region: Graph, tf32: bool) -> Any:
    """The network is strongly typed, since version 11 has no flags for precision. `tf32` is the one exception."""
    with _as_file(region) as path:
        try:
            network = polygraphy_trt.network_from_onnx_path(str(path), strongly_typed=True)
            return polygraphy_trt.engine_from_network(network, polygraphy_trt.CreateConfig(tf32=tf32))
        except PolygraphyException as error:
            raise Unsupported(brief(error)) from error


def save_engine(engine: Any, path: Path) -> None:
    path.write_bytes(polygraphy_trt.bytes_from_engine(engine))


def load_engine(path: Path, trust_code: bool = False) -> tuple[Any, Any]:
    """With its runtime, which must outlive it. Polygraphy's loader would let an engine run host code unasked."""
    import tensorrt

    tensorrt.init_libnvinfer_plugins(polygraphy_trt.get_trt_logger(), "")
    runtime = tensorrt.Runtime(polygraphy_trt.get_trt_logger())
    runtime.engine_host_code_allowed = trust_code
    if (engine := runtime.deserialize_cuda_engine(path.read_bytes())) is None:
        raise UsageError(
            f"TensorRT {tensorrt.__version__} cannot load {path}. Build it with this version, on this kind of GPU. "
            "If it is version-compatible, and so holds code, pass --trust-code."
        )
    return engine, runtime


def ends_of(engine: Any) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Its inputs and outputs. A dynamic size is -1."""
    ends: tuple[list[TensorSpec], list[TensorSpec]] = ([], [])
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        spec = TensorSpec(name, shape, _DTYPES.get(engine.get_tensor_dtype(name).name))
        ends[engine.get_tensor_mode(name).name == "OUTPUT"].append(spec)
    return ends


def runner_of(engine: Any, runtime: Any = None) -> Runner:
    inputs, outputs = ends_of(engine)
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
