"""A frontend for engines that the user built. They run, with dynamic shapes too, but have no graph."""

import hashlib
from pathlib import Path

from convcheck.errors import Unsupported
from convcheck.files import first_bytes
from convcheck.graph.model import Graph
from convcheck.plugins import Description, LoadOptions, Source
from convcheck.tensors import Tensors

from . import TensorRT

_MAGIC = (b"ftrt", b"ptrt")
_SUFFIXES = (".engine", ".plan", ".trt")


class EngineFrontend:
    reads = "a TensorRT engine"

    def recognises(self, model: object) -> bool:
        """Match the magic number or a usual suffix, since NVIDIA does not document the format."""
        if not isinstance(model, Path) or not model.is_file():
            return False
        return first_bytes(model, 4) in _MAGIC or model.suffix in _SUFFIXES

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        assert isinstance(model, Path)
        TensorRT().require()
        return EngineSource(model, options.trust_code)


class EngineSource(Source):
    """A serialized TensorRT engine, loaded on the GPU."""

    def __init__(self, path: Path, trust_code: bool) -> None:
        from .engine import io_specs, load_engine, make_runner

        engine, runtime = load_engine(path, trust_code)
        inputs, _ = io_specs(engine)
        self._path = path
        self._inputs = tuple(inputs)
        self._run = make_runner(engine, runtime)

    def describe(self) -> Description:
        return Description("tensorrt", "TensorRT engine", self._inputs, libraries=TensorRT.libraries)

    def fingerprint(self) -> str:
        return hashlib.sha256(self._path.read_bytes()).hexdigest()

    def run(self, inputs: Tensors) -> Tensors:
        return self._run(inputs)

    def translate(self, inputs: Tensors) -> Graph:
        raise Unsupported("an engine has no graph")
