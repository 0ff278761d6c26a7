"""The envelope: how far rounding alone can move each element of each output."""

from dataclasses import dataclass

import numpy as np

from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, all_nodes
from convcheck.graph.origin import describe
from convcheck.plugins import NoisyEvaluator
from convcheck.tensors import Tensors, is_float

QUICK_RUNS = 8
THOROUGH_RUNS = 32


@dataclass(frozen=True)
class Envelope:
    centre: Tensors
    """The plain float64 result."""
    spread: Tensors
    """For each floating-point output, the largest distance of a noisy run from the centre."""
    others: tuple[Tensors, ...]
    """What the noisy runs gave for integer and boolean outputs, where it was not the centre."""
    overflows: tuple[str, ...]
    """Descriptions of the nodes whose results their precision cannot hold."""


class EnvelopeMaker:
    def __init__(self, evaluator: NoisyEvaluator, graph: Graph) -> None:
        self._evaluator = evaluator
        self._nodes = {node.name: node for node in all_nodes(graph)}

    def make(self, inputs: Tensors, thorough: bool) -> Envelope:
        """The thorough envelope's runs include those of the quick one, so it is never narrower."""
        centre = self._evaluator.run(inputs, None).outputs
        spread = {name: np.zeros(array.shape) for name, array in centre.items() if is_float(array.dtype)}
        others: list[Tensors] = []
        overflows: dict[str, float] = {}
        for seed in range(THOROUGH_RUNS if thorough else QUICK_RUNS):
            try:
                run = self._evaluator.run(inputs, seed)
            except Unsupported:  # Noise on a computed size can leave shapes that do not fit together.
                continue
            overflows = run.overflows | overflows
            alike = {name: array for name, array in run.outputs.items() if array.shape == centre[name].shape}
            for name in alike.keys() & spread.keys():
                with np.errstate(invalid="ignore"):
                    distance = np.abs(alike[name] - centre[name])
                # Noise that pushes a value out of a function's domain gives no licence.
                spread[name] = np.maximum(spread[name], np.where(np.isfinite(distance), distance, 0))
            if moved := {n: a for n, a in alike.items() if n not in spread and not np.array_equal(a, centre[n])}:
                others.append(moved)
        described = (f"{describe(self._nodes[name])} reaches {size:.3g}" for name, size in overflows.items())
        return Envelope(centre, spread, tuple(others), tuple(described))
