"""Noise behind a ReLU and its kin, whose flat part hides it in nearly all runs.

Among a million outputs, real rounding carries some across the kink that no noisy run did. So the noise is amplified
around such a node, and scaled back behind it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convcheck.graph.model import Graph, Node, Value, reads
from convcheck.graph.narrowing import PRODUCT_OPERANDS

from .formats import is_float_tensor

_KINKS = frozenset({"Relu", "LeakyRelu", "PRelu", "Clip", "Max", "Min", "HardSigmoid", "HardSwish"})
_AMPLIFICATION = 8.0
_MIN_GROWTH = 1.5
"""An element that gains less by amplification has its noise already."""


def last_kinks(graph: Graph) -> set[Node]:
    """Find those that reach an output without passing a product, which would mix in the noise of other elements."""
    unmixed: set[Value] = set(graph.graph.outputs)
    found = set()
    for node in reversed(graph.graph):
        if node.op_type not in PRODUCT_OPERANDS and not unmixed.isdisjoint(node.outputs):
            unmixed.update(reads(node))
            if node.op_type in _KINKS:
                found.add(node)
    return found


def with_hidden_noise(function: Callable[..., Any], exact: list[Any], noisy: list[Any], y: Any) -> Any:
    """Take the result `y` of the `noisy` arguments, and add the noise that would show on the kink's other side."""
    pairs = list(zip(exact, noisy, strict=True))
    if not is_float_tensor(y) or any(isinstance(a, Tensor) and a.shape != b.shape for a, b in pairs):
        return y
    centre = function(*exact)
    for gain in (_AMPLIFICATION, -_AMPLIFICATION):
        amplified = function(*(a + gain * (b - a).nan_to_num(0, 0, 0) if is_float_tensor(a) else a for a, b in pairs))
        deviation = (amplified - centre) / _AMPLIFICATION
        y = torch.where(deviation.abs() > _MIN_GROWTH * (y - centre).abs(), centre + deviation, y)
    return y
