"""The diagnosis of a port that has a graph. It runs in a worker of its own."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from convcheck import registry
from convcheck.diagnose.causes.explaining import Explainer, unreached_differences
from convcheck.diagnose.folding import folded_like
from convcheck.diagnose.gaps import Bridge, GapSearch
from convcheck.diagnose.mistakes import Mistake, by_cause
from convcheck.diagnose.network import Network, Outlet
from convcheck.diagnose.walk import Values, Walk
from convcheck.diagnose.weights import WeightIndex
from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.model import Graph
from convcheck.graph.pin import pin
from convcheck.layouts import distance
from convcheck.tensors import Tensors

# In float64, and on the same inputs, two right layers differ only by the rounding of their constants.
_TOLERANCES = {ir.DataType.BFLOAT16: 8e-3, ir.DataType.FLOAT16: 1e-3}
_FLOAT32_TOLERANCE = 1e-6
_NEAR = (8, 4, 4.0)
"""How many products to run ahead, the layers in a gap, and the cost up to which no wider search is needed."""
_WIDE = (math.inf, 24, math.inf)
_WHOLE = (math.inf, math.inf, math.inf)


@dataclass(frozen=True)
class Side:
    """One model on the failing sample."""

    graph: Path
    inputs: Tensors
    outputs: Tensors
    """What it has really computed, under the source's names and in its layout."""
    outlets: Mapping[str, Outlet]
    was_quantized: bool = False
    """Whether a quantizer has made it, which leaves no layer of its own for a batch normalization."""


@dataclass(frozen=True)
class Diagnosis:
    mistakes: list[Mistake] = field(default_factory=list)
    is_complete: bool = True
    """Whether it has reached the outputs before the time ran out."""


class _OutOfTime(Exception):
    pass


class Diagnoser:
    """The object in the worker."""

    def __init__(self) -> None:
        registry.role("envelope")
        self._deadline = math.inf

    def diagnose(self, source: Side, port: Side, scratch: Path, seconds: float) -> Diagnosis:
        """Find the port's mistakes. It has none if either graph does not stand for its model on this sample."""
        self._deadline = time.monotonic() + seconds
        mistakes: list[Mistake] = []
        try:
            self._collect(source, port, scratch, mistakes)
        except _OutOfTime:
            return Diagnosis(by_cause(mistakes), is_complete=False)
        finally:
            scratch.unlink(missing_ok=True)
        return Diagnosis(by_cause(mistakes))

    def _collect(self, source: Side, port: Side, scratch: Path, mistakes: list[Mistake]) -> None:
        source_graph, port_graph = storage.load(source.graph), storage.load(port.graph)
        if port.was_quantized:
            source_graph = folded_like(pin(source_graph, {}, evaluate_constants), port_graph)
        ours = Network(source_graph, source.inputs, source.outlets)
        theirs = Network(port_graph, port.inputs, port.outlets)
        tolerance = max(map(_tolerance_for, (ours.graph, theirs.graph)))
        port_outputs = _outputs_of(Values(theirs, scratch, self._check_time))
        values = Values(ours, scratch, self._check_time)
        if not _graphs_show_the_failure(source, port, _outputs_of(values), port_outputs):
            return
        walk = Walk(theirs, values, WeightIndex(theirs, ours, tolerance), self._check_time)
        while bridge := _next_bridge(walk):
            explainer = Explainer(walk, bridge)
            mistakes += explainer.explain()
            walk = walk.with_match(bridge.gap.end, explainer.match)
        if mistakes:
            mistakes += unreached_differences(walk)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime


def _next_bridge(walk: Walk) -> Bridge | None:
    for reach, max_layers, max_cost in (_NEAR, _WIDE, _WHOLE):
        walk.advance(reach)
        if walk.is_finished:
            return None
        bridge = GapSearch(walk, max_layers).best()
        if bridge is not None and bridge.cost <= max_cost:
            return bridge
    return None


def _tolerance_for(graph: Graph) -> float:
    types = {value.dtype for value in graph.graph.initializers.values()}
    return max((tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in types), default=_FLOAT32_TOLERANCE)


def _outputs_of(values: Values) -> Tensors:
    return {name: values[sink] for sink, name in values.network.sinks.items()}


def _graphs_show_the_failure(source: Side, port: Side, source_graph: Tensors, port_graph: Tensors) -> bool:
    """Tell whether the two graphs differ as the models do. If not, an exporter or a runtime is at fault."""
    for name, ours in source_graph.items():
        between_graphs = distance(port_graph[name], ours)
        off_its_model = max(distance(source.outputs[name], ours), distance(port.outputs[name], port_graph[name]))
        if between_graphs and (off_its_model < 1e-4 or off_its_model < between_graphs / 2):
            return True
        if off_its_model < 0.05 and off_its_model < 10 * between_graphs:  # Half precision can hide a small mistake.
            return True
    return False
