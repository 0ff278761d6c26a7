"""The geometry of the report's drawings. Their size does not grow with the number of nodes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from convcheck.judge.allowance import LIMIT
from convcheck.results import Check, Layer

_DECADES = 3
_WIDTH, _HEIGHT = 900, 150
_MOST_BARS = 450
_LEAST_ERROR = -9


def gauge_percent(z: float) -> float:
    """Where z lies on a logarithmic bar that has the limit in its middle."""
    decades = math.log10(z / LIMIT) if z > 0 else -_DECADES
    return round(50 + 50 * max(-_DECADES, min(_DECADES, decades)) / _DECADES, 1)


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    height: float
    title: str
    kind: str


@dataclass(frozen=True)
class LayerChart:
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    marks: list[tuple[float, int]]
    """Where each culprit is, with its number."""


def layer_chart(check: Check) -> LayerChart:
    """The accumulated error, relative to each tensor's size. A bar that stands for several nodes shows the worst."""

    def exponent(layer: Layer) -> float:
        if layer.max_abs is None or not math.isfinite(layer.max_abs):
            return top
        return max(math.log10(layer.relative), _LEAST_ERROR) if layer.relative else _LEAST_ERROR

    top = max(
        [
            0,
            *(
                math.ceil(math.log10(layer.relative))
                for layer in check.layers
                if layer.relative and math.isfinite(layer.relative)
            ),
        ]
    )
    numbers = {node: number for number, culprit in enumerate(check.culprits, start=1) for node in culprit.nodes}
    step, bars, marks = math.ceil(len(check.layers) / _MOST_BARS), [], dict[int, float]()
    width = _WIDTH / math.ceil(len(check.layers) / step)
    for place, start in enumerate(range(0, len(check.layers), step)):
        group = check.layers[start : start + step]
        worst, guilty = max(group, key=exponent), [numbers[layer.node] for layer in group if layer.node in numbers]
        height = max(_HEIGHT * min((exponent(worst) - _LEAST_ERROR) / (top - _LEAST_ERROR), 1), 1)
        title = " ".join(filter(None, [worst.op, worst.node, worst.module, worst.source, f"{worst.relative or 0:.1e}"]))
        bars.append(
            Bar(
                round(place * width, 2),
                round(width * (0.85 if width > 4 else 1), 2),
                round(height, 1),
                title,
                "culprit" if guilty else "",
            )
        )
        marks |= {number: round((place + 0.45) * width, 1) for number in guilty if number not in marks}
    stride = max(3, math.ceil((top - _LEAST_ERROR) / 4))
    ticks = [
        (round(_HEIGHT * (top - e) / (top - _LEAST_ERROR), 1), f"1e{e}") for e in range(top, _LEAST_ERROR - 1, -stride)
    ]
    return LayerChart(bars, ticks, [(x, number) for number, x in marks.items()][:20])


def strip(places: Sequence[int], check: Check) -> list[Bar]:
    """The nodes in order, as runs of one place. Where a slot stands for several, the host goes first, to be seen."""
    step = math.ceil(len(places) / _WIDTH) or 1
    slots = [min(places[start : start + step]) for start in range(0, len(places), step)]
    bars, start = [], 0
    for place, run in itertools.groupby(slots):
        count, is_wrong = len(list(run)), 0 <= place < len(check.regions) and check.regions[place].status == "fail"
        kind = "host" if place < 0 else "culprit" if is_wrong else f"region{place % 2}"
        bars.append(
            Bar(
                round(_WIDTH * start / len(slots), 2),
                round(_WIDTH * count / len(slots), 2),
                28,
                "host" if place < 0 else f"region {place}",
                kind,
            )
        )
        start += count
    return bars
