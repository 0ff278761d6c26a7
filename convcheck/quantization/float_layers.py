"""Choosing the cheapest layers to keep in float.

The errors of layers nearly add up, so one measurement of each gives the best set for every cost. Only a few of those
sets have to be tried.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convcheck.results import QuantizedLayer

Layers = frozenset[str]

_COSTS_TOLD_APART = 4096
_CHEAPER_SETS_TRIED = 4
_MISPREDICTION = 1.5
"""A set is not tried if its error should be this many times that of one which is good enough."""


@dataclass(frozen=True)
class _Choice:
    flops: int
    left: float
    """The share of the error that the other layers cause."""
    layers: Layers


def cheapest_floats(
    layers: Sequence[QuantizedLayer], is_enough: Callable[[Layers], bool], most_left: float = 1.0
) -> Layers | None:
    """Find a set that is enough, and leaves at most that share of the error. Return None if not even all layers are."""
    is_enough = functools.cache(is_enough)
    choices = [choice for choice in _best_for_each_cost(layers) if choice.left <= most_left]
    choices.append(_choice_of(layers, frozenset(layer.node for layer in layers)))
    first = bisect.bisect_left(choices, True, key=lambda choice: is_enough(choice.layers))
    if first == len(choices):
        return None
    nearby = choices[max(first - _CHEAPER_SETS_TRIED, 0) : first + 1]
    best = next(choice for choice in nearby if is_enough(choice.layers))
    limit = min(_MISPREDICTION * max(choice.left for choice in nearby), most_left)
    for layer in sorted(layers, key=lambda layer: -layer.flops):
        fewer = _choice_of(layers, best.layers - {layer.node})
        if layer.node in best.layers and fewer.left <= limit and is_enough(fewer.layers):
            best = fewer
    return best.layers


def share_left(layers: Sequence[QuantizedLayer], in_float: Layers) -> float:
    return sum(layer.share for layer in layers if layer.node not in in_float)


def _choice_of(layers: Sequence[QuantizedLayer], chosen: Layers) -> _Choice:
    return _Choice(sum(layer.flops for layer in layers if layer.node in chosen), share_left(layers, chosen), chosen)


def _best_for_each_cost(layers: Sequence[QuantizedLayer]) -> list[_Choice]:
    """Solve the knapsack problem for all costs at once. Each set leaves less error than the cheaper ones do."""
    unit = sum(layer.flops for layer in layers) / _COSTS_TOLD_APART or 1
    choices = [_choice_of(layers, frozenset())]
    for layer in layers:
        more = [_Choice(one.flops + layer.flops, one.left - layer.share, one.layers | {layer.node}) for one in choices]
        ranked = sorted(choices + more, key=lambda one: (-(-one.flops // unit), one.left))
        choices = ranked[:1]
        for choice in ranked:
            if choice.left < choices[-1].left:
                choices.append(choice)
    return choices
