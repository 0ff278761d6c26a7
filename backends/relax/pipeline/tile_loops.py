"""The loops of a `gemm` kernel, written out as TIR.

TVM's schedule primitives cannot split by a factor that depends on a size, tell what a tile of symbolic rows reads,
or fetch weights ahead.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from .gemm import PRODUCT_BLOCK, STAGED_BLOCK, Index, length_of_parts, ravel_index
from .loops import (
    Fetch,
    Statement,
    bound,
    fetching,
    in_order,
    in_steps,
    is_worth_threads,
    long_vectors,
    loop,
    nested,
    parallel,
    replace_loads,
    root,
    unravel,
    vectors,
    whole,
    with_buffers,
)
from .processor import Processor, Tile
from .sizes import Size, are_equal, as_int64, ceil_div, is_one, is_static, product, simplified, sizes_of, substituted

_MIN_TASKS = 16
"""Runs of tiles are shortened until there are this many tasks, so that the threads get even shares."""

_STREAMS = 4
_LONGEST_UNROLLED_LINE = 12
"""The terms in a line of a window, as in a first layer. LLVM would compute each tap's addresses anew."""
_SHALLOWEST_IN_PARTS = 512
_Fetch = Callable[[Sequence[Index]], Fetch]
"""Takes the position in the window."""


@dataclass(frozen=True)
class TiledProduct:
    """The two last blocks of a kernel: the product, and the elementwise result that reads it."""

    product: s_tir.SBlock
    result: s_tir.SBlock
    processor: Processor

    @property
    def fits(self) -> bool:
        """False if a fused broadcast has enlarged the result."""
        if self._is_fixed:
            *batch, rows, columns = sizes_of(self._sums.shape)
            tile = Tile(self._option("rows"), self._option("columns"), self._option("run"))
            padded = (tile.padded_rows(self._shape[-2]), ceil_div(self._shape[-1], tile.columns) * tile.columns)
            return (*self._shape[:-2], *padded) == (*batch, rows, columns)
        return are_equal(self._shape, _extents(self.result.iter_vars))

    def replace_in(self, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        """Put the tiled loops in the place of the two blocks' own."""
        *earlier, _, _ = kernel.body.block.body.seq
        buffers = [buffer for buffer in kernel.body.block.alloc_buffers if not buffer.same_as(self._sums)]
        # Unless it is told that all of a staged buffer is read, TVM takes seconds to find that out.
        reads = list(map(whole, buffers))
        annotations = {"explicit_read_region": list(range(len(reads)))}
        tiles = s_tir.SBlock([], reads, [], "tiles", self._tasks_in_best_height(), annotations=annotations)
        return kernel.with_body(root([*earlier, s_tir.SBlockRealize([], True, tiles)], buffers))

    def _option(self, name: str) -> int:
        return int(self.product.annotations[name])

    @property
    def _sums(self) -> Any:
        return self.product.writes[0].source

    @property
    def _shape(self) -> tuple[Size, ...]:
        return _extents(self.result.iter_vars) if self._is_fixed else sizes_of(self._sums.shape)

    @property
    def _is_fixed(self) -> bool:
        """A product of fixed sizes has one axis of rows, and is padded to whole tiles."""
        return str(self.product.name_hint) == PRODUCT_BLOCK

    @property
    def _row_axes(self) -> int:
        return 1 if self._is_fixed else self._option("row_axes")

    @property
    def _row_shape(self) -> tuple[Size, ...]:
        return self._shape[-1 - self._row_axes : -1]

    @property
    def _depths(self) -> tuple[Size, ...]:
        """The sizes of the window, and then the length of the sum at each of its taps."""
        return _extents(self.product.iter_vars)[len(self._shape) :]

    @property
    def _is_worth_threads(self) -> bool:
        rows = product(self._row_shape)
        return is_worth_threads(product([*self._shape, *self._depths]) // (4 if is_one(rows) else 16))

    @property
    def _is_mostly_weights(self) -> bool:
        rows, columns = self._shape[-2:]
        return bool(columns * product(self._depths) >= rows * (columns + self._depths[-1]))

    def _tasks_in_best_height(self) -> Statement:
        """Give a matrix product two heights of tiles, of which each run takes the one that pads its rows less.

        A sentence may have few tokens, where one padded tile is much of the work. A convolution has many rows.
        A single row, as in a step of decoding, has a tile of its own.
        """
        rows = product(self._row_shape)
        has_window = len(self.product.iter_vars) > len(self._shape) + 1
        if self._is_fixed and is_one(rows):
            return self._tasks_of_one_row()
        if has_window or is_static(rows):
            return self._tasks(self._option("rows"))
        tall = self.processor.tallest_tile(self._option("columns"), str(self._sums.dtype))
        short = math.ceil(2 * tall / 3)

        def cost(height: int) -> Size:  # Loading the weights costs about as much as one more row.
            return ceil_div(rows, height) * (height + 1)

        several = tirx.IfThenElse(cost(tall) <= cost(short), self._tasks(tall), self._tasks(short))
        if not is_static(self._shape[-1]):  # If the rows are the columns too, TVM finds a division by zero for one row.
            return several
        return tirx.IfThenElse(tirx.EQ(rows, as_int64(1)), self._tasks_of_one_row(), several)

    def _tasks_of_one_row(self) -> Statement:
        """Take several blocks of columns at once. A core reads RAM faster in several streams than in one."""
        batch_shape = self._shape[: -1 - self._row_axes]
        blocks = ceil_div(self._shape[-1], self._option("columns"))
        most = min(self.processor.tallest_tile(self._option("columns"), str(self._sums.dtype)), blocks, _STREAMS)
        streams = next((count for count in range(most, 1, -1) if blocks % (2 * count) == 0), most)

        def task(*index: Index) -> Statement:
            *batch, group = index
            return self._tile(streams, batch, lambda line: (as_int64(0), tirx.min(group * streams + line, blocks - 1)))

        return parallel([*batch_shape, as_int64(ceil_div(blocks, streams))], task, self._is_worth_threads)

    def _tasks(self, height: int) -> Statement:
        """Loop over all tiles, in parallel, in the order that keeps their operands in the cache."""
        batch_shape = self._shape[: -1 - self._row_axes]
        tiles = as_int64(ceil_div(product(self._row_shape), height))
        blocks = as_int64(ceil_div(self._shape[-1], self._option("columns")))

        def tile(batch: Sequence[Index], number: Index, block: Index, fetch: _Fetch | None = None) -> Statement:
            rows = product(self._row_shape)
            if self._is_fixed:  # The last tile starts early, so all tiles have their rows at the same distances.
                return self._tile(
                    height, batch, lambda line: (tirx.min(number * height, rows - height) + line, block), fetch
                )
            return self._tile(height, batch, lambda line: (tirx.min(number * height + line, rows - 1), block))

        if self._option("run") == 1 and (not self._is_fixed or int(tiles) * product(batch_shape) >= 2 * _MIN_TASKS):
            return parallel(
                [*batch_shape, tiles],
                lambda *index: loop(blocks, lambda block: tile(index[:-1], index[-1], block)),
                self._is_worth_threads,
            )

        def run_of_tiles(batch: Sequence[Index], run: Index, block: Index) -> Statement:
            def one(first: Index, i: Index) -> Statement:
                share = (first + i, tiles) if by_blocks else (i, tiles // runs)
                return tile(batch, first + i, block, self._fetching(block + 1, *share))

            end = tirx.truncdiv((run + 1) * tiles, runs)
            return bound([tirx.truncdiv(run * tiles, runs)], lambda first: loop(end - first, lambda i: one(first, i)))

        fewest = tirx.min(tirx.truncdiv(as_int64(_MIN_TASKS - 1), blocks * product(batch_shape)) + 1, tiles)
        runs = simplified(tirx.max(ceil_div(tiles, self._option("run")), fewest))
        by_blocks = self._is_fixed and self._option("run") >= int(tiles) and self._is_mostly_weights
        if by_blocks:  # Each thread then reads only its own weights.
            return parallel(
                [*batch_shape, blocks, runs], lambda *i: run_of_tiles(i[:-2], i[-1], i[-2]), self._is_worth_threads
            )
        return parallel([*batch_shape, runs, blocks], lambda *i: run_of_tiles(i[:-2], *i[-2:]), self._is_worth_threads)

    def _fetching(self, block: Index, number: Index, tiles: Size) -> _Fetch | None:
        """Have each of some tiles fetch its share of the next block of weights, so that none waits for the RAM."""
        weights = self.product.body.value.b.b.source
        depths = self._depths
        if not self._is_fixed or weights.name.startswith(STAGED_BLOCK) or self._option("run") == 1:
            return None
        share = math.ceil(self._option("columns") / int(tiles))
        zeros = [as_int64(0)] * (len(weights.shape) - 2)
        start = number * product(depths) * share
        return lambda taps: fetching(
            lambda i: weights[(block, *zeros, start + ravel_index([*taps, 0], depths) * share + i)], share
        )

    def _tile(
        self,
        height: int,
        batch: Sequence[Index],
        place: Callable[[Index], tuple[Index, Index]],
        fetch: _Fetch | None = None,
    ) -> Statement:
        """Accumulate one tile in registers, and write its results. `place` gives the row and the block of each line.

        The lines beyond the end repeat the last one. They write the same result again, so they need no condition.
        """
        width = self._option("columns")
        sums = tirx.decl_buffer(list(map(as_int64, (height, width))), self._sums.dtype, "sums")
        depths = self._depths
        part_length = length_of_parts(depths, _SHALLOWEST_IN_PARTS * (2 if self._is_fixed else 1))
        part = sums if part_length is None else tirx.decl_buffer(sums.shape, sums.dtype, "part")
        rows = [tirx.Var("row", "int64") for _ in range(height)]

        def assign(buffer: Any, element: Callable[[Index, Index], Any]) -> Statement:
            def row(offset: Index) -> Statement:
                return self._vectors(lambda i: tirx.BufferStore(buffer, element(offset, i), [offset, i]))

            return loop(height, row, tirx.ForKind.UNROLLED)

        def clear(buffer: Any) -> Statement:
            return assign(buffer, lambda *_: tirx.const(0, sums.dtype))

        def accumulate(*taps: Index) -> Statement:
            def add(offset: int, i: Index) -> Statement:
                column = place(offset)[1] * width + i
                term = self._placed(self.product, self.product.body.value.b, batch, rows[offset], column, taps)
                return tirx.BufferStore(part, part[offset, i] + term, [offset, i])

            return in_order([self._vectors(functools.partial(add, offset)) for offset in range(height)])

        def add_terms(taps: Sequence[Index], count: Size, first: Index = 0) -> Statement:
            if not self._is_fixed:  # Such a kernel has several tiles, and would take long to compile.
                return loop(count, lambda k: accumulate(*taps, first + k))
            return in_steps(count, functools.partial(accumulate, *taps), fetch(taps) if fetch else None, first)

        def add_part(number: Index) -> Statement:
            terms = add_terms((), part_length, number * part_length)
            return tirx.SeqStmt([clear(part), terms, assign(sums, lambda *index: sums[index] + part[index])])

        def add_all() -> Statement:
            if part_length is not None:
                return loop(depths[0] // part_length, add_part)
            if self._is_fixed and len(depths) > 1 and depths[-1] < product(depths[-2:]) <= _LONGEST_UNROLLED_LINE:
                line = list(itertools.product(*map(range, depths[-2:])))
                return nested(depths[:-2], lambda *taps: in_order(accumulate(*taps, *map(as_int64, at)) for at in line))
            return nested(depths[:-1], lambda *taps: add_terms(taps, depths[-1]))

        def write(offset: Index, i: Index) -> Statement:
            row, block = place(offset)
            store = self._placed(self.result, self.result.body, batch, row, block * width + i, ())
            return replace_loads(store, lambda load: sums[offset, i] if load.source.same_as(self._sums) else load)

        columns = self._shape[-1]

        def write_line(offset: Index) -> Statement:
            lanes = self.processor.lanes(str(sums.dtype))
            element = functools.partial(write, offset)
            full = long_vectors(width, lanes, element)
            if is_static(columns) and not columns % width:
                return full
            rest = (
                long_vectors(columns % width, lanes, element) if is_static(columns) else loop(columns % width, element)
            )
            return tirx.IfThenElse(place(offset)[1] < columns // width, full, rest)

        steps = [
            *(tirx.Bind(row, place(offset)[0]) for offset, row in enumerate(rows)),
            clear(sums),
            add_all(),
            loop(height, write_line),
        ]
        return with_buffers([sums] if part is sums else [sums, part], in_order(steps))

    def _vectors(self, body: Callable[[Index], Statement]) -> Statement:
        return vectors(self._option("columns"), self.processor.lanes(str(self._sums.dtype)), body)

    def _placed(
        self, block: s_tir.SBlock, code: Any, batch: Sequence[Index], row: Index, column: Index, taps: Sequence[Index]
    ) -> Any:
        """Put a position into a block's code. `row` counts through all of the row axes.

        A tensor that stores the rows in that order is indexed with `row` itself, which saves the divisions.
        """
        axes = [axis.var for axis in block.iter_vars]
        row_axes = axes[len(batch) : len(self._shape) - 1]
        zeros = [as_int64(0)] * (len(row_axes) - 1)
        code = substituted(
            code, {a: as_int64(0) for a, size in zip(row_axes, self._row_shape, strict=True) if is_one(size)}
        )
        long_axes = [as_int64(0) if is_one(size) else a for a, size in zip(row_axes, self._row_shape, strict=True)]
        flat = ravel_index(long_axes, self._row_shape)

        def flattened(buffer: Any, indices: Sequence[Index]) -> list[Index]:
            for start in range(len(indices) - len(row_axes) + 1):
                candidate = [*indices[:start], *zeros, flat, *indices[start + len(row_axes) :]]
                if are_equal([ravel_index(candidate, buffer.shape)], [ravel_index(indices, buffer.shape)]):
                    return [*indices[:start], *zeros, row, *indices[start + len(row_axes) :]]
            return list(indices)

        if len(row_axes) > 1:
            code = replace_loads(code, lambda load: load.source[tuple(flattened(load.source, load.indices))])
            if isinstance(code, tirx.BufferStore):
                code = tirx.BufferStore(code.buffer, code.value, flattened(code.buffer, code.indices))
        return substituted(code, dict(zip(axes, [*batch, *unravel(row, self._row_shape), column, *taps], strict=True)))


def _extents(axes: Sequence[tirx.IterVar]) -> tuple[Size, ...]:
    return sizes_of(axis.dom.extent for axis in axes)
