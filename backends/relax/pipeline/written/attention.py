"""Attention in one kernel. A task takes a few queries of one head, so their scores never leave the cache.

The queries lie along the vector lanes. So the softmax needs no sums across lanes, and the keys and values are read one
number at a time, from wherever they are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ..gemm import Index
from ..loops import (
    Buffer,
    Statement,
    bound,
    in_even_parts,
    in_order,
    is_worth_threads,
    loop,
    nested,
    new_buffer,
    parallel,
    store,
    vector,
    with_buffers,
)
from ..processor import Tile
from ..sizes import as_int64, ceil_div, is_static, product, sizes_of
from .tiles import Tiler

_KEYS_IN_A_VECTOR = 2
"""The softmax takes so many keys at once, which hides the latency of exp."""


@dataclass(frozen=True)
class Strides:
    """Where the elements of a tensor lie in a flat buffer."""

    steps: tuple[int, ...]
    offset: int = 0

    def of(self, index: Sequence[Index]) -> tuple[Index, ...]:
        terms = (position * step for position, step in zip(index, self.steps, strict=True) if step)
        return (sum(terms, as_int64(self.offset)),)


@dataclass(frozen=True)
class Axes:
    """For symbolic sizes: which axis of a tensor each axis of its buffer is. None if it is broadcast."""

    order: tuple[int | None, ...]

    def of(self, index: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(as_int64(0 if axis is None else index[axis]) for axis in self.order)


@dataclass(frozen=True)
class Attention:
    layouts: tuple[Strides | Axes, ...]
    """Of the queries, the transposed keys, the values, and the mask if there is one. All have the result's rank."""
    depth: int
    keys: int | None
    """None if there are as many as queries."""
    scale: float
    zeroes_nan: bool
    """Whether a query whose softmax is NaN gets zeros, as one does in torch whose keys are all masked."""
    tile: Tile
    lanes: int


def attention(*arguments: Any) -> Statement:
    """Take the operands, the result and the plan."""
    *operands, y, plan = arguments
    *heads, queries, _ = sizes_of(y.shape)
    width = plan.tile.columns

    def task(*index: Index) -> Statement:
        first = tirx.min(index[-1] * width, queries - width) if is_static(queries) else index[-1] * width
        return bound([first], lambda first: _Task(operands, y, plan, index[:-1], first).body())

    work = product([*heads, queries, plan.keys or queries, plan.depth]) // 8
    return parallel([*heads, ceil_div(queries, width)], task, is_worth_threads(work))


class _Task:
    def __init__(self, operands: list[Buffer], y: Buffer, plan: Attention, head: Sequence[Index], first: Index) -> None:
        self._operands, self._y, self._plan, self._head, self._first = operands, y, plan, head, first
        self._dtype = str(y.dtype)
        self._width = plan.tile.columns
        self._tiler = Tiler(self._width, plan.lanes, self._dtype)
        self._queries = sizes_of(y.shape)[-2]
        self._keys = plan.keys or self._queries
        self._groups = ceil_div(self._keys, _KEYS_IN_A_VECTOR)
        self._long = _KEYS_IN_A_VECTOR * self._width
        self._scores = new_buffer([self._groups * self._long], self._dtype, "scores")
        self._totals = new_buffer([self._long], self._dtype, "totals")

    def body(self) -> Statement:
        steps = [self._score(), self._exponentiate(), self._weigh()]
        return with_buffers([self._scores, self._totals], in_order(steps))

    def _read(self, operand: int, row: Index, column: Index) -> Any:
        return self._operands[operand][self._plan.layouts[operand].of([*self._head, row, column])]

    def _query(self, lane: Index) -> Index:
        """Of a symbolic number of queries, the last one is repeated to fill the lanes."""
        query = self._first + lane
        return query if is_static(self._queries) else tirx.min(query, self._queries - 1)

    def _score(self) -> Statement:
        plan, width = self._plan, self._width
        queries = new_buffer((plan.depth, width), self._dtype, "queries")

        def turn(query: Index, k: Index) -> Statement:
            return store(queries, (k, query), self._read(0, self._query(query), k))

        def tile(_: Index, start: Index, height: int) -> Statement:
            def write(row: int, query: Index, total: Any) -> Statement:
                score = total * tirx.const(plan.scale, self._dtype)
                if len(self._operands) > 3:
                    score = score + self._read(3, self._query(query), start + row)
                return store(self._scores, [(start + row) * width + query], score)

            return self._tiler.tile(
                height, plan.depth, lambda row, k, i: self._read(1, k, start + row) * queries[k, i], write
            )

        lowest = tirx.const(-math.inf, self._dtype)
        steps = [
            nested([width, plan.depth], turn),
            vector(self._long, lambda i: store(self._scores, [(self._groups - 1) * self._long + i], lowest)),
            in_even_parts(self._keys, plan.tile.rows, tile),
        ]
        return with_buffers([queries], in_order(steps))

    def _exponentiate(self) -> Statement:
        """Leave exp(score - maximum) in the scores, and each query's sum in the totals."""
        scores, totals = self._scores, self._totals
        maxima = new_buffer([self._long], self._dtype, "maxima")

        def each(buffer: Buffer, value: Callable[[Index], Any], start: Index = 0) -> Statement:
            return vector(self._long, lambda i: store(buffer, [start + i], value(i)))

        def across_keys(buffer: Buffer, combine: Callable[[Any, Any], Any]) -> Statement:
            """Combine the two halves, and put the result into both."""
            width = self._width
            whole = vector(width, lambda i: store(buffer, [i], combine(buffer[i], buffer[width + i])))
            return in_order([whole, vector(width, lambda i: store(buffer, [width + i], buffer[i]))])

        def exponentiate(start: Index) -> Statement:
            exps = each(scores, lambda i: tirx.exp(scores[start + i] - maxima[i]), start)
            return in_order([exps, each(totals, lambda i: totals[i] + scores[start + i])])

        steps = [
            each(maxima, lambda i: scores[i]),
            loop(self._groups, lambda n: each(maxima, lambda i: tirx.max(maxima[i], scores[n * self._long + i]))),
            across_keys(maxima, tirx.max),
            each(totals, lambda _: tirx.const(0, self._dtype)),
            loop(self._groups, lambda n: exponentiate(n * self._long)),
            across_keys(totals, tirx.Add),
        ]
        return with_buffers([maxima], in_order(steps))

    def _weigh(self) -> Statement:
        plan, width = self._plan, self._width
        size = int(self._y.shape[-1])
        means = new_buffer((size, width), self._dtype, "means")

        def tile(_: Index, start: Index, height: int) -> Statement:
            def term(row: int, key: Index, query: Index) -> Any:
                return self._read(2, key, start + row) * self._scores[key * width + query]

            def write(row: int, query: Index, total: Any) -> Statement:
                mean = total / self._totals[query]
                if plan.zeroes_nan:
                    mean = tirx.Select(tirx.isnan(self._totals[query]), tirx.const(0, self._dtype), mean)
                return store(means, (start + row, query), mean)

            return self._tiler.tile(height, self._keys, term, write)

        def turn(query: Index, column: Index) -> Statement:
            return store(self._y, (*self._head, self._query(query), column), means[column, query])

        return with_buffers([means], in_order([in_even_parts(size, plan.tile.rows, tile), nested([width, size], turn)]))
