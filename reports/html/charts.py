"""The geometry of the report's charts. Their size does not grow with the number of nodes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from convcheck.envelopes.allowance import LIMIT
from convcheck.results import Check, Layer

_GAUGE_DECADES = 3
_WIDTH = 900
_HEIGHT = 150
_PARTITION_HEIGHT = 28
_MAX_BARS = 450
_MAX_MARKS = 20
_MIN_EXPONENT = -9
_MAX_SHARES = 12
_SHARE_PITCH = 18
_SHARE_WIDTH = 560
_LABEL_LENGTH = 48


def gauge_percent(z: float) -> float:
    """Find the position of `z` on a logarithmic bar that has the limit in its middle."""
    decades = math.log10(z / LIMIT) if z > 0 else -_GAUGE_DECADES
    decades = max(-_GAUGE_DECADES, min(_GAUGE_DECADES, decades))
    return round(50 + 50 * decades / _GAUGE_DECADES, 1)


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    height: float
    title: str
    css_class: str


@dataclass(frozen=True)
class LayerChart:
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    """The y position and the label of each grid line."""
    marks: list[tuple[float, int]]
    """The x position and the number of each culprit."""


def layer_chart(check: Check) -> LayerChart:
    """Chart the accumulated relative error at each node, on a logarithmic axis.

    Where a bar stands for several nodes, it shows the worst.
    """
    max_exponent = _max_exponent(check.layers)
    culprit_numbers = {node: number for number, culprit in enumerate(check.culprits, start=1) for node in culprit.nodes}
    group_size = math.ceil(len(check.layers) / _MAX_BARS)
    groups = [check.layers[start : start + group_size] for start in range(0, len(check.layers), group_size)]
    pitch = _WIDTH / len(groups)
    width = 0.85 * pitch if pitch > 4 else pitch
    bars = []
    culprit_positions: dict[int, float] = {}
    for index, group in enumerate(groups):
        worst = max(group, key=lambda layer: _exponent(layer, max_exponent))
        share = (_exponent(worst, max_exponent) - _MIN_EXPONENT) / (max_exponent - _MIN_EXPONENT)
        height = max(_HEIGHT * min(share, 1), 1)
        culprits = [culprit_numbers[layer.node] for layer in group if layer.node in culprit_numbers]
        css_class = "culprit" if culprits else ""
        bars.append(Bar(round(index * pitch, 2), round(width, 2), round(height, 1), _title(worst), css_class))
        for number in culprits:
            culprit_positions.setdefault(number, round((index + 0.45) * pitch, 1))
    marks = [(x, number) for number, x in culprit_positions.items()]
    return LayerChart(bars, _ticks(max_exponent), marks[:_MAX_MARKS])


def _max_exponent(layers: Sequence[Layer]) -> int:
    """Find the power of ten at the top of the axis, which is at least 0."""
    errors = [layer.relative for layer in layers if layer.relative and math.isfinite(layer.relative)]
    return math.ceil(math.log10(max([1, *errors])))


def _exponent(layer: Layer, max_exponent: int) -> float:
    """Get the logarithm of a node's relative error. An error that is not finite goes to the top of the axis."""
    if layer.max_abs is None or not math.isfinite(layer.max_abs):
        return max_exponent
    if not layer.relative:
        return _MIN_EXPONENT
    return max(math.log10(layer.relative), _MIN_EXPONENT)


def _title(layer: Layer) -> str:
    return " ".join(filter(None, [layer.op, layer.node, layer.module, layer.source, f"{layer.relative or 0:.1e}"]))


def _ticks(max_exponent: int) -> list[tuple[float, str]]:
    decades = max_exponent - _MIN_EXPONENT
    stride = max(3, math.ceil(decades / 4))
    exponents = range(max_exponent, _MIN_EXPONENT - 1, -stride)
    return [(round(_HEIGHT * (max_exponent - exponent) / decades, 1), f"1e{exponent}") for exponent in exponents]


def share_bars(check: Check) -> list[Bar]:
    """Make a horizontal bar for each of the quantized layers that cause the most error. `x` is where its row starts."""
    layers = check.quantized_layers[:_MAX_SHARES]
    largest = max(layer.share for layer in layers) or 1
    blamed = {culprit.nodes[0] for culprit in check.culprits if culprit.nodes}
    return [
        Bar(
            x=row * _SHARE_PITCH,
            width=round(max(_SHARE_WIDTH * layer.share / largest, 1), 1),
            height=_SHARE_PITCH - 5,
            title=f"{layer.module or layer.node} ({layer.op})"[-_LABEL_LENGTH:],
            css_class="culprit" if layer.node in blamed else "",
        )
        for row, layer in enumerate(layers)
    ]


def partition_bars(places: Sequence[int], check: Check) -> list[Bar]:
    """Make a bar for each run of nodes in the same place. `places` has each node's region, or -1 for the host.

    Where several nodes share a pixel, it shows the host if any of them runs there, so that no fallback is hidden.
    """
    nodes_per_slot = math.ceil(len(places) / _WIDTH) or 1
    slots = [min(places[start : start + nodes_per_slot]) for start in range(0, len(places), nodes_per_slot)]
    bars = []
    start = 0
    for place, run in itertools.groupby(slots):
        count = len(list(run))
        x = round(_WIDTH * start / len(slots), 2)
        width = round(_WIDTH * count / len(slots), 2)
        title = "host" if place < 0 else f"region {place}"
        bars.append(Bar(x, width, _PARTITION_HEIGHT, title, _css_class_of_place(place, check)))
        start += count
    return bars


def _css_class_of_place(place: int, check: Check) -> str:
    if place < 0:
        return "host"
    if place < len(check.regions) and check.regions[place].status == "fail":
        return "culprit"
    return f"region{place % 2}"  # Neighbouring regions alternate between two shades.
