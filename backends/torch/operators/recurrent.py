"""Recurrent layers, a step at a time."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .table import operator

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Literal["Sigmoid", "Tanh", "Relu"]


def activate(names: list[Activation], which: int, x: Tensor, clip: float | None) -> Tensor:
    function = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}[names[which % len(names)]]
    return function(x if clip is None else x.clamp(-clip, clip))


def unroll(
    step: Callable[[int, Tensor, Tensor, list[Tensor]], list[Tensor]],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: list[Tensor | None],
    hidden_size: int,
    direction: str,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`step` gets the direction's number, the projected input, the recurrence's bias and the states."""
    if batch_first:
        x, initial = (x.transpose(0, 1), [None if state is None else state.transpose(0, 1) for state in initial])
    bias = x.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
    sequences, finals = [], []
    for way in range(len(w)):
        input_bias, state_bias = bias[way].chunk(2)
        projected = x @ w[way].T + input_bias
        states = [x.new_zeros(x.shape[1], hidden_size) if state is None else state[way] for state in initial]
        backwards = direction == "reverse" or way == 1
        seen = []
        for time in reversed(range(len(x))) if backwards else range(len(x)):
            live = torch.tensor(True) if lengths is None else (time < lengths)[:, None]
            stepped = step(way, projected[time], state_bias, states)
            states = [torch.where(live, new, old) for new, old in zip(stepped, states, strict=True)]
            seen.append(torch.where(live, states[0], 0))
        sequences.append(torch.stack(seen[::-1] if backwards else seen))
        finals.append(states)
    y = torch.stack(sequences, 1)
    last = [torch.stack(states, int(batch_first)) for states in zip(*finals, strict=True)]
    return y.movedim(2, 0) if batch_first else y, *last


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Tensor, ...]:
    def step(way: int, projected: Tensor, state_bias: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [activate(activations or ["Tanh"], way, projected + states[0] @ r[way].T + state_bias, clip)]

    return unroll(step, x, w, bias, lengths, [h], hidden_size or r.shape[2], direction, layout)


@operator("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    linear_before_reset: bool = False,
) -> tuple[Tensor, ...]:
    names: list[Activation] = activations or ["Sigmoid", "Tanh"]

    def step(way: int, projected: Tensor, state_bias: Tensor, states: list[Tensor]) -> list[Tensor]:
        x_update, x_reset, x_new = projected.chunk(3, -1)
        h_update, h_reset, h_new = (states[0] @ r[way].T + state_bias).chunk(3, -1)
        update = activate(names, 2 * way, x_update + h_update, clip)
        reset = activate(names, 2 * way, x_reset + h_reset, clip)
        if linear_before_reset:
            h_new = reset * h_new
        else:
            h_new = (reset * states[0]) @ r[way].chunk(3)[2].T + state_bias.chunk(3)[2]
        return [(1 - update) * activate(names, 2 * way + 1, x_new + h_new, clip) + update * states[0]]

    return unroll(step, x, w, bias, lengths, [h], hidden_size or r.shape[2], direction, layout)


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: bool = False,
) -> tuple[Tensor, ...]:
    names: list[Activation] = activations or ["Sigmoid", "Tanh", "Tanh"]
    peep = x.new_zeros(len(w), 3) if peepholes is None else peepholes

    def step(way: int, projected: Tensor, state_bias: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, cell = states
        admit, emit, forget, new = (projected + hidden @ r[way].T + state_bias).chunk(4, -1)
        peep_admit, peep_emit, peep_forget = peep[way].chunk(3)
        admit = activate(names, 3 * way, admit + peep_admit * cell, clip)
        forget = activate(names, 3 * way, forget + peep_forget * cell, clip)
        cell = forget * cell + admit * activate(names, 3 * way + 1, new, clip)
        emit = activate(names, 3 * way, emit + peep_emit * cell, clip)
        return [emit * activate(names, 3 * way + 2, cell, None), cell]

    return unroll(step, x, w, bias, lengths, [h, c], hidden_size or r.shape[2], direction, layout)
