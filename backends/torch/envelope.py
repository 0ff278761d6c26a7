"""The role `envelope`: a graph run in float64, node by node, with the noise of rounding added between them."""

import warnings
from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any

import onnx_ir as ir
import torch

from convcheck.errors import Unsupported, brief
from convcheck.graph.lower import lower
from convcheck.graph.model import Graph, Node, Value, all_nodes, borrowed, name_of, reads, weight_bytes
from convcheck.graph.origin import parent_of, with_parents
from convcheck.graph.precision import widen
from convcheck.plugins import NoisyRun
from convcheck.tensors import Tensors, to_array

from .arrays import to_tensor, wrapped
from .binding import bind, lacks, resolved
from .noise import Noise, count_terms, unsteady_quantizers

_MOST_KEPT = 1 << 30
_Values = MutableMapping[Value, Any]


class NoisyEvaluator:
    def __init__(self, graph: Graph) -> None:
        given = {node.name for node in all_nodes(graph)}
        graph = lower(with_parents(graph), lacks).whole()
        self._parents = {name_of(node): parent_of(node) for node in all_nodes(graph) if node.name not in given}
        self._dtypes = {value.name: value.dtype for node in all_nodes(graph) for value in node.outputs}
        self._unsteady = unsteady_quantizers(graph)
        self._graph = widen(graph)
        self._calls = {node: bind(node, self._graph) for node in all_nodes(self._graph)}
        self._last_reader = {value: node for node in self._graph.graph for value in reads(node)}
        self._weights = {
            name: value.const_value
            for scope in graph.graphs()
            for name, value in scope.initializers.items()
            if value.const_value is not None
        }
        self._kept: _Values = {}
        self._keeps_weights = weight_bytes(graph) <= _MOST_KEPT
        self._terms: dict[Node, int] = {}

    def run(self, inputs: Tensors, seed: int | None, gain: float = 1.0) -> NoisyRun:
        top = self._graph.graph
        noise = None if seed is None else Noise(seed, gain, self._unsteady)
        arguments = [_widened(to_tensor(inputs[name_of(value)])) for value in top.inputs]
        try:
            with torch.inference_mode():
                results = self._run_scope(top, arguments, self._kept, noise)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unsupported(brief(error)) from error
        outputs = {name_of(value): to_array(result) for value, result in zip(top.outputs, results, strict=True)}
        return NoisyRun(outputs, {} if noise is None else self._by_given_node(noise.overflows))

    def _by_given_node(self, overflows: dict[str, float]) -> dict[str, float]:
        """Credit the overflows of lowered nodes to the nodes that they replace."""
        largest: dict[str, float] = {}
        for name, magnitude in overflows.items():
            parent = self._parents.get(name, name)
            largest[parent] = max(magnitude, largest.get(parent, 0.0))
        return largest

    def _run_scope(self, scope: ir.Graph, arguments: Any, outer: _Values, noise: Noise | None) -> tuple[Any, ...]:
        local = dict(zip(scope.inputs, arguments, strict=True))
        values = ChainMap(local, outer)
        for node in scope:
            self._run_node(node, values, noise)
            for value in reads(node):
                if self._last_reader.get(value) is node and not value.is_graph_output():
                    local.pop(value, None)
        return tuple(self._argument(value, values, noise) for value in scope.outputs)

    def _run_node(self, node: Node, values: _Values, noise: Noise | None) -> None:
        call = self._calls[node]
        arguments = [self._argument(argument, values, noise) for argument in call.arguments]
        keywords = {name: self._argument(value, values, noise) for name, value in call.keywords.items()}
        terms = self._terms.get(node, 1)
        if noise is not None:
            arguments = noise.before(node, arguments, terms, self._dtypes[node.outputs[0].name])
        results = call.function(*arguments, **keywords)
        results = results if call.returns_tuple else (results,)
        if noise is None:
            self._terms[node] = count_terms(node, arguments, results[0])
        for value, result in zip(node.outputs, results, strict=False):
            result = _widened(result)
            if noise is not None:
                result = noise.after(node, arguments, result, terms, self._dtypes[value.name])
            values[value] = result

    def _argument(self, argument: Any, values: _Values, noise: Noise | None) -> Any:
        if isinstance(argument, ir.Graph):
            return lambda *inputs: self._run_scope(argument, inputs, values, noise)
        return resolved(argument, lambda value: values[value] if value in values else self._weight(value))

    def _weight(self, value: Value) -> torch.Tensor:
        """A large model's weights are widened each time, since all of them in float64 would be twice its size."""
        with borrowed(self._weights[name_of(value)]) as array, warnings.catch_warnings(action="ignore"):  # read-only
            tensor = wrapped(array)
            tensor = tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
        if self._keeps_weights:
            self._kept[value] = tensor
        return tensor


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
