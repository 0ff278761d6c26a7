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
from convcheck.tensors import Array, Tensors, is_float

QUICK_RUNS = 8
THOROUGH_RUNS = 32
# A value near a threshold has no effect on the outputs until noise pushes it across. So a graph with a threshold gets
# extra runs with amplified noise, whose distances are divided by the gain. The gain is below the limit on z, so a jump
# that these runs find still passes.
AMPLIFIED_RUNS = 16
AMPLIFIED_GAIN = 3.0


@dataclass(frozen=True)
class Envelope:
    """What running a graph on one sample in float64, with and without noise, has shown."""

    centre: Tensors
    """The outputs of the run without noise, plus the score tensors that `choosers` name."""
    spread: Tensors
    """For each floating-point or quantized output, each element's largest distance from the centre in a noisy run."""
    alternatives: tuple[Tensors, ...]
    """The remaining outputs, which are integers or booleans, of each noisy run in which they left the centre."""
    resized: tuple[Tensors, ...]
    """The noisy runs in which an output had another shape, as when a detection fell below its threshold."""
    choosers: dict[str, decisions.Chooser]
    """The ArgMax, ArgMin or TopK behind each output that holds indices."""
    overflows: tuple[str, ...]
    """A description of each node whose result is outside the range of its precision."""


class EnvelopeMaker:
    """Computes the envelopes of one graph, a sample at a time."""

    def __init__(self, evaluator: Callable[[Graph], NoisyEvaluator], graph: Graph) -> None:
        self._choosers = decisions.choosers(graph)
        self._quantized = decisions.quantized_outputs(graph)
        self._amplified_runs = AMPLIFIED_RUNS if decisions.has_jumps(graph) else 0
        score_names = {chooser.scores for chooser in self._choosers.values()}
        self._evaluator = evaluator(decisions.exposing(graph, score_names))
        self._nodes = {node.name: node for node in all_nodes(graph)}

    def make(self, inputs: Tensors, thorough: bool, any_order: Sequence[str] = ()) -> Envelope:
        """Compute one sample's envelope. A thorough one includes the runs of a quick one, so it is never narrower."""
        centre = self._evaluator.run(inputs, None).outputs
        spread = {
            name: np.zeros(array.shape)
            for name, array in centre.items()
            if is_float(array.dtype) or name in self._quantized
        }
        alternatives: list[Tensors] = []
        resized: list[Tensors] = []
        overflows: dict[str, float] = {}
        for seed, gain in enumerate(self._gains(thorough)):
            try:
                run = self._evaluator.run(inputs, seed, gain)
            except Unsupported:  # Noise on a computed size can leave shapes that do not fit together.
                continue
            if gain == 1:
                overflows = run.overflows | overflows
            outputs = in_order_of(centre, run.outputs, any_order)
            same_shape = {name: array for name, array in outputs.items() if array.shape == centre[name].shape}
            if len(same_shape) < len(outputs):
                resized.append(outputs)
            changed = {}
            for name, array in same_shape.items():
                if name in spread:
                    spread[name] = np.maximum(spread[name], _deviation(array, centre[name], gain))
                elif not np.array_equal(array, centre[name]):
                    changed[name] = array
            if changed:
                alternatives.append(changed)
        descriptions = tuple(self._describe_overflow(name, peak) for name, peak in overflows.items())
        return Envelope(centre, spread, tuple(alternatives), tuple(resized), self._choosers, descriptions)

    def _gains(self, thorough: bool) -> list[float]:
        """Return the gain on the noise for each run."""
        if thorough:
            return [1.0] * THOROUGH_RUNS + [AMPLIFIED_GAIN] * self._amplified_runs
        return [1.0] * QUICK_RUNS

    def _describe_overflow(self, node_name: str, peak: float) -> str:
        node = self._nodes.get(node_name)
        return f"{describe(node) if node else node_name} reaches {peak:.3g}"


def _deviation(noisy: Array, centre: Array, gain: float) -> Array:
    """Compute each element's distance from the centre, scaled back to a gain of 1."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(noisy.astype(np.float64) - centre) / gain
    # Noise that pushes a value out of a function's domain must not widen the envelope.
    return np.where(np.isfinite(distance), distance, 0)
