"""Ranking a quantized graph's layers by the error that each causes in the outputs, and finding the bad scales."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from convcheck.evaluators import evaluate_constants
from convcheck.graph.model import Node, name_of
from convcheck.graph.pin import pin
from convcheck.graph.quantized.form import Quantizer
from convcheck.graph.work import flops_of
from convcheck.quantization.findings import BadScale, LayerName, Weighing
from convcheck.quantization.layers import PASSED_THROUGH, head_of, readers_of
from convcheck.quantization.scales import Fit, fits_of
from convcheck.quantization.simulation import relative_error
from convcheck.quantization.sketches import decibels
from convcheck.quantization.tracing import Traced
from convcheck.results import QuantizedLayer
from convcheck.tensors import Array, Tensors, shapes_of

_FLOPS_FOR_THE_RANKING = 5e11
_FEWEST_SAMPLES = 2
_FLOPS_OF_A_WEIGHT = 20
"""Reading a weight from RAM takes about as long as so many FLOPs."""
_DOMINATES = 2.0
"""Bad scales dominate the outputs' error if its power is this many times that with better ones."""
_HARMLESS = 0.1
"""A bad scale that causes less than this share of the worst one's error is no culprit."""
_KEEP_STEPS = PASSED_THROUGH | {"MaxPool", "Slice", "Split", "Pad"}


class Weigher:
    def __init__(self, traced: Traced, samples: Sequence[Tensors]) -> None:
        self._traced = traced
        self._samples = samples
        self._members: dict[Node, list[str]] = {}
        """For each layer, the names of its quantizers and constants."""
        for quantizer in traced.form.quantizers:
            if not _repeats_a_grid(quantizer, traced.form.quantizers):
                self._members.setdefault(traced.owner_of(quantizer), []).append(quantizer.name)
        for name, layer in traced.owners.items():
            self._members.setdefault(layer, []).append(name)
        pinned = pin(traced.form.graph, shapes_of(samples[0]), evaluate_constants)
        self._flops = {name_of(node): flops_of(node) for node in pinned.graph}
        cost = sum(self._flops.values()) + _FLOPS_OF_A_WEIGHT * sum(array.size for array in traced.as_is.values())
        self._exact = [traced.simulation.run(inputs, traced.restored) for inputs in samples]
        self._everything = [*(quantizer.name for quantizer in traced.form.quantizers), *traced.as_is]
        self._errors = np.array([self._error_on(number, self._everything) for number in range(len(samples))])
        self._few = _representatives(self._errors, int(_FLOPS_FOR_THE_RANKING / max(cost * len(self._members), 1)))

    def weigh(self) -> Weighing:
        fits = fits_of(self._traced, self._samples)
        errors = {layer: self._error(members) for layer, members in self._members.items()}
        ranked = sorted(errors, key=lambda layer: -errors[layer])
        total = sum(errors.values())
        names = [self._traced.name_of(layer) for layer in ranked]
        rows = [self._row(layer, name, errors[layer], total, fits) for layer, name in zip(ranked, names, strict=True)]
        bad = [fit for fit in fits if fit.is_bad]
        gain = self._gain_of_mending(bad)
        scales = self._worst_of(bad) if gain >= _DOMINATES else []
        at_inputs = [fit for fit in bad if fit.quantizer is not None and head_of(fit.quantizer.tensor) is None]
        misfitting = tuple(f"the quantizer of an input {fit.hint}" for fit in at_inputs)
        gain_db = decibels(gain, 1.0) or 0.0
        return Weighing(tuple(rows), tuple(names), tuple(scales), gain_db, misfitting)

    def _error_on(self, number: int, on: Collection[str], mended: Sequence[Fit] = ()) -> float:
        """Measure the error of one sample's outputs, with only these quantizers and quantized constants."""
        traced = self._traced
        variables = traced.restored | {name: traced.as_is[name] for name in on if name in traced.as_is}
        grids = {fit.name: fit.better for fit in mended if fit.better is not None}
        for name in grids.keys() & variables.keys():
            variables[name] = grids[name].rounded(traced.exact[name]).astype(variables[name].dtype)
        switches = [name for name in on if name not in traced.as_is]
        return relative_error(
            traced.simulation.run(self._samples[number], variables, switches, grids), self._exact[number]
        )

    def _error(self, on: Collection[str]) -> float:
        """Estimate the mean error over all samples from a few."""
        return sum(weight * self._error_on(number, on) for number, weight in self._few.items())

    def _gain_of_mending(self, bad: list[Fit]) -> float:
        if not bad:
            return 1.0
        error = float(self._errors.sum())
        mended = sum(self._error_on(number, self._everything, bad) for number in range(len(self._samples)))
        return error / mended if mended else (math.inf if error else 1.0)

    def _worst_of(self, bad: list[Fit]) -> list[BadScale]:
        counted = {name for members in self._members.values() for name in members}
        errors = {fit: self._error([fit.name]) for fit in bad if fit.name in counted}
        least = _HARMLESS * max(errors.values(), default=0)
        return [self._bad_scale(fit) for fit in sorted(errors, key=lambda fit: -errors[fit]) if errors[fit] >= least]

    def _bad_scale(self, fit: Fit) -> BadScale:
        name = self._traced.name_of(fit.layer)
        if fit.quantizer is None:
            return BadScale(name, (), f"the quantizer of its weight {fit.hint}", fit.bits_lost)
        readers = list(dict.fromkeys(readers_of(fit.quantizer.dequantizer.outputs[0])))
        role = "input" if fit.layer in readers else "result"
        others = [node for node in readers if head_of(node.outputs[0]) is not fit.layer]
        hint = f"the quantizer of its {role} {fit.hint}"
        return BadScale(name, tuple(map(self._traced.name_of, others)), hint, fit.bits_lost)

    def _row(self, layer: Node, name: LayerName, error: float, total: float, fits: list[Fit]) -> QuantizedLayer:
        own = [fit for fit in fits if fit.name in self._members[layer]]
        return QuantizedLayer(
            node=name.node,
            op=name.op,
            module=name.origin.module,
            source=name.origin.source,
            share=error / total if total else 0.0,
            output_snr_db=decibels(1.0, error),
            snr_db=min((fit.snr_db for fit in own if fit.snr_db is not None), default=None),
            clipped=max((fit.clipped for fit in own), default=None),
            used_range=min((fit.used for fit in own), default=None),
            flops=self._flops.get(name_of(layer), 0),
        )


def _representatives(errors: Array, count: int) -> dict[int, float]:
    """Draw samples in proportion to their errors, since a few may have most of it. Give each one's weight in a mean."""
    if count >= len(errors) or not errors.any():
        return dict.fromkeys(range(len(errors)), 1 / len(errors))
    count = max(count, _FEWEST_SAMPLES)
    order = np.argsort(errors)
    drawn = order[np.searchsorted(np.cumsum(errors[order]), (np.arange(count) + 0.5) / count * errors.sum())]
    return {number: times / count * errors.mean() / errors[number] for number, times in Counter(drawn.tolist()).items()}


def _repeats_a_grid(quantizer: Quantizer, others: list[Quantizer]) -> bool:
    """Tell whether a quantizer changes nothing, because its values were only moved since one with the same grid."""
    node = quantizer.tensor.producer()
    while node is not None and node.op_type in _KEEP_STEPS and node.op_type != "DequantizeLinear":
        node = node.inputs[0].producer() if node.inputs[0] is not None else None
    own, earlier = quantizer.grid, next((other.grid for other in others if other.dequantizer is node), None)
    if own is None or earlier is None:
        return False
    return np.array_equal(own.bottom, earlier.bottom) and np.array_equal(own.top, earlier.top)
