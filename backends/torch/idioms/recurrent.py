"""Idioms for LSTM and GRU as `nn` layers, which order their gates differently from ONNX."""

import functools
from typing import Any

import numpy as np

from convcheck.codegen.spelling import call
from convcheck.codegen.writer import Weight
from convcheck.graph.model import Node, Value, spec_of
from convcheck.tensors import Array

from ..operators import recurrent
from ..writer import TorchWriter, constant_shape
from .layers import is_absent_or_zero

_GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}
"""The position in ONNX of each of torch's gates."""
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


def _reorder_gates(kind: str, direction: int, half: int | None, array: Array) -> Array:
    """Return one direction of an ONNX weight, with its gates in torch's order.

    An ONNX bias holds the input's bias and then the state's, and `half` selects one of them.
    """
    rows = array[direction]
    if half is not None:
        rows = np.split(rows, 2)[half]
    gates = np.split(rows, len(_GATE_ORDER[kind]))
    return np.concatenate([gates[gate] for gate in _GATE_ORDER[kind]])


def _add_weights(writer: TorchWriter, name: str, kind: str, w: Value, r: Value, bias: Value | None) -> None:
    """Store the weights of the layer `name` under torch's names for them."""
    parts = {"weight_ih": (w, None), "weight_hh": (r, None), "bias_ih": (bias, 0), "bias_hh": (bias, 1)}
    for direction in range(constant_shape(r)[0]):
        suffix = "_l0_reverse" if direction else "_l0"
        for part, (value, half) in parts.items():
            if value is not None and value.const_value is not None:
                reorder = functools.partial(_reorder_gates, kind, direction, half)
                writer.weights[f"{name}.{part}{suffix}"] = Weight(value.const_value, reorder)


def layer(
    writer: TorchWriter,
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
    """Write `nn.LSTM` or `nn.GRU`, if the node uses only features that they have."""
    kind = node.op_type
    if lengths is not None or direction == "reverse" or (kind == "GRU" and not linear_before_reset):
        return None
    weights = [value for value in (w, r, bias) if value is not None]
    if not all(map(writer.is_unclaimed_weight, weights)) or spec_of(x).dtype not in ("float32", "float64"):
        return None
    directions = constant_shape(r)[0]
    state_size = constant_shape(r)[2]
    if activations not in (None, _DEFAULT_ACTIVATIONS[kind] * directions):
        return None
    states = [h, c] if kind == "LSTM" else [h]
    if all(map(is_absent_or_zero, states)):
        states = []
    if None in states:  # torch takes all initial states or none.
        return None

    options = {"bias": False if bias is None else None, "bidirectional": directions == 2 or None}
    name = writer.add_layer(node, w, kind, (constant_shape(w)[2], state_size), options)
    _add_weights(writer, name, kind, w, r, bias)

    initial = [writer.text(state) for state in states if state is not None]
    arguments = [writer.text(x)]
    if initial:
        arguments.append(f"({', '.join(initial)})")
    y, final = writer.body.unpack(call(f"self.{name}", *arguments), ["", "state"], is_all=True)
    final_states = [f"{final}[0]", f"{final}[1]"] if kind == "LSTM" else [final]
    return [f"{y}.unflatten(2, ({directions}, {state_size})).transpose(1, 2)", *final_states]


IDIOMS: dict[Any, Any] = {recurrent.lstm: layer, recurrent.gru: layer}
