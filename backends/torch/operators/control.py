"""Branches, loops and sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .table import operator

Body = Callable[..., tuple[Any, ...]]


@operator("If")
def choose(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return then_branch() if condition else else_branch()


@operator("Loop")
def loop(
    trips: int | None = None, condition: bool | None = None, *carried: Tensor, body: Body, outputs: int
) -> tuple[Any, ...]:
    state, going = list(carried), torch.tensor(condition is not False)
    rows: list[list[Tensor]] = []
    while (trips is None or len(rows) < trips) and (condition is None or going):
        going, *results = body(torch.tensor(len(rows)), going, *state)
        state = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows and outputs > len(carried):
        raise NotImplementedError("a Loop that never runs has scan outputs of no known shape")
    return *state, *(torch.stack(column) for column in zip(*rows, strict=True))


@operator("Scan", since=9)
def scan(
    *xs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Any, ...]:
    carried = len(xs) - num_scan_inputs
    state, rows = xs[:carried], []
    slices = [
        x.unbind(scan_input_axes[i] if scan_input_axes else 0)[
            :: -1 if scan_input_directions and scan_input_directions[i] else 1
        ]
        for i, x in enumerate(xs[carried:])
    ]
    for items in zip(*slices, strict=True):
        results = body(*state, *items)
        state = results[:carried]
        rows.append(results[carried:])
    stacked = [
        torch.stack(
            column[:: -1 if scan_output_directions and scan_output_directions[i] else 1],
            scan_output_axes[i] if scan_output_axes else 0,
        )
        for i, column in enumerate(zip(*rows, strict=True))
    ]
    return *state, *stacked


@operator("SequenceEmpty")
def sequence_empty(*, dtype: torch.dtype | None = None) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*xs: Tensor) -> list[Tensor]:
    return list(xs)


@operator("SequenceAt")
def sequence_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@operator("SequenceLength")
def sequence_length(sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(sequence))


@operator("SequenceInsert")
def sequence_insert(sequence: list[Tensor], x: Tensor, position: int | None = None) -> list[Tensor]:
    return [*sequence, x] if position is None else [*sequence[:position], x, *sequence[position:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    return [x for index, x in enumerate(sequence) if index != position % len(sequence)]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: bool = False) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True) -> list[Tensor]:
    if split is None:
        return list(torch.split(x, 1, axis) if keepdims else x.unbind(axis))
    return list(torch.split(x, split.tolist(), axis))
