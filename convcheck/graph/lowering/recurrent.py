"""Unrolling RNN, GRU and LSTM over a sequence of known length."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.graph.lowering.loops import require_few
from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, shape
from convcheck.graph.model import Value

_NODES_IN_A_GATE = 7
_PLAIN_ACTIVATIONS = frozenset({"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"})


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, cut into gates."""

    write: Rewriter
    recurrences: list[Value]
    biases: list[Value]
    peepholes: list[Value]
    activations: Sequence[str]
    clip: float | None
    resets_after: bool

    def recur(self, gate: int, h: Value) -> Value:
        return self.write("Add", self.write("MatMul", h, self.recurrences[gate]), self.biases[gate])

    def activate(self, which: int, *terms: Value) -> Value:
        total = functools.reduce(lambda a, b: self.write("Add", a, b), terms)
        if self.clip is not None:
            total = self.write("Max", self.write("Min", total, self.clip), -self.clip)
        return self.write(self.activations[which], total)

    def peep(self, gate: int, c: Value) -> list[Value]:
        return [self.write("Mul", self.peepholes[gate], c)] if self.peepholes else []


_Step = Callable[[_Cell, list[Value], list[Value]], list[Value]]


def _rnn(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    return [cell.activate(0, x[0], cell.recur(0, states[0]))]


def _gru(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    write, h = cell.write, states[0]
    update, reset = (cell.activate(0, x[gate], cell.recur(gate, h)) for gate in (0, 1))
    recurred = write("Mul", reset, cell.recur(2, h)) if cell.resets_after else cell.recur(2, write("Mul", reset, h))
    new = write("Mul", write("Sub", 1.0, update), cell.activate(1, x[2], recurred))
    return [write("Add", new, write("Mul", update, h))]


def _lstm(cell: _Cell, x: list[Value], states: list[Value]) -> list[Value]:
    write, (h, c) = cell.write, states
    admit, forget = (cell.activate(0, x[gate], cell.recur(gate, h), *cell.peep(gate, c)) for gate in (0, 2))
    c = write("Add", write("Mul", forget, c), write("Mul", admit, cell.activate(1, x[3], cell.recur(3, h))))
    emit = cell.activate(0, x[1], cell.recur(1, h), *cell.peep(1, c))
    return [write("Mul", emit, write(cell.activations[2], c)), c]


def _unroll(
    step: _Step,
    usual: Sequence[str],
    write: Rewriter,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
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
    if input_forget or not set(activations) <= _PLAIN_ACTIVATIONS:
        raise Declined
    x = write("Transpose", x, perm=[1, 0, 2]) if layout else x
    (length, batch, _), (ways, rows, size) = shape(x), shape(r)
    bias = bias or write.constant(np.zeros((ways, 2 * rows)), x.dtype)
    zeros = write.constant(np.zeros((batch, size)), x.dtype)
    if not length:
        raise Declined

    require_few(write, length * ways * _NODES_IN_A_GATE * rows // size)

    def gates(weights: Value, way: int) -> list[Value]:
        own = write.take(weights, way)
        return [write.take(own, range(start, start + size)) for start in range(0, shape(own)[0], size)]

    sequences, finals = [], []
    for way in range(ways):
        biases, count = gates(bias, way), rows // size
        cell = _Cell(
            write,
            [write("Transpose", gate) for gate in gates(r, way)],
            biases[count:],
            gates(peepholes, way) if peepholes is not None else [],
            activations[way * len(usual) :] or activations or usual,
            clip,
            bool(linear_before_reset),
        )
        projected = [
            write("Add", write("MatMul", x, write("Transpose", gate)), own)
            for gate, own in zip(gates(w, way), biases, strict=False)
        ]
        states = [zeros if given is None else write.take(given, way, layout) for given in (h, c)[: 1 + (step is _lstm)]]
        seen = {}
        for time in range(length)[:: -1 if direction == "reverse" or way else 1]:
            stepped = step(cell, [write.take(gate, time) for gate in projected], states)
            seen[time] = stepped[0]
            if lengths is not None:
                live = write.reshape(write("Greater", lengths, time), batch, 1)
                stepped = [write("Where", live, new, old) for new, old in zip(stepped, states, strict=True)]
                seen[time] = write("Where", live, seen[time], zeros)
            states = stepped
        sequences.append(write.stack([seen[time] for time in range(length)], layout))
        finals.append(states)
    return [write.stack(sequences, 1 + layout), *(write.stack(states, layout) for states in zip(*finals, strict=True))]


REWRITES: dict[str, Rewrite] = {
    "RNN": functools.partial(_unroll, _rnn, ["Tanh"]),
    "GRU": functools.partial(_unroll, _gru, ["Sigmoid", "Tanh"]),
    "LSTM": functools.partial(_unroll, _lstm, ["Sigmoid", "Tanh", "Tanh"]),
}
