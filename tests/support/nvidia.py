"""A stand-in for TensorRT that runs on ONNX Runtime. It records each use, to be checked against the real bindings."""

import enum
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import create_autospec

import onnx
import onnx_ir as ir
from polygraphy.backend import trt as polygraphy
from polygraphy.exception import PolygraphyException

from convcheck.graph.model import spec_of
from support.graphs import plain

DataType = enum.Enum("DataType", "FLOAT HALF BF16 BOOL INT8 UINT8 INT32 INT64")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
USES = set()
"""(class, attribute, number of arguments); None for an attribute that is not called."""


class Recorded:
    def __getattribute__(self, name):
        value, kind = object.__getattribute__(self, name), type(self).__name__
        if name.startswith("_") or not callable(value):
            USES.update([(kind, name, None)] * (not name.startswith("_")))
            return value
        return lambda *arguments: USES.add((kind, name, len(arguments))) or value(*arguments)

    def __setattr__(self, name, value):
        USES.update([(type(self).__name__, name, None)] * (not name.startswith("_")))
        object.__setattr__(self, name, value)

    def __init__(self, *arguments):
        USES.add((type(self).__name__, "__init__", len(arguments)))


class Builder(Recorded):
    pass


class ParserError(Recorded):
    def __init__(self, index):
        self._index = index

    def node(self):
        return self._index

    def desc(self):
        return "no importer for Sin"


class OnnxParser(Recorded):
    """A parser that accepts every operator but Sin."""

    def supports_model_v2(self, model, path):
        self._op_types = [node.op_type for node in onnx.load(path).graph.node]
        self.num_subgraphs, self.num_errors = 1, self._op_types.count("Sin")
        return "Sin" not in self._op_types

    def get_subgraph_nodes(self, number):
        return [index for index, kind in enumerate(self._op_types) if kind != "Sin"]

    def get_error(self, number):
        return ParserError(self._op_types.index("Sin"))


class ICudaEngine(Recorded):
    def __init__(self, proto):
        self._proto, graph = proto, ir.from_proto(proto).graph
        self._io_values = {value.name: value for value in [*graph.inputs, *graph.outputs]}
        self.num_io_tensors = len(self._io_values)

    def get_tensor_name(self, number):
        return list(self._io_values)[number]

    def get_tensor_shape(self, name):
        return [size if isinstance(size, int) else -1 for size in spec_of(self._io_values[name]).shape]

    def get_tensor_dtype(self, name):
        return DataType[self._io_values[name].dtype.name]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self._io_values[name].is_graph_input() else TensorIOMode.OUTPUT


class Runtime(Recorded):
    def deserialize_cuda_engine(self, data):
        return ICudaEngine(onnx.load_from_string(data[4:])) if data.startswith(b"ftrt") else None


def install(monkeypatch):
    """Replace TensorRT and Polygraphy's functions, which keep their real signatures. Return the mocks by name."""
    module = types.ModuleType("tensorrt")
    module.__spec__, module.__version__ = sys.modules["polygraphy"].__spec__, "11.4"
    module.Builder, module.OnnxParser, module.Runtime = Builder, OnnxParser, Runtime
    module.init_libnvinfer_plugins = lambda *arguments: USES.add(("", "init_libnvinfer_plugins", len(arguments)))
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    runner_class = polygraphy.TrtRunner

    def build(network, config):
        if any(node.op_type == "Cos" for node in network.graph.node):
            raise PolygraphyException("Invalid Engine")
        return ICudaEngine(network)

    def start(engine):
        runner, buffers = create_autospec(runner_class, instance=True), {}

        def infer(feed):
            runner.activate.assert_called_once()
            for name, result in plain(ir.from_proto(engine._proto), feed).items():
                buffers.setdefault((name, result.shape), result)[...] = result  # The real one reuses its buffers too.
                yield name, buffers[name, result.shape]

        runner.infer.side_effect = lambda feed: dict(infer(feed))
        return runner

    effects = {
        "network_from_onnx_path": lambda path, **_: onnx.load(path),
        "engine_from_network": build,
        "CreateConfig": None,
        "create_network": lambda **_: (None, None),
        "get_trt_logger": None,
        "bytes_from_engine": lambda engine: b"ftrt" + engine._proto.SerializeToString(),
    }
    stand_ins = {
        name: create_autospec(getattr(polygraphy, name), side_effect=effect) for name, effect in effects.items()
    }
    for name, stand_in in {**stand_ins, "TrtRunner": start}.items():
        monkeypatch.setattr(polygraphy, name, stand_in)
    return stand_ins


DUMP_DOCSTRINGS = """
import json, tensorrt_bindings as trt
def docs(holder):
    return {name: str(getattr(holder, name).__doc__) for name in dir(holder) if hasattr(holder, name)}
print(json.dumps({"": docs(trt), **{name: docs(kind) for name, kind in vars(trt).items() if isinstance(kind, type)}}))
"""


def real_bindings(version, folder):
    """Install TensorRT's Python bindings, and return the docstring of each attribute of each class.

    They can be imported once empty libraries stand in for TensorRT's own.
    """
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
    subprocess.run([*install, f"tensorrt-cu13-bindings=={version}.*"], check=True)
    needed = subprocess.check_output(["nm", "-Du", folder / "tensorrt_bindings" / "tensorrt.so"], text=True)
    stubs = "".join(
        f"long {name}(void) {{ return 0; }}" for name in re.findall(r"U ((?:create|get|init)\w+)$", needed, re.M)
    )
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        name = Path(folder, f"lib{library}.so.{version.partition('.')[0]}")
        subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", name], input=stubs, text=True, check=True)
    environment = os.environ | {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    return json.loads(
        subprocess.run(
            [sys.executable, "-c", DUMP_DOCSTRINGS], env=environment, check=True, stdout=subprocess.PIPE
        ).stdout
    )


def accepts(docstring, count):
    """Return whether one of the signatures in a pybind11 docstring accepts `count` arguments."""
    for arguments in re.findall(r"\w+\((.*)\) ->", docstring):
        parameters = [a for a in re.split(r", (?=\w+: )", arguments) if a and not a.startswith("self:")]
        if sum(" = " not in argument for argument in parameters) <= count <= len(parameters):
            return True
    return False
