"""How well each quantizer's scale suits its tensor."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.evaluators import build_plain
from convcheck.graph.decisions import exposing
from convcheck.graph.model import Node, name_of
from convcheck.graph.quantized.form import Quantizer, without_quantizers
from convcheck.graph.quantized.grid import Grid
from convcheck.quantization.hints import spelt
from convcheck.quantization.layers import head_of, readers_of
from convcheck.quantization.sketches import Sketch, decibels
from convcheck.quantization.tracing import Traced
from convcheck.tensors import Array, Tensors

MOST_BITS_LOST = 2.0
_UNUSUAL_ROWS = 0.1
"""Data that a quantizer was not calibrated on has a few rows beyond any range. So many of the worst do not count."""
_USUAL_OVERSHOOT = 1.25
_FEW_CLIPPED = 0.1
"""Such data also goes a little beyond the range. That does not count either, while it concerns so few of the values."""
_FEWEST_VALUES = 32
_MAX_ROWS_OF_A_SAMPLE = 64
_BOUNDED = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1)}
"""Kernels fix the scale after these functions to their whole range, so no calibration chooses it."""
_ATTENTION_MASK = -5e3
_WIDEST_JUDGED = 2**16
"""A bias has far more steps than it needs, by design."""


@dataclass(frozen=True, eq=False)
class Fit:
    """One quantizer, of an activation or of a constant, held against the values that it rounds."""

    name: str
    layer: Node
    snr_db: float | None
    clipped: float
    """The share of the values that lie beyond its range."""
    used: float
    """The share of its range that the values span."""
    bits_lost: float = 0.0
    better: Grid | None = None
    hint: str = ""
    quantizer: Quantizer | None = None

    @property
    def is_bad(self) -> bool:
        return self.bits_lost > MOST_BITS_LOST


def fits_of(traced: Traced, samples: Sequence[Tensors]) -> list[Fit]:
    sketches = _sketch_activations(traced, samples)
    activations = [_of_activation(traced, one, sketches[one.name]) for one in traced.form.quantizers]
    grids = {name: grid for name, grid in traced.form.weights.items() if name in traced.exact}
    weights = [_of_weight(traced, name, grid) for name, grid in grids.items()]
    return [fit for fit in (*activations, *weights) if fit is not None]


def _sketch_activations(traced: Traced, samples: Sequence[Tensors]) -> dict[str, Sketch]:
    tensors = {quantizer.name: name_of(quantizer.dequantizer.outputs[0]) for quantizer in traced.form.quantizers}
    if not tensors:
        return {}
    run = build_plain(exposing(without_quantizers(traced.form, traced.exact), set(tensors.values()))).run
    sketches: dict[str, list[Sketch]] = {name: [] for name in tensors}
    for inputs in samples:
        batch = next((len(array) for array in inputs.values() if array.ndim), 1)
        values = run(inputs)
        for name, tensor in tensors.items():
            has_rows = values[tensor].shape[:1] == (batch,) and batch > 0
            sketches[name].append(Sketch.of(values[tensor], _row_count(batch) if has_rows else 1))
    return {name: Sketch.joined(parts) for name, parts in sketches.items()}


def _row_count(batch: int) -> int:
    return max(count for count in range(1, _MAX_ROWS_OF_A_SAMPLE + 1) if batch % count == 0)


def _of_activation(traced: Traced, quantizer: Quantizer, sketch: Sketch) -> Fit | None:
    layer, grid = traced.owner_of(quantizer), quantizer.grid
    if any(reader.op_type == "Softmax" for reader in readers_of(quantizer.tensor)):
        sketch = sketch.where(sketch.values > _ATTENTION_MASK)
    if not sketch.values.size or (grid is not None and grid.scale.size > 1):
        return None
    signal = sketch.total(np.square(sketch.values))
    if grid is None:
        widest = Grid(np.ones(()), np.zeros(()), 0, 255).covering(np.array(sketch.bottom), np.array(sketch.top))
        return Fit(quantizer.name, layer, decibels(signal, sketch.total(sketch.noise(widest))), 0.0, 1.0)
    bottom, top, step = float(grid.bottom), float(grid.top), abs(float(grid.scale))
    snr_db = decibels(signal, sketch.total(np.square(grid.rounded(sketch.values) - sketch.values)))
    clipped = sketch.total((sketch.values < bottom - step) | (sketch.values > top + step)) / sketch.counts.sum()
    used = (min(sketch.top, top) - max(sketch.bottom, bottom)) / (top - bottom or math.inf)
    if sketch.counts.sum() < _FEWEST_VALUES or not signal or _is_fixed_by_its_function(quantizer, grid):
        return Fit(quantizer.name, layer, snr_db, clipped, used)
    better = sketch.best_grid(grid)
    hint = (
        f"{_what_it_does(clipped, used)}: with {spelt(grid)} it holds {bottom:.3g} to {top:.3g}, and the values reach "
        f"from {sketch.bottom:.3g} to {sketch.top:.3g}. {spelt(better).capitalize()} would do"
    )
    lenient = dataclasses.replace(grid, scale=grid.scale * _USUAL_OVERSHOOT) if 0 < clipped < _FEW_CLIPPED else grid
    bits_lost = _bits_lost(sketch, lenient, better)
    return Fit(quantizer.name, layer, snr_db, clipped, used, bits_lost, better, hint, quantizer)


def _is_fixed_by_its_function(quantizer: Quantizer, grid: Grid) -> bool:
    head = head_of(quantizer.tensor)
    bounds = None if head is None else _BOUNDED.get(head.op_type)
    return bounds is not None and np.allclose((grid.bottom, grid.top), bounds, 0, 1.5 * abs(float(grid.scale)))


def _bits_lost(sketch: Sketch, grid: Grid, better: Grid) -> float:
    own, least = (np.bincount(sketch.rows, sketch.counts * sketch.noise(one)) for one in (grid, better))
    unusual = max(round(_UNUSUAL_ROWS * len(own)), int(len(own) > 3))
    usual = np.argsort(own - least)[: len(own) - unusual]
    return _bits(own[usual].sum(), least[usual].sum())


def _of_weight(traced: Traced, name: str, grid: Grid) -> Fit | None:
    exact = traced.exact[name].astype(np.float32)
    beyond = (exact < grid.bottom - np.abs(grid.scale)) | (exact > grid.top + np.abs(grid.scale))
    if exact.size < 2 or (grid.high - grid.low > _WIDEST_JUDGED and not beyond.any()):
        return None
    noise = _power(grid.rounded(exact) - exact)
    snr_db = decibels(_power(exact), noise)
    shared = grid.shared_axes(exact.ndim)
    if grid.scale.size == exact.size:  # Scales for blocks are stored for each element.
        return Fit(name, traced.owners[name], snr_db, float(beyond.mean()), 1.0)
    bottom, top = exact.min(shared, keepdims=True), exact.max(shared, keepdims=True)
    better = grid.covering(bottom, top)
    spans = np.minimum(top, grid.top) - np.maximum(bottom, grid.bottom)
    used = float(np.median(spans / np.maximum(grid.top - grid.bottom, 1e-38)))
    bits_lost = _bits(noise, _power(np.minimum(np.abs(exact), better.scale / math.sqrt(12))))
    hint = f"{_what_it_does(float(beyond.mean()), used)}: it has {spelt(grid)}, and {spelt(better)} would do"
    return Fit(name, traced.owners[name], snr_db, float(beyond.mean()), used, bits_lost, better, hint)


def _what_it_does(clipped: float, used: float) -> str:
    return f"clips {100 * clipped:.2g}% of its values" if clipped else f"uses {100 * used:.2g}% of its range"


def _power(array: Array) -> float:
    return float(np.square(array, dtype=np.float64).sum())


def _bits(noise: float, least: float) -> float:
    return max(math.log2(noise / least) / 2, 0.0) if noise and least else 0.0
