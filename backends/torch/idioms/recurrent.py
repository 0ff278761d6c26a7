"""LSTM and GRU as torch's layers, which keep their gates in another order."""

import functools
from typing import Any

import numpy as np

from convcheck.codegen.writer import Weight
from convcheck.graph.model import Node, Value, spec_of
from convcheck.tensors import Array

from ..operators import recurrent
from ..writer import TorchWriter, shape_of
from .layers import is_absent

_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


def _gates(kind: str, way: int, half: int | None, array: Array) -> Array:
    """A bias holds that of the inputs, and then that of the state."""
    gates = np.split(array[way] if half is None else np.split(array[way], 2)[half], len(_GATES[kind]))
    return np.concatenate([gates[gate] for gate in _GATES[kind]])


def layer(
    write: TorchWriter,
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    linear_before_reset: bool = False,
) -> list[str] | None:
    kind, given = node.op_type, [value for value in (w, r, bias) if value is not None]
    if lengths is not None or direction == "reverse" or (kind == "GRU" and not linear_before_reset):
        return None
    if not all(map(write.is_free, given)) or spec_of(x).dtype not in ("float32", "float64"):
        return None
    ways, size = shape_of(r)[0], shape_of(r)[2]
    states = [h, c] if kind == "LSTM" else [h]
    states = [] if all(map(is_absent, states)) else states
    if activations not in (None, _ACTIVATIONS[kind] * ways) or None in states:
        return None
    options = {"bias": False if bias is None else None, "bidirectional": ways == 2 or None}
    name = write.add_layer(node, w, kind, (shape_of(w)[2], size), options)
    parts = {"weight_ih": (w, None), "weight_hh": (r, None), "bias_ih": (bias, 0), "bias_hh": (bias, 1)}
    for way in range(ways):
        for part, (value, half) in parts.items():
            if value is not None and value.const_value is not None:
                arranged = Weight(value.const_value, functools.partial(_gates, kind, way, half))
                write.weights[f"{name}.{part}_l0{'_reverse' * way}"] = arranged
    initial = [f"({', '.join(write.text(state) for state in states if state is not None)})"] * bool(states)
    y, last = write.body.unpack(f"self.{name}({', '.join([write.text(x), *initial])})", ["", "state"], is_all=True)
    finals = [f"{last}[0]", f"{last}[1]"] if kind == "LSTM" else [last]
    return [f"{y}.unflatten(2, ({ways}, {size})).transpose(1, 2)", *finals]


IDIOMS: dict[Any, Any] = {recurrent.lstm: layer, recurrent.gru: layer}
