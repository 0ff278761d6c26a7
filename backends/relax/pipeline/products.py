"""Matrix products and convolutions as one kind of kernel: rows of inputs against blocks of packed columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from convcheck.tensors import Array

from .processor import Tile

PRODUCT, STAGED = "product", "staged"
"""The names of blocks that `schedules` looks for. A staged block is a copy that must not be inlined."""

Index = Any


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """Before each axis, and then after each."""
    result: tuple[int, ...]

    def place(self, at: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """In the padded input."""
        return [a * s + t * d for a, t, s, d in zip(at, tap, self.strides, self.dilations, strict=True)]


def sizes_of(tensor: te.Tensor) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape))


def compute(shape: Sequence[int], element: Callable[..., Any], name: str, **attributes: int) -> te.Tensor:
    """Relax indexes with int64, and kernels with other extents cannot be fused with its own."""
    return te.compute([tirx.IntImm("int64", size) for size in shape], element, name, attrs=attributes or None)


def terms(count: int, name: str) -> Index:
    return te.reduce_axis((tirx.IntImm("int64", 0), tirx.IntImm("int64", count)), name)


def packed(matrix: Array, tile: Tile) -> Array:
    """(…, columns) as (blocks, …, columns of a block), filled up with zeros."""
    blocks = np.zeros((math.ceil(matrix.shape[-1] / tile.columns), *matrix.shape[:-1], tile.columns), matrix.dtype)
    for number, block in enumerate(blocks):
        part = matrix[..., number * tile.columns : (number + 1) * tile.columns]
        block[..., : part.shape[-1]] = part
    return blocks


def _product(
    batch: Sequence[int],
    rows: Sequence[int],
    columns: int,
    tile: Tile,
    element: Callable[[list[Index], list[Index], Index], Any],
) -> te.Tensor:
    """`element` gets the indices of the batch, the row and the column. Rows that fill the last tile repeat the last."""
    count = math.prod(rows)

    def sums(*index: Index) -> Any:
        *outer, row, column = index
        row = tirx.min(row, count - 1) if tile.padded_rows(count) > count else row
        return element(outer, _unravelled(row, rows), column)

    shape = (*batch, tile.padded_rows(count), math.ceil(columns / tile.columns) * tile.columns)
    tiles = compute(shape, sums, PRODUCT, rows=tile.rows, columns=tile.columns, run=tile.run, row_axes=len(rows))
    return compute(
        (*batch, *rows, columns),
        lambda *i: tiles[(*i[: len(batch)], ravelled(i[len(batch) : -1], rows), i[-1])],
        "result",
    )


def _unravelled(flat: Index, sizes: Sequence[int]) -> list[Index]:
    return [
        flat // math.prod(sizes[axis + 1 :]) % size if axis else flat // math.prod(sizes[1:])
        for axis, size in enumerate(sizes)
    ]


def ravelled(index: Sequence[Index], sizes: Sequence[int]) -> Index:
    flat = index[0]
    for place, size in zip(index[1:], sizes[1:], strict=True):
        flat = flat * size + place
    return flat


def dense(x: te.Tensor, weights: te.Tensor, columns: int, tile: Tile) -> te.Tensor:
    """With packed weights."""
    *rows, depth = sizes_of(x)
    k = terms(depth, "k")
    return _product(
        (),
        rows,
        columns,
        tile,
        lambda _, row, n: te.sum(x[(*row, k)] * weights[n // tile.columns, k, n % tile.columns], k),
    )


def matmul(a: te.Tensor, b: te.Tensor, tile: Tile, is_transposed: bool) -> te.Tensor:
    """Of two computed operands, whose batches broadcast. The second, or its transpose, is packed first."""
    (*left, rows, depth), right = sizes_of(a), sizes_of(b)[:-2]
    columns = sizes_of(b)[-2 if is_transposed else -1]

    def pack(*index: Index) -> Any:
        *outer, block, k, n = index
        column = block * tile.columns + n
        column = tirx.min(column, columns - 1) if columns % tile.columns else column
        return b[(*outer, column, k) if is_transposed else (*outer, k, column)]

    blocks, k = (
        compute((*right, math.ceil(columns / tile.columns), depth, tile.columns), pack, STAGED),
        terms(depth, "k"),
    )

    def element(outer: list[Index], row: list[Index], n: Index) -> Any:
        first, second = (
            [i if size > 1 else 0 for i, size in zip(outer[len(outer) - len(own) :], own, strict=True)]
            for own in (left, right)
        )
        return te.sum(a[(*first, *row, k)] * blocks[(*second, n // tile.columns, k, n % tile.columns)], k)

    return _product(np.broadcast_shapes(tuple(left), right), [rows], columns, tile, element)


def convolution(x: te.Tensor, weights: te.Tensor, columns: int, groups: int, window: Window, tile: Tile) -> te.Tensor:
    """Channels-last, with packed weights. A block of columns lies within one group."""
    batch, *space, channels = sizes_of(x)
    if any(window.pads):
        x = _zero_padded(x, space, window.pads)
    taps, k = [terms(size, "tap") for size in window.size], terms(channels // groups, "k")

    def element(_: list[Index], row: list[Index], n: Index) -> Any:
        block = n // tile.columns
        channel = k if groups == 1 else block // (columns // groups // tile.columns) * (channels // groups) + k
        return te.sum(
            x[(row[0], *window.place(row[1:], taps), channel)] * weights[(block, *taps, k, n % tile.columns)],
            [*taps, k],
        )

    return _product((), (batch, *window.result), columns, tile, element)


def _zero_padded(x: te.Tensor, space: Sequence[int], pads: Sequence[int]) -> te.Tensor:
    def element(*index: Index) -> Any:
        at = [i - before for i, before in zip(index[1:-1], pads, strict=False)]
        is_inside = tirx.all(*(test for a, size in zip(at, space, strict=True) for test in (a >= 0, a < size)))
        return tirx.if_then_else(is_inside, x[(index[0], *at, index[-1])], tirx.const(0, x.dtype))

    padded = [size + pads[axis] + pads[axis + len(space)] for axis, size in enumerate(space)]
    return compute((sizes_of(x)[0], *padded, sizes_of(x)[-1]), element, STAGED)
