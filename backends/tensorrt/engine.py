"""TensorRT engines, built and run through Polygraphy."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.exception import PolygraphyException

from convcheck.errors import Unavailable, Unsupported, brief
from convcheck.graph import storage
from convcheck.graph.model import Graph
from convcheck.plugins import Runner
from convcheck.tensors import BFLOAT16, Tensors, to_array


def require_device() -> None:
    try:
        import tensorrt

        # Without a driver this raises a TypeError about a null pointer.
        tensorrt.Builder(tensorrt.Logger(tensorrt.Logger.ERROR))
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        raise Unavailable(
            f"TensorRT did not run: it found no usable GPU ({brief(error)}). Check the driver with nvidia-smi"
        ) from error


def build_engine(region: Graph, tf32: bool) -> Any:
    """The network is strongly typed, so the engine computes in the graph's own types, unless `tf32` is set."""
    with tempfile.TemporaryDirectory() as folder:
        storage.save(region, path := Path(folder, "region.onnx"))
        try:
            network = polygraphy_trt.network_from_onnx_path(str(path), strongly_typed=True)
            return polygraphy_trt.engine_from_network(network, polygraphy_trt.CreateConfig(tf32=tf32))
        except PolygraphyException as error:
            raise Unsupported(f"TensorRT could not build a region: {brief(error)}") from error


def save_engine(engine: Any, path: Path) -> None:
    path.write_bytes(polygraphy_trt.bytes_from_engine(engine))


def load_engine(path: Path) -> Any:
    return polygraphy_trt.engine_from_bytes(path.read_bytes())


def runner_of(engine: Any) -> Runner:
    runner = polygraphy_trt.TrtRunner(engine)
    runner.activate()
    inputs = runner.get_input_metadata(use_numpy_dtypes=False)
    # Polygraphy can hold bfloat16 only in torch tensors, and returns those only if it is given them.
    needs_torch = any("BF16" in str(engine.get_tensor_dtype(name)) for name in engine)

    def run(arrays: Tensors) -> Tensors:
        feed = {name: _as_torch(arrays[name]) if needs_torch else arrays[name] for name in inputs}
        # The runner reuses its output buffers.
        return {name: np.array(to_array(result)) for name, result in runner.infer(feed).items()}

    weakref.finalize(run, runner.deactivate)
    return run


def _as_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
