"""The role `envelope`: runs a graph in float64, node by node, and adds rounding noise at each node."""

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

from .arrays import share_as_tensor, to_tensor
from .binding import bind, lacks, resolve_argument
from .noise import Noise, find_requantizers
from .sums import sum_length

_MAX_CACHED_WEIGHT_BYTES = 1 << 30
_Values = MutableMapping[Value, Any]


class NoisyEvaluator:
    """An interpreter over the torch backend's operators."""

    def __init__(self, graph: Graph) -> None:
        original_ids = {node.name for node in all_nodes(graph)}
        graph = lower(with_parents(graph), lacks).whole()
        self._parents = {name_of(node): parent_of(node) for node in all_nodes(graph) if node.name not in original_ids}
        self._dtypes = {value.name: value.dtype for node in all_nodes(graph) for value in node.outputs}
        self._requantizers = find_requantizers(graph)
        self._graph = widen(graph)
        self._calls = {node: bind(node, self._graph) for node in all_nodes(self._graph)}
        self._last_reader = {value: node for node in self._graph.graph for value in reads(node)}
        self._weights = {
            name: value.const_value
            for scope in graph.graphs()
            for name, value in scope.initializers.items()
            if value.const_value is not None
        }
        self._weight_cache: _Values = {}
        self._caches_weights = weight_bytes(graph) <= _MAX_CACHED_WEIGHT_BYTES
        self._sum_lengths: dict[Node, int] = {}
        """Measured in a sample's plain run, for its noisy runs."""

    def run(self, inputs: Tensors, seed: int | None, gain: float = 1.0) -> NoisyRun:
        """Run the graph with noise drawn from `seed` and scaled by `gain`, or without noise if `seed` is None."""
        main_graph = self._graph.graph
        noise = None if seed is None else Noise(seed, gain, self._requantizers)
        arguments = [_to_float64(to_tensor(inputs[name_of(value)])) for value in main_graph.inputs]
        try:
            with torch.inference_mode():
                results = self._run_scope(main_graph, arguments, self._weight_cache, noise)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unsupported(brief(error)) from error
        outputs = {name_of(value): to_array(result) for value, result in zip(main_graph.outputs, results, strict=True)}
        if noise is None:
            return NoisyRun(outputs)
        return NoisyRun(outputs, self._by_original_node(noise.overflows))

    def _by_original_node(self, overflows: dict[str, float]) -> dict[str, float]:
        """Attribute the overflows of lowered nodes to the nodes that they replace."""
        largest: dict[str, float] = {}
        for name, magnitude in overflows.items():
            parent = self._parents.get(name, name)
            largest[parent] = max(magnitude, largest.get(parent, 0.0))
        return largest

    def _run_scope(self, scope: ir.Graph, arguments: Any, outer: _Values, noise: Noise | None) -> tuple[Any, ...]:
        """Run the main graph or a subgraph, which can also read the values in `outer`."""
        local = dict(zip(scope.inputs, arguments, strict=True))
        values = ChainMap(local, outer)
        for node in scope:
            self._run_node(node, values, noise)
            for value in reads(node):
                if self._last_reader.get(value) is node and not value.is_graph_output():
                    local.pop(value, None)
        return tuple(self._resolve(value, values, noise) for value in scope.outputs)

    def _run_node(self, node: Node, values: _Values, noise: Noise | None) -> None:
        call = self._calls[node]
        arguments = [self._resolve(argument, values, noise) for argument in call.arguments]
        keywords = {name: self._resolve(value, values, noise) for name, value in call.keywords.items()}
        terms = self._sum_lengths.get(node, 1)
        if noise is not None:
            arguments = noise.perturb_inputs(node, arguments, terms, self._dtypes[node.outputs[0].name])
        results = call.function(*arguments, **keywords)
        if not call.returns_tuple:
            results = (results,)
        if noise is None:
            self._sum_lengths[node] = sum_length(node, arguments, results[0])
        for value, result in zip(node.outputs, results, strict=False):
            result = _to_float64(result)
            if noise is not None:
                result = noise.perturb_output(node, arguments, result, terms, self._dtypes[value.name])
            values[value] = result

    def _resolve(self, argument: Any, values: _Values, noise: Noise | None) -> Any:
        if isinstance(argument, ir.Graph):
            return lambda *inputs: self._run_scope(argument, inputs, values, noise)
        return resolve_argument(argument, lambda value: values[value] if value in values else self._load_weight(value))

    def _load_weight(self, value: Value) -> torch.Tensor:
        """Return a copy of a weight, in float64 if it is a float.

        A large model's weights are converted on each use, since caching them in float64 would take twice its size.
        """
        # torch warns that the array is read-only.
        with borrowed(self._weights[name_of(value)]) as array, warnings.catch_warnings(action="ignore"):
            tensor = share_as_tensor(array)
            dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.to(dtype, copy=True)
        if self._caches_weights:
            self._weight_cache[value] = tensor
        return tensor


def _to_float64(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
