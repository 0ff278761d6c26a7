"""An exported program operator by operator: the values inside it, and parts of it as modules of their own."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from convcheck.graph.origin import Origin
from convcheck.plugins import Intermediate, Step
from convcheck.tensors import leaf_paths, to_array

from .origins import fx_origin

_MODEL = """import math
import operator
from math import inf, nan

import torch
from torch import device


class Model(torch.nn.Module):
"""
EXPORTER = """def run(model, inputs):
    import runpy

    import onnxruntime
    import torch

    print("torch", torch.__version__, "onnxruntime", onnxruntime.__version__)
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    module = runpy.run_path(str(model))["Model"]().eval()
    exported = torch.onnx.export(module, tensors, opset_version=20, optimize=False, verbose=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    return session.run(None, {given.name: x.numpy() for given, x in zip(session.get_inputs(), tensors)})
"""


@dataclass(frozen=True)
class Piece:
    module: fx.GraphModule
    tensors: dict[str, torch.Tensor]

    @property
    def code(self) -> str:
        """Without the statements that free each value."""
        lines = (line.partition(";  ")[0] for line in self.module.code.strip().splitlines())
        return _MODEL + "".join(f"    {line}\n" for line in lines)


class Steps:
    def __init__(
        self, program: torch.export.ExportedProgram, arguments: tuple[tuple[Any, ...], dict[str, Any]]
    ) -> None:
        self._root = program.graph_module
        interpreter = fx.Interpreter(self._root, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(*program._graph_module_flat_inputs(*arguments), enable_io_processing=False)
        self._values = interpreter.env
        self._calls = [node for node in self._root.graph.nodes if node.op == "call_function"]

    def intermediates(self) -> Iterator[Intermediate]:
        for node in self._calls:
            if isinstance(value := self._values[node], torch.Tensor):
                yield Intermediate(node.name, fx_origin(node), to_array(value))

    def steps(self) -> list[Step]:
        """Taking an item of a result goes with the operator that made it."""
        tensors = (
            node
            for node in self._calls
            if any(isinstance(leaf, torch.Tensor) for _, leaf in leaf_paths(self._values[node]))
        )
        return [Step(node.name, fx_origin(node)) for node in tensors if node.target is not operator.getitem]

    def piece(self, names: Collection[str]) -> Piece | None:
        """What it reads from other operators, weights too, are its inputs."""
        heads = {
            node.args[0] if node.target is operator.getitem else node for node in self._calls if node.name in names
        }
        inside = [
            node for node in self._calls if node in heads or (node.target is operator.getitem and node.args[0] in heads)
        ]
        graph, copies, tensors = fx.Graph(), dict[fx.Node, Any](), {}
        for given in dict.fromkeys(given for node in inside for given in node.all_input_nodes if given not in inside):
            if isinstance(value := self._values[given], torch.Tensor):
                copies[given] = graph.placeholder(f"in_{given.name}")
                tensors[copies[given].name] = value.detach().clone(memory_format=torch.contiguous_format)
            else:
                copies[given] = graph.node_copy(given) if given.op == "get_attr" else value
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        leaving = [
            n
            for n in inside
            if isinstance(self._values[n], torch.Tensor) and any(user not in inside for user in n.users)
        ]
        graph.output(tuple(copies[node] for node in leaving))
        return Piece(fx.GraphModule(self._root, graph), tensors) if leaving else None


class Recorder(TorchDispatchMode):
    """The result of every operator that runs in its block, for a model that cannot be exported as a program."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[Intermediate] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for _, leaf in leaf_paths(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and not function.is_view:
                origin = Origin(operator=str(function))
                self.seen.append(Intermediate(f"{function} #{len(self.seen)}", origin, to_array(leaf).copy()))
        return result
