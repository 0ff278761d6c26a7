"""Saying how a quantized constant differs from the source's."""

from dataclasses import dataclass

import numpy as np

from convcheck.graph.quantized.form import Misreading
from convcheck.graph.quantized.grid import Grid
from convcheck.quantization.originals import misfits
from convcheck.tensors import Array

_NEAR_IN_STEPS = 0.75
_SHARE_LEFT_BY_A_FIT = 0.02
_FEWEST_IN_A_CHANNEL = 4
_LEAST_SHARE_ON_PURPOSE = 0.02
_MOST_STEPS_ON_PURPOSE = 8


@dataclass(frozen=True)
class Hint:
    text: str
    may_be_on_purpose: bool = False
    """Whether it looks like the work of a quantizer that chooses its roundings, or corrects biases."""


def of_constant(role: str, got: Array, exact: Array, grid: Grid | None) -> Hint:
    wrong = misfits(got, exact, grid, is_bias=role == "bias")
    got, exact = got.astype(np.float64), exact.astype(np.float64)
    if not got.any():
        return Hint(f"its {role} is all 0 here, and not in the source")
    if role == "bias" or grid is None:
        text = f"its {role} differs from the source's by up to {np.abs(got - exact).max():.3g}"
        return Hint(f"{text}, in {wrong.sum():,} of {wrong.size:,} channels", may_be_on_purpose=wrong.mean() > 0.5)
    step = np.broadcast_to(np.where(grid.scale == 0, np.abs(grid.scale).max() or 1, np.abs(grid.scale)), got.shape)
    steps_off = (got - exact) / step
    if (far := np.abs(steps_off) > _NEAR_IN_STEPS).any():
        allowed = _SHARE_LEFT_BY_A_FIT * far.sum()
        if cause := _as_shift(role, steps_off, allowed) or _as_factor(role, got, exact, step, allowed):
            return Hint(cause)
    largest = float(np.abs(steps_off[wrong]).max())
    text = f"{wrong.sum():,} of the {wrong.size:,} values of its {role} are up to {largest:.3g} steps from the source's"
    is_spread = wrong.mean() > _LEAST_SHARE_ON_PURPOSE and _NEAR_IN_STEPS < largest < _MOST_STEPS_ON_PURPOSE
    return Hint(f"{text}, where rounding gives half a step", may_be_on_purpose=bool(is_spread))


def of_misreading(misreading: Misreading) -> Hint:
    made, read = misreading.quantizer.grid, misreading.grid
    assert made is not None
    return Hint(f"its result is quantized with {spelt(made)}, and dequantized with {spelt(read)}")


def spelt(grid: Grid) -> str:
    if grid.scale.size > 1:
        return f"scales from {grid.scale.min():.3g} to {grid.scale.max():.3g}"
    return f"scale {float(grid.scale.item()):.3g} and zero point {int(grid.zero.flat[0])}"


def _as_shift(role: str, steps_off: Array, allowed: float) -> str | None:
    shift = round(float(np.median(steps_off)))
    if not shift or (np.abs(steps_off - shift) > _NEAR_IN_STEPS).sum() > allowed:
        return None
    return f"the zero point of its {role} is too {'low' if shift > 0 else 'high'} by {abs(shift)}"


def _as_factor(role: str, got: Array, exact: Array, step: Array, allowed: float) -> str | None:
    """Try one factor for the whole tensor, and then one for each channel of each axis."""
    axes = range(got.ndim)
    channel_axes = [axis for axis in axes if 1 < got.shape[axis] <= got.size / _FEWEST_IN_A_CHANNEL]
    for kept in (None, *channel_axes):
        others = tuple(axis for axis in axes if axis != kept)
        powers = np.square(exact).sum(others, keepdims=True)
        factors = np.divide((got * exact).sum(others, keepdims=True), powers, np.ones_like(powers), where=powers > 0)
        if (np.abs(got - factors * exact) > _NEAR_IN_STEPS * step).sum() > allowed:
            continue
        if kept is None:
            return f"its {role} is {factors.item():.3g} times the source's, so its scale is wrong"
        is_off = (np.abs(got - exact) > _NEAR_IN_STEPS * step).any(others, keepdims=True)
        low, high = factors[is_off].min(), factors[is_off].max()
        times = f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
        return (
            f"{is_off.sum():,} of the {is_off.size:,} channels of its {role} are {times} times the source's, "
            "so their scales are wrong, or a normalization was folded in wrongly"
        )
    return None
