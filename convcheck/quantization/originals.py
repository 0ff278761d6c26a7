"""Finding the source's weight that a port's was rounded from: in any layout, and with later layers folded in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from convcheck.graph.model import Graph, Node, attribute, constant, name_of, reads
from convcheck.graph.quantized.grid import Grid
from convcheck.layouts import Layout, distance, layouts_between, sketch_of
from convcheck.quantization.layers import next_step, stored, weight_of
from convcheck.tensors import Array

_HALF_A_STEP = 0.501
_FOLDING_EPSILONS = 4
"""A converter folds and divides in floats, whose rounding adds to that of the grid."""
_EPSILONS_OF_A_BIAS = 64
"""A folded bias is a difference, so it errs by the size of its largest element."""
_LAYOUTS_TRIED = 8
_SAME_SIGNS = 0.85
_FEWEST_FOR_SIGNS = 16


@dataclass(frozen=True, eq=False)
class Original:
    """One of the source's constants, as a converter may have seen it."""

    name: str
    reader: Node
    stored: Array
    factor: Array | None = None
    biases: tuple[Array, ...] = ()
    """The biases that may go with it, as more of the layers after it are folded in."""

    def values(self) -> Array:
        return self.stored if self.factor is None else (self.stored * self.factor).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Match:
    original: Original
    values: Array
    """The original's, in the port's layout."""
    fits: bool
    """Whether the port's weight is these values, rounded."""


class Originals:
    def __init__(self, source: Graph) -> None:
        self._by_size: dict[int, list[Original]] = {}
        self._values: tuple[int, list[Array]] = (-1, [])
        for node in source.graph:
            for original in _originals_of(node):
                self._by_size.setdefault(original.stored.size, []).append(original)

    def match(self, weight: Array, grid: Grid | None, node_id: str) -> Match | None:
        """Find the original that `weight` was rounded from, or else one that it was evidently meant to be."""
        originals = self._by_size.get(weight.size, [])
        if self._values[0] != weight.size:
            self._values = (weight.size, [original.values() for original in originals])
        wanted = sketch_of(weight)
        ends = [] if grid is None else [_sketch(end, weight) for end in (grid.bottom, grid.top)]
        ways: list[tuple[float, bool, Original, Array, Layout]] = []
        for original, values in zip(originals, self._values[1], strict=True):
            for layout in layouts_between(values.shape, weight.shape):
                sketch = layout.sketch(values)
                if ends:
                    sketch = _clipped(sketch, *ends)
                error = float(np.square(sketch - wanted).sum())
                ways.append((error, original.reader.name != node_id, original, values, layout))
        ways.sort(key=lambda way: way[:2])
        for *_, original, values, layout in ways[:_LAYOUTS_TRIED]:
            if not misfits(weight, layout(values), grid).any():
                return Match(original, layout(values), fits=True)
        if weight.size < _FEWEST_FOR_SIGNS:
            return None
        # Wrong scales keep a weight's signs, and hardly any other weight has those.
        alike = [way[2:] for way in ways if _look_alike(wanted, way[4].sketch(way[3]))]
        if not alike:
            return None
        original, values, layout = min(alike, key=lambda way: np.median(np.abs(way[2].sketch(way[1]) - wanted)))
        return Match(original, layout(values), fits=False)


def misfits(weight: Array, original: Array, grid: Grid | None, is_bias: bool = False) -> Array:
    """Mark the elements of `weight` that are more than half a step from the original, where the grid reaches that."""
    precisions = (float(ml_dtypes.finfo(array.dtype).eps) for array in (weight, original))
    eps = max(*precisions, float(np.finfo(np.float32).eps))
    exact = original.astype(np.float64)
    slack = _FOLDING_EPSILONS * eps * np.abs(exact)
    if is_bias:
        slack += min(_EPSILONS_OF_A_BIAS * eps, _FOLDING_EPSILONS * 2.0**-10) * np.abs(exact).max(initial=0)
    if grid is None:
        return np.asarray(np.abs(weight - exact) > slack + float(ml_dtypes.finfo(weight.dtype).smallest_subnormal))
    error = np.minimum(np.abs(weight - exact), np.abs(weight - _clipped(exact, grid.bottom, grid.top)))
    negligible = np.where(grid.scale == 0, eps * np.abs(exact).max(initial=0), 0)
    return np.asarray(error > _HALF_A_STEP * np.abs(grid.scale) + slack + negligible)


def _clipped(values: Array, bottom: Array, top: Array) -> Array:
    """A grid with no range clips nothing: it was made for zeros."""
    return np.where(bottom < top, np.clip(values, bottom, top), values)


def match_bias(bias: Array, grid: Grid | None, weight: Original) -> Match | None:
    """Find which of a layer's biases the port's was rounded from. If none, give the one with the most folded in."""
    biases = [one.reshape(bias.shape) for one in weight.biases if one.size == bias.size]
    fitting = [one for one in biases if not misfits(bias, one, grid, is_bias=True).any()]
    if fitting:
        return Match(weight, min(fitting, key=lambda one: distance(bias, one)), fits=True)
    return Match(weight, biases[-1], fits=False) if biases else None


def _sketch(array: Array, like: Array) -> Array:
    return sketch_of(np.broadcast_to(array, like.shape))


def _look_alike(first: Array, second: Array) -> bool:
    products = (first * second)[(first != 0) & (second != 0)]
    has_both_signs = min((second > 0).sum(), (second < 0).sum()) >= _FEWEST_FOR_SIGNS / 4
    return distance(first, second) < 0.25 or bool(
        has_both_signs and products.size and (products > 0).mean() > _SAME_SIGNS
    )


def _originals_of(node: Node) -> Iterator[Original]:
    weight = weight_of(node)
    for value in filter(None, map(stored, reads(node))):
        array = constant(value)
        assert array is not None
        axis = _channel_axis(node, array) if value is weight and value in node.inputs[1:2] else None
        if axis is None:
            yield Original(name_of(value), node, array)
            continue
        foldings: dict[bytes, tuple[Array, list[Array]]] = {}
        for factor, bias in _foldings(node, array.shape[axis]):
            foldings.setdefault(factor.tobytes(), (factor, []))[1].append(bias)
        for factor, biases in foldings.values():
            along = None if (factor == 1).all() else factor.reshape(-1, *[1] * (array.ndim - 1 - axis))
            yield Original(name_of(value), node, array, along, tuple(biases))


def _channel_axis(node: Node, weight: Array) -> int | None:
    if node.op_type == "Conv" or (node.op_type == "Gemm" and attribute(node, "transB", 0)):
        return 0
    if node.op_type == "ConvTranspose":
        return 1 if attribute(node, "group", 1) == 1 else None
    return weight.ndim - 1 if node.op_type in ("Gemm", "MatMul") and weight.ndim > 1 else None


def _foldings(product: Node, channels: int) -> Iterator[tuple[Array, Array]]:
    """Yield the factor on the weight and the bias, before and after each step that a converter can fold in."""

    def vectors(node: Node, start: int = 0) -> list[Array]:
        arrays = (constant(stored(value)) for value in node.inputs[start:])
        return [array.astype(np.float64).ravel() for array in arrays if array is not None]

    own = vectors(product, 2)
    factor, bias = np.ones(channels), np.zeros(channels) + (own[0] if own and own[0].size in (1, channels) else 0)
    yield factor, bias
    step = product
    while (following := next_step(step)) is not None:
        step = following
        constants = vectors(step)
        if any(array.size not in (1, channels) for array in constants):
            return
        if step.op_type in ("Sub", "Div") and stored(step.inputs[1]) is None:
            return
        times, plus = _as_affine(step, constants)
        factor, bias = factor * times, bias * times + plus
        yield factor, bias


def _as_affine(step: Node, constants: list[Array]) -> tuple[Array | float, Array | float]:
    if step.op_type == "BatchNormalization":
        scale, shift, mean, variance = constants
        times = scale / np.sqrt(variance + attribute(step, "epsilon", 1e-5))
        return times, shift - mean * times
    (operand,) = constants
    if step.op_type in ("Add", "Sub"):
        return 1.0, operand if step.op_type == "Add" else -operand
    return operand if step.op_type == "Mul" else 1 / np.where(operand == 0, math.inf, operand), 0.0
