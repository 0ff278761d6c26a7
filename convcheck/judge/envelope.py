"""The envelope: how far rounding alone can move each element of each output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.errors import Unsupported
from convcheck.graph import decisions
from convcheck.graph.model import Graph, all_nodes
from convcheck.graph.origin import describe
from convcheck.judge.matching import in_order_of
from convcheck.plugins import NoisyEvaluator
from convcheck.tensors import Tensors, is_float

QUICK_RUNS = 8
THOROUGH_RUNS = 32
# A threshold gives no sign of being near until noise crosses it. So a graph that has one gets further runs with
# louder noise, whose distances are scaled back. The gain is below the limit on z, so that such a jump passes.
LOUD_RUNS = 16
LOUD_GAIN = 3.0


@dataclass(frozen=True)
class Envelope:
    centre: Tensors
    """The plain float64 result, also of the scores that `choosers` name."""
    spread: Tensors
    """For each floating-point or quantized output, the largest distance of a noisy run from the centre."""
    others: tuple[Tensors, ...]
    """What the noisy runs gave for the other outputs, where it was not the centre."""
    resized: tuple[Tensors, ...]
    """The noisy runs in which an output had another shape, as when a detection fell below its threshold."""
    choosers: dict[str, decisions.Chooser]
    overflows: tuple[str, ...]
    """Descriptions of the nodes whose results their precision cannot hold."""


class EnvelopeMaker:
    def __init__(self, evaluator: Callable[[Graph], NoisyEvaluator], graph: Graph) -> None:
        self._choosers = decisions.choosers(graph)
        self._quantized = decisions.quantized_outputs(graph)
        self._loud_runs = LOUD_RUNS if decisions.has_jumps(graph) else 0
        self._evaluator = evaluator(decisions.exposing(graph, {c.scores for c in self._choosers.values()}))
        self._nodes = {node.name: node for node in all_nodes(graph)}

    def make(self, inputs: Tensors, thorough: bool, any_order: Sequence[str] = ()) -> Envelope:
        """The thorough envelope's runs include those of the quick one, so it is never narrower."""
        centre = self._evaluator.run(inputs, None).outputs
        spread = {n: np.zeros(a.shape) for n, a in centre.items() if is_float(a.dtype) or n in self._quantized}
        others: list[Tensors] = []
        resized: list[Tensors] = []
        overflows: dict[str, float] = {}
        gains = [1.0] * THOROUGH_RUNS + [LOUD_GAIN] * self._loud_runs if thorough else [1.0] * QUICK_RUNS
        for seed, gain in enumerate(gains):
            try:
                run = self._evaluator.run(inputs, seed, gain)
            except Unsupported:  # Noise on a computed size can leave shapes that do not fit together.
                continue
            overflows = run.overflows | overflows if gain == 1 else overflows
            outputs = in_order_of(centre, run.outputs, any_order)
            alike = {name: array for name, array in outputs.items() if array.shape == centre[name].shape}
            resized += [outputs] * (len(alike) < len(outputs))
            for name in alike.keys() & spread.keys():
                with np.errstate(invalid="ignore"):
                    distance = np.abs(alike[name].astype(np.float64) - centre[name]) / gain
                # Noise that pushes a value out of a function's domain gives no licence.
                spread[name] = np.maximum(spread[name], np.where(np.isfinite(distance), distance, 0))
            if moved := {n: a for n, a in alike.items() if n not in spread and not np.array_equal(a, centre[n])}:
                others.append(moved)
        nodes = {name: self._nodes.get(name) for name in overflows}
        described = (
            f"{describe(node) if node else name} reaches {overflows[name]:.3g}" for name, node in nodes.items()
        )
        return Envelope(centre, spread, tuple(others), tuple(resized), self._choosers, tuple(described))
