"""Unrolling RNN, GRU and LSTM over a sequence of known length."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.graph.lowering.loops import check_unrolled_size
from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_shape
from convcheck.graph.model import Value

_NODES_PER_GATE = 7
_ACTIVATIONS_WITHOUT_PARAMETERS = frozenset({"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"})


@dataclass(frozen=True)
class _Cell:
    """The recurrent weights of one direction, with one item for each gate, and the options for a time step."""

    write: Rewriter
    recurrent_weights: list[Value]
    recurrent_biases: list[Value]
    peepholes: list[Value]
    activations: Sequence[str]
    clip: float | None
    linear_before_reset: bool

    def recurrent_term(self, gate: int, h: Value) -> Value:
        product = self.write("MatMul", h, self.recurrent_weights[gate])
        return self.write("Add", product, self.recurrent_biases[gate])

    def peephole_terms(self, gate: int, c: Value) -> list[Value]:
        return [self.write("Mul", self.peepholes[gate], c)] if self.peepholes else []

    def activate(self, activation: int, *terms: Value) -> Value:
        """Sum the terms, clip the sum, and apply the activation at this position of `activations`."""
        total = terms[0]
        for term in terms[1:]:
            total = self.write("Add", total, term)
        if self.clip is not None:
            total = self.write("Max", self.write("Min", total, self.clip), -self.clip)
        return self.write(self.activations[activation], total)


_Step = Callable[[_Cell, list[Value], list[Value]], list[Value]]
"""One time step. It takes the input's term for each gate and the states, and returns the new states."""


def _rnn_step(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    return [cell.activate(0, x[0], cell.recurrent_term(0, states[0]))]


def _gru_step(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    """Compute one GRU step. ONNX orders the gates as update, reset, hidden."""
    write = cell.write
    h = states[0]
    update = cell.activate(0, x[0], cell.recurrent_term(0, h))
    reset = cell.activate(0, x[1], cell.recurrent_term(1, h))
    if cell.linear_before_reset:
        recurrent = write("Mul", reset, cell.recurrent_term(2, h))
    else:
        recurrent = cell.recurrent_term(2, write("Mul", reset, h))
    new_share = write("Sub", 1.0, update)
    candidate = cell.activate(1, x[2], recurrent)
    return [write("Add", write("Mul", new_share, candidate), write("Mul", update, h))]


def _lstm_step(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    """Compute one LSTM step. ONNX orders the gates as input, output, forget, cell."""
    write = cell.write
    h, c = states
    input_gate = cell.activate(0, x[0], cell.recurrent_term(0, h), *cell.peephole_terms(0, c))
    forget_gate = cell.activate(0, x[2], cell.recurrent_term(2, h), *cell.peephole_terms(2, c))
    retained = write("Mul", forget_gate, c)
    candidate = cell.activate(1, x[3], cell.recurrent_term(3, h))
    c = write("Add", retained, write("Mul", input_gate, candidate))
    output_gate = cell.activate(0, x[1], cell.recurrent_term(1, h), *cell.peephole_terms(1, c))
    return [write("Mul", output_gate, write(cell.activations[2], c)), c]


def _unroll(
    step: _Step,
    default_activations: Sequence[str],
    write: Rewriter,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    """Unroll a recurrent operator. Return the hidden state at every time step, followed by the final states."""
    if input_forget or not set(activations) <= _ACTIVATIONS_WITHOUT_PARAMETERS:
        raise Declined
    if layout:
        x = write("Transpose", x, perm=[1, 0, 2])
    length, batch, _ = static_shape(x)
    directions, gate_rows, size = static_shape(r)
    if bias is None:
        bias = write.constant(np.zeros((directions, 2 * gate_rows)), x.dtype)
    zeros = write.constant(np.zeros((batch, size)), x.dtype)
    if not length:
        raise Declined
    gate_count = gate_rows // size
    check_unrolled_size(write, length * directions * gate_count * _NODES_PER_GATE)
    initial_states = [initial_h, initial_c] if step is _lstm_step else [initial_h]

    sequences = []
    final_states = []
    for index in range(directions):
        biases = _split_gates(write, bias, index, size)  # Those for the input come first, then the recurrent ones.
        cell = _Cell(
            write,
            recurrent_weights=[write("Transpose", weight) for weight in _split_gates(write, r, index, size)],
            recurrent_biases=biases[gate_count:],
            peepholes=[] if peepholes is None else _split_gates(write, peepholes, index, size),
            activations=activations[index * len(default_activations) :] or activations or default_activations,
            clip=clip,
            linear_before_reset=bool(linear_before_reset),
        )
        input_terms = []
        for weight, input_bias in zip(_split_gates(write, w, index, size), biases, strict=False):
            product = write("MatMul", x, write("Transpose", weight))
            input_terms.append(write("Add", product, input_bias))
        states = [zeros if initial is None else write.take(initial, index, layout) for initial in initial_states]
        is_reversed = direction == "reverse" or index > 0
        times = reversed(range(length)) if is_reversed else range(length)
        outputs, states = _run_steps(step, cell, input_terms, states, times, lengths, zeros)
        sequences.append(write.stack(outputs, layout))
        final_states.append(states)

    y = write.stack(sequences, 1 + layout)
    return [y, *(write.stack(states, layout) for states in zip(*final_states, strict=True))]


def _split_gates(write: Rewriter, weights: Value, direction: int, size: int) -> list[Value]:
    """Take one direction's weights, and split them into `size` rows for each gate."""
    rows = write.take(weights, direction)
    return [write.take(rows, range(start, start + size)) for start in range(0, static_shape(rows)[0], size)]


def _run_steps(
    step: _Step,
    cell: _Cell,
    input_terms: list[Value],
    states: list[Value],
    times: Iterable[int],
    lengths: Value | None,
    zeros: Value,
) -> tuple[list[Value], list[Value]]:
    """Add the time steps of one direction. Return the outputs from first to last time, and the final states."""
    write = cell.write
    batch = static_shape(zeros)[0]
    outputs = {}
    for time in times:
        new_states = step(cell, [write.take(term, time) for term in input_terms], states)
        output = new_states[0]
        if lengths is not None:
            # Past the end of its sequence, a row keeps its states and outputs zeros.
            is_active = write.reshape(write("Greater", lengths, time), batch, 1)
            new_states = [write("Where", is_active, new, old) for new, old in zip(new_states, states, strict=True)]
            output = write("Where", is_active, output, zeros)
        outputs[time] = output
        states = new_states
    return [outputs[time] for time in sorted(outputs)], states


REWRITES: dict[str, Rewrite] = {
    "RNN": functools.partial(_unroll, _rnn_step, ["Tanh"]),
    "GRU": functools.partial(_unroll, _gru_step, ["Sigmoid", "Tanh"]),
    "LSTM": functools.partial(_unroll, _lstm_step, ["Sigmoid", "Tanh", "Tanh"]),
}
