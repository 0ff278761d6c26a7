"""Naming a function of one number by what it computes, however it is spelt."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from convcheck.diagnose import operators
from convcheck.diagnose.differences import here_and_there
from convcheck.diagnose.region import Region
from convcheck.errors import Unsupported
from convcheck.graph.model import reads
from convcheck.tensors import Array

_GRID = np.array([-1, 0, 1, -1e4, 1e4, *np.linspace(-7.9, 8.1, 64)])
_TOLERANCE = 1e-5
_HALF_TOLERANCE = 2e-3
_FIXED: dict[tuple[str, str], Callable[[Array], Array]] = {
    ("GELU", "the exact form"): lambda x: x * special.ndtr(x),
    ("GELU", "the tanh approximation"): lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ("GELU", "the sigmoid approximation"): lambda x: x * special.expit(1.702 * x),
    ("ReLU", ""): lambda x: np.maximum(x, 0),
    ("ReLU6", ""): lambda x: np.clip(x, 0, 6),
    ("SiLU", ""): lambda x: x * special.expit(x),
    ("hard swish", ""): lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    ("sigmoid", ""): special.expit,
    ("tanh", ""): np.tanh,
    ("softplus", ""): lambda x: np.logaddexp(x, 0),
    ("softsign", ""): lambda x: x / (1 + np.abs(x)),
    ("Mish", ""): lambda x: x * np.tanh(np.logaddexp(x, 0)),
    ("SELU", ""): lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0))),
    ("absolute value", ""): np.abs,
}
_PARAMETERS = {
    "GELU": "GELU",
    "leaky ReLU": "the slope",
    "ELU": "ELU's alpha",
    "hard sigmoid": "the hard sigmoid's slope",
    "clip": "the clip's range",
    "multiplication": "the scale",
    "addition": "the offset",
    "scale and offset": "the (scale, offset)",
}


@dataclass(frozen=True)
class Activation:
    name: str
    parameter: object = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.parameter})" if self.parameter != "" else self.name

    @property
    def is_bounded(self) -> bool:
        return self.name in ("ReLU6", "clip")

    def against(self, in_source: "Activation") -> str:
        """Write the hint for a port that has this activation."""
        if self.name == in_source.name:
            return here_and_there(_PARAMETERS[self.name], self.parameter, in_source.parameter)
        return here_and_there("the activation", self, in_source)


def activation_of(region: Region) -> Activation | None:
    """Identify a pointwise region. Return None for any other, or for a function that has no usual name."""
    y = _on_grid(region) if region.is_pointwise else None
    if y is None or not np.isfinite(y).all():
        return None
    for tolerance in (_TOLERANCE, _HALF_TOLERANCE):
        for activation, expected in _candidates(y):
            if np.allclose(y, expected, rtol=tolerance, atol=tolerance):
                return activation
    return None


def _candidates(y: Array) -> Iterator[tuple[Activation, Array]]:
    x = _GRID
    for (name, form), function in _FIXED.items():
        yield Activation(name, form), function(x)
    below, at_zero, above, lowest, highest = map(float, y[:5])
    slope, offset = operators.as_written(above - at_zero), operators.as_written(at_zero)
    if not offset:
        yield Activation("multiplication", slope), slope * x
    yield Activation("addition", offset), x + offset
    yield Activation("scale and offset", (slope, offset)), (above - at_zero) * x + at_zero
    yield Activation("leaky ReLU", operators.as_written(-below)), np.where(x > 0, x, -below * x)
    yield Activation("ELU", operators.as_written(-lowest)), np.where(x > 0, x, -lowest * np.expm1(np.minimum(x, 0)))
    yield Activation("hard sigmoid", slope), np.clip(slope * x + 0.5, 0, 1)
    bounds = tuple(math.copysign(math.inf, end) if abs(end) == 1e4 else operators.as_written(end) for end in y[3:5])
    yield Activation("clip", bounds), np.clip(x, lowest, highest)


def _on_grid(region: Region) -> Array | None:
    values = dict.fromkeys(region.roots, _GRID)
    for node in region.nodes:
        if node.op_type in operators.VIEWS:
            values[node.outputs[0]] = values[reads(node)[0]]
            continue
        try:
            values |= {value: array.ravel() for value, array in region.network.evaluate(node, values).items()}
        except Unsupported:
            return None
    return values[region.end]
