"""Running a model operator by operator, to get its intermediate tensors and to cut subgraphs from it."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from convcheck.graph.origin import Origin
from convcheck.plugins import Intermediate, Step
from convcheck.tensors import leaf_paths, to_array

from . import private
from .calling import Arguments
from .origins import fx_origin

# The start of a reproducer's model.py.
_MODEL_HEADER = """import math
import operator
from math import inf, nan

import torch
from torch import device


class Model(torch.nn.Module):
"""
# The function with which a reproducer exports its model.py and runs the result.
EXPORTER_SCRIPT = """def run(model, inputs):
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
class Subgraph:
    """Some operators of a program as a module, with the inputs that they had in the run."""

    module: fx.GraphModule
    inputs: dict[str, torch.Tensor]

    @property
    def code(self) -> str:
        """The module's Python source, without the statements that fx adds to free each value."""
        lines = (line.partition(";  ")[0] for line in self.module.code.strip().splitlines())
        return _MODEL_HEADER + "".join(f"    {line}\n" for line in lines)


class ProgramRun:
    """One run of an exported program, which keeps the value of every node."""

    def __init__(self, program: torch.export.ExportedProgram, arguments: Arguments) -> None:
        self._root = program.graph_module
        interpreter = fx.Interpreter(self._root, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(*private.graph_inputs(program, *arguments), enable_io_processing=False)
        self._values = interpreter.env
        self._calls = [node for node in self._root.graph.nodes if node.op == "call_function"]

    def intermediates(self) -> Iterator[Intermediate]:
        for node in self._calls:
            value = self._values[node]
            if isinstance(value, torch.Tensor):
                yield Intermediate(node.name, fx_origin(node), to_array(value))

    def steps(self) -> list[Step]:
        """List the operators that produce tensors. A `getitem` counts as part of the operator whose result it reads."""
        return [
            Step(node.name, fx_origin(node))
            for node in self._calls
            if _holds_tensor(self._values[node]) and node.target is not operator.getitem
        ]

    def subgraph(self, names: Collection[str]) -> Subgraph | None:
        """Cut out the named operators. Return None if no tensor of theirs is used outside them.

        Each tensor that they read from outside, including a weight, becomes an input.
        """
        nodes = self._select(names)
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {}
        inputs = {}
        operands = [operand for node in nodes for operand in node.all_input_nodes if operand not in nodes]
        for operand in dict.fromkeys(operands):
            value = self._values[operand]
            if isinstance(value, torch.Tensor):
                placeholder = graph.placeholder(f"in_{operand.name}")
                copies[operand] = placeholder
                inputs[placeholder.name] = value.detach().clone(memory_format=torch.contiguous_format)
            elif operand.op == "get_attr":
                copies[operand] = graph.node_copy(operand)
            else:
                copies[operand] = value
        outputs = []
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            if isinstance(self._values[node], torch.Tensor) and any(user not in nodes for user in node.users):
                outputs.append(copies[node])
        if not outputs:
            return None
        graph.output(tuple(outputs))
        return Subgraph(fx.GraphModule(self._root, graph), inputs)

    def _select(self, names: Collection[str]) -> list[fx.Node]:
        """Find the named nodes, in order. An operator and the `getitem` nodes on its result always go together."""
        operators = {_operator_of(node) for node in self._calls if node.name in names}
        return [node for node in self._calls if node in operators or _operator_of(node) in operators]


def _operator_of(node: fx.Node) -> object:
    """Get the node whose result a `getitem` reads. Any other node is returned as it is."""
    return node.args[0] if node.target is operator.getitem else node


def _holds_tensor(value: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) for _, leaf in leaf_paths(value))


class OperatorRecorder(private.DispatchMode):
    """A context manager that records each operator's results, for a model that cannot be exported as a program."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: list[Intermediate] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for _, leaf in leaf_paths(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and not function.is_view:
                origin = Origin(operator=str(function))
                self.results.append(Intermediate(f"{function} #{len(self.results)}", origin, to_array(leaf).copy()))
        return result
