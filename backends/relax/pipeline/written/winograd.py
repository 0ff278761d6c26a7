"""A 3x3 convolution by Winograd's algorithm, which needs a quarter of the multiplications for patches of 4x4 results.

Each patch of the input is transformed. The results at each of its positions are then a matrix product with the
transformed weights, and are transformed back.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from tvm import tirx

from convcheck.tensors import Array

from ..gemm import Index, Window, pack_columns
from ..loops import (
    Buffer,
    Statement,
    bound,
    fetching,
    hidden,
    in_even_parts,
    in_order,
    long_vectors,
    loop,
    nested,
    new_buffer,
    parallel,
    store,
    unravel,
    vector,
    when,
    with_buffers,
)
from ..processor import Processor, Tile
from ..sizes import Size, ceil_div, is_static, number_or_none, product, sizes_of
from .tiles import Tiler

# These are exact in float32, and so are their products. With the usual 1 and 2, the larger patch errs twice as much.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_LONGEST_SUM = 64
"""The transform back magnifies the rounding of the sums, so longer ones are summed in parts."""
_BAND_BYTES = 4 << 20
"""The most of the transformed input that exists at a time."""
_PATCHES_IN_A_TASK = 64
_CHANNELS_IN_A_TASK = 64
_MIN_TASKS = 16
_COST_OF_A_RUN = 4
"""In patches. Each run reads the weights again, and the first one waits for them unless it is long."""
_LIKELY_LINE = 14 * 256
"""A symbolic height or width is taken to be this over the channels, since feature maps shrink as they deepen."""
_LIKELY_PATCHES = 16
_LINE = 16
"""A gap of so many elements keeps a patch's positions out of each other's cache sets."""

# Costs, in multiplications of one lane.
_COST_OF_A_TRANSFORM = 8
_COST_OF_READING_A_WEIGHT = 10
_MOST_OF_THE_DIRECT_COST = 0.85


@dataclass(frozen=True)
class Winograd:
    side: int
    """Of a patch of results. A patch of inputs is 2 longer."""
    tile: Tile
    lanes: int
    pads: tuple[int, ...]

    @classmethod
    def choose(
        cls, processor: Processor, window: Window, shape: Sequence[Size], channels: int, dtype: str
    ) -> "Winograd | None":
        """Plan a convolution with a result of this shape. Return None if the direct one is about as fast."""
        lanes = processor.lanes(dtype)
        if window.size != (3, 3) or max(*window.strides, *window.dilations) > 1 or dtype != "float32":
            return None
        columns = int(shape[-1])
        if channels % 4 or columns % min(lanes, 8):
            return None
        batch = number_or_none(shape[0]) or 1
        height, width = (number_or_none(size) or max(_LIKELY_LINE // max(channels, columns), 7) for size in shape[1:3])

        def patches(side: int) -> int:
            return batch * math.ceil(height / side) * math.ceil(width / side)

        def cost(side: int) -> float:
            products = channels * columns * max(patches(side), _COST_OF_READING_A_WEIGHT * 1.5)
            return (side + 2) ** 2 * (products + _COST_OF_A_TRANSFORM * patches(side) * (channels + columns))

        side = min(_POINTS, key=cost)
        direct = 9 * channels * columns * max(batch * height * width, _COST_OF_READING_A_WEIGHT)
        if cost(side) > _MOST_OF_THE_DIRECT_COST * direct:
            return None
        tile = processor.tile(1 << 10, columns, channels, dtype, must_divide=True)
        return cls(side, tile, lanes, window.pads)

    def weights(self, hwio: Array) -> Array:
        """Transform and pack the weights, which are rounded only after that."""
        _, filters, _ = _matrices(self.side)
        transformed = np.kron(filters, filters) @ hwio.reshape(9, -1)
        return pack_columns(transformed.astype(np.float32).reshape(-1, *hwio.shape[2:]), self.tile).ravel()


def winograd(x: Buffer, weights: Buffer, y: Buffer, plan: Winograd) -> Statement:
    return _Kernel(x, weights, y, plan).body()


class _Kernel:
    def __init__(self, x: Buffer, weights: Buffer, y: Buffer, plan: Winograd) -> None:
        self._x, self._weights, self._y, self._plan = x, weights, y, plan
        self._dtype = str(x.dtype)
        self._channels = int(x.shape[-1])
        self._span = plan.side + 2
        self._positions = self._span**2
        batch, height, width, columns = sizes_of(y.shape)
        self._grid = (batch, ceil_div(height, plan.side), ceil_div(width, plan.side))
        self._blocks = int(columns) // plan.tile.columns
        self._position_stride = self._channels + _LINE
        self._patch_stride = self._positions * self._position_stride + _LINE
        self._patches = product(self._grid)
        self._bound = bound if is_static(self._patches) else hidden
        longest = max(_BAND_BYTES // (4 * self._patch_stride), _PATCHES_IN_A_TASK)
        self._band = ceil_div(self._patches, ceil_div(self._patches, longest))
        self._transformed = new_buffer(
            [(number_or_none(self._band) or longest) * self._patch_stride], self._dtype, "transformed"
        )

    def body(self) -> Statement:
        """The last band and the last run of a band start early if they must, and compute some patches again."""
        if is_static(self._band):
            return self._bands(self._band, self._run_length(self._band))
        share = 1 + self._blocks % 2

        def with_band(band: Index) -> Statement:
            runs = share * ceil_div(band, share * _PATCHES_IN_A_TASK)
            return self._bound([ceil_div(band, runs)], functools.partial(self._bands, band))

        return when(self._patches > 0, self._bound([self._band], with_band))

    def _bands(self, length: Size, run: Size) -> Statement:
        step = math.gcd(self._channels, _CHANNELS_IN_A_TASK)
        runs = ceil_div(length, run)

        def band(first: Index) -> Statement:
            def transform(patch: Index, part: Index) -> Statement:
                return self._transform_input(first + patch, patch, part * step, step)

            def multiply(number: Index, block: Index) -> Statement:
                start = tirx.min(number * run, length - run)
                return self._bound([start], lambda start: self._run_of_patches(first, start, run, block))

            inputs = parallel([length, self._channels // step], transform)
            if 2 * (number_or_none(length) or _PATCHES_IN_A_TASK) > int(self._y.shape[-1]):
                return in_order([inputs, parallel([runs, self._blocks], multiply)])
            # Each thread then reads only its own weights, and only once from RAM.
            return in_order([inputs, parallel([self._blocks, runs], lambda block, number: multiply(number, block))])

        last = self._patches - length
        bands = loop(ceil_div(self._patches, length), lambda i: self._bound([tirx.min(i * length, last)], band))
        return with_buffers([self._transformed], bands, "bands")

    def _run_length(self, band: int) -> int:
        """Choose how many patches a task multiplies: for full tiles, few repeats, and even shares for the threads."""

        def cost(runs: int) -> float:
            length = math.ceil(band / runs)
            tasks = runs * self._blocks
            in_shares = tasks + tasks % 2 + 0.1 * max(_MIN_TASKS - tasks, 0)
            return in_shares * (length + 0.5 * math.ceil(length / self._plan.tile.rows) + _COST_OF_A_RUN)

        fewest = math.ceil(band / _PATCHES_IN_A_TASK)
        return math.ceil(band / min(range(fewest, 3 * fewest + 1), key=cost))

    def _transform_input(self, patch: Index, slot: Index, first_channel: Index, count: int) -> Statement:
        span, plan = self._span, self._plan
        _, _, matrix = _matrices(plan.side)
        _, height, width, _ = sizes_of(self._x.shape)
        half_done = new_buffer((span, span, count), self._dtype, "half_done")
        zero = tirx.const(0, self._dtype)

        def body(image: Index, top: Index, left: Index) -> Statement:
            def element(row: int, column: Index, channel: Index) -> Any:
                y = top + row
                value = self._x[image, tirx.max(tirx.min(y, height - 1), 0), left + column, first_channel + channel]
                return tirx.Select(tirx.all(y >= 0, y < height), value, zero)

            def down(column: Index) -> Statement:
                def write(row: int, channel: Index, value: Any) -> Statement:
                    return store(half_done, (row, column, channel), value)

                def inner(row: int, channel: Index) -> Any:
                    return self._x[image, top + row, left + column, first_channel + channel]

                inside = self._transform(matrix, count, inner, write)
                at_edge = self._transform(matrix, count, lambda row, channel: element(row, column, channel), write)
                outside = nested([span, count], lambda row, channel: write(row, channel, zero))
                columns_inside = tirx.all(left + column >= 0, left + column < width)
                return when(columns_inside, when(tirx.all(top >= 0, top + span <= height), inside, at_edge), outside)

            def across(row: Index) -> Statement:
                def write(column: int, channel: Index, value: Any) -> Statement:
                    place = slot * self._patch_stride + (row * span + column) * self._position_stride
                    return store(self._transformed, [place + first_channel + channel], value)

                return self._transform(matrix, count, lambda column, channel: half_done[row, column, channel], write)

            return with_buffers([half_done], in_order([loop(span, down), loop(span, across)]))

        image, row, column = unravel(patch, self._grid)
        return self._bound([image, row * plan.side - plan.pads[0], column * plan.side - plan.pads[1]], body)

    def _run_of_patches(self, band_start: Index, first: Index, count: Size, block: Index) -> Statement:
        """Compute one block of columns for some patches of a band."""
        tile = self._plan.tile
        products = new_buffer(
            (number_or_none(count) or _PATCHES_IN_A_TASK, self._positions, tile.columns), self._dtype, "products"
        )
        tiler = Tiler(tile.columns, self._plan.lanes, self._dtype)
        length = next(n for n in range(min(self._channels, _LONGEST_SUM), 0, -1) if self._channels % n == 0)
        ahead = math.ceil(tile.columns / math.ceil((number_or_none(count) or _LIKELY_PATCHES) / tile.rows))

        def part(position: Index, number: Index, is_first: bool) -> Statement:
            depth = number * length
            panel = ((block * self._positions + position) * self._channels + depth) * tile.columns

            def one_tile(index: Index, start: Index, height: int) -> Statement:
                def term(row: int, k: Index, column: Index) -> Any:
                    place = (first + start + row) * self._patch_stride + position * self._position_stride
                    return self._transformed[place + depth + k] * self._weights[panel + k * tile.columns + column]

                def write(row: int, column: Index, total: Any) -> Statement:
                    at = (start + row, position, column)
                    return store(products, at, total if is_first else products[at] + total)

                later = panel + 2 * length * tile.columns + index * length * ahead
                return tiler.tile(height, length, term, write, fetching(lambda i: self._weights[later + i], ahead))

            return in_even_parts(count, tile.rows, one_tile)

        def multiply(position: Index) -> Statement:
            parts = [part(position, 0, True)]
            if length < self._channels:
                parts.append(loop(self._channels // length - 1, lambda i: part(position, i + 1, False)))
            return in_order(parts)

        def finish(i: Index) -> Statement:
            return self._bound(
                unravel(band_start + first + i, self._grid), functools.partial(self._back, products, i, block)
            )

        return with_buffers([products], in_order([loop(self._positions, multiply), loop(count, finish)]))

    def _back(self, products: Buffer, patch: Index, block: Index, image: Index, row: Index, column: Index) -> Statement:
        side, span, width = self._plan.side, self._span, self._plan.tile.columns
        matrix, _, _ = _matrices(side)
        half_done = new_buffer((side, span, width), self._dtype, "half_done")
        done = new_buffer((side, width), self._dtype, "done")

        def down(j: Index) -> Statement:
            def write(i: int, channel: Index, value: Any) -> Statement:
                return store(half_done, (i, j, channel), value)

            return self._transform(matrix, width, lambda i, channel: products[patch, i * span + j, channel], write)

        def across(i: Index) -> Statement:
            def write(j: Index, channel: Index) -> Statement:
                place = (image, row * side + i, column * side + j, block * width + channel)
                return store(self._y, place, done[j, channel])

            line = self._transform(
                matrix, width, lambda j, channel: half_done[i, j, channel], lambda *at: store(done, at[:2], at[2])
            )
            pixels = tirx.min(side, self._y.shape[2] - column * side)
            return in_order(
                [line, loop(pixels, lambda j: long_vectors(width, self._plan.lanes, lambda c: write(j, c)))]
            )

        lines = tirx.min(side, self._y.shape[1] - row * side)
        return with_buffers([half_done, done], in_order([loop(span, down), loop(lines, across)]))

    def _transform(
        self,
        matrix: Array,
        channels: int,
        read: Callable[[int, Index], Any],
        write: Callable[[int, Index, Any], Statement],
    ) -> Statement:
        """Multiply a line of a patch by a matrix, in each channel."""
        lanes = math.gcd(channels, self._plan.lanes)
        line = new_buffer((matrix.shape[1], lanes), self._dtype, "line")

        def combined(row: Array, lane: Index) -> Any:
            terms = [line[j, lane] * tirx.const(factor, self._dtype) for j, factor in enumerate(row) if factor]
            return functools.reduce(operator.add, terms)

        def one_vector(i: Index) -> Statement:
            def load(j: int) -> Statement:
                return vector(lanes, lambda lane: store(line, (j, lane), read(j, i * lanes + lane)))

            def result(j: int) -> Statement:
                return vector(lanes, lambda lane: write(j, i * lanes + lane, combined(matrix[j], lane)))

            steps = [*map(load, range(matrix.shape[1])), *map(result, range(len(matrix)))]
            return with_buffers([line], in_order(steps))

        return loop(channels // lanes, one_vector)


@functools.cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """Derive the transforms of the results, the weights and the inputs: those of Toom and Cook, transposed."""
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, i) for i in range(len(points))]
    results = np.vstack([np.vander(points, side, increasing=True), np.eye(side)[-1]]).T
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
    inputs = np.vstack([*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)])
    return results, weights, inputs
