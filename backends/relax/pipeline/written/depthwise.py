"""A depthwise convolution that sums a stretch of a line in registers, and so loads each input once for all its taps.

It also takes groups of a few channels, if several fit in a vector. Each lane then gets its group's inputs in turn.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from convcheck.tensors import Array

from ..gemm import Index, Window
from ..loops import (
    Buffer,
    Statement,
    in_order,
    is_worth_threads,
    lanes_within,
    long_vectors,
    loop,
    new_buffer,
    parallel,
    store,
    vector,
    when,
    with_buffers,
)
from ..processor import Processor
from ..sizes import as_int64, sizes_of

_LONGEST_STRETCH = 14
_CHANNELS_IN_A_TASK = 128


@dataclass(frozen=True)
class Depthwise:
    window: Window
    lanes: int
    longest: int
    """The most pixels whose sums fit in the registers, beside a line of the filter."""
    group: int
    span: int
    """The channels of a task. Its last vector starts early if it must."""

    @classmethod
    def choose(cls, processor: Processor, window: Window, channels: int, group: int, dtype: str) -> "Depthwise | None":
        lanes = lanes_within(channels, processor.lanes(dtype))
        if len(window.size) != 2 or lanes < min(4, processor.lanes(dtype)) or lanes % (2 * group):
            return None
        longest = min(processor.registers - window.size[1] - 1, _LONGEST_STRETCH)

        def cost(span: int) -> tuple[float, int]:
            vectors = channels // span * math.ceil(span / lanes)
            return vectors * max(span / _CHANNELS_IN_A_TASK, 1), -span

        span = min((span for span in range(lanes, channels + 1, group) if channels % span == 0), key=cost)
        return cls(window, lanes, longest, group, span) if longest >= 4 else None

    @property
    def vectors(self) -> int:
        return math.ceil(self.span / self.lanes)

    def weights(self, hwio: Array) -> Array:
        """Put the filters of a vector of channels side by side, as (tasks, vectors, height, group, width, lanes)."""
        starts = np.minimum(np.arange(0, self.span, self.lanes), self.span - self.lanes)
        channels = np.arange(0, hwio.shape[-1], self.span)[:, None, None] + starts[:, None] + np.arange(self.lanes)
        return hwio[..., channels].transpose(3, 4, 0, 2, 1, 5)


def depthwise(x: Buffer, weights: Buffer, y: Buffer, plan: Depthwise) -> Statement:
    batch, height, width, channels = sizes_of(y.shape)

    def line(image: Index, row: Index, part: Index) -> Statement:
        def stretches(first: int, count: int, length: int) -> Statement:
            sums = new_buffer((length, plan.span), str(y.dtype), "stretch")

            def write(pixel: Index, shift: Index) -> Statement:
                def element(channel: Index) -> Statement:
                    at = (image, row, first + shift + pixel, part * plan.span + channel)
                    return store(y, at, sums[pixel, channel])

                return long_vectors(plan.span, plan.lanes, element)

            def one(shift: Index) -> Statement:
                def add_up(i: Index) -> Statement:
                    return _stretch(x, weights, sums, plan, (image, row, part, i), first, shift)

                return in_order([loop(plan.vectors, add_up), loop(length, lambda pixel: write(pixel, shift))])

            return with_buffers([sums], loop(count, lambda i: one(i * length)))

        return in_order(itertools.starmap(stretches, _stretches_of(width, int(x.shape[2]), plan)))

    work = batch * height * width * channels * math.prod(plan.window.size) * plan.group // 2
    return parallel([batch, height, channels // plan.span], line, is_worth_threads(work))


def _stretches_of(width: int, input_width: int, plan: Depthwise) -> list[tuple[int, int, int]]:
    """Cut a line into stretches. Return the first pixel, the count and the length of those that share their code."""
    count = math.ceil(width / plan.longest)
    length = math.ceil(width / count)
    groups: list[tuple[int, int, int]] = []
    was_inside = False
    for first in range(0, width, length):
        own_length = min(length, width - first)
        ends = (_column(plan.window, first, 0), _column(plan.window, first + own_length - 1, plan.window.size[1] - 1))
        is_inside = own_length == length and ends[0] >= 0 and ends[1] < input_width
        if is_inside and was_inside:
            groups[-1] = (groups[-1][0], groups[-1][1] + 1, length)
        else:
            groups.append((first, 1, own_length))
        was_inside = is_inside
    return groups


def _column(window: Window, pixel: int, tap: int) -> int:
    return pixel * window.strides[1] + tap * window.dilations[1] - window.pads[1]


def _stretch(
    x: Buffer, weights: Buffer, y: Buffer, plan: Depthwise, place: tuple[Index, ...], first: int, shift: Index
) -> Statement:
    """Compute the pixels from `first + shift` on. They reach into the padding just as those from `first` on do."""
    image, row, part, number = place
    length = int(y.shape[0])
    window, lanes = plan.window, plan.lanes
    sums = new_buffer((length, lanes), str(y.dtype), "sums")
    start = tirx.min(number * lanes, plan.span - lanes) if plan.span % lanes else number * lanes
    every_lane = tirx.Ramp(as_int64(0), as_int64(1), lanes)
    pairs = itertools.product(range(length), range(window.size[1]))
    reads = sorted((_column(window, first + pixel, tap), pixel, tap) for pixel, tap in pairs)

    def filter_line(i: Index) -> Statement:
        input_row = row * window.strides[0] + i * window.dilations[0] - window.pads[0]

        def add(k: int, column: int, pixel: int, tap: int) -> Statement:
            channels = tirx.Ramp(part * plan.span + start, as_int64(1), lanes)
            value = _of_each_group(x[image, input_row, column + shift * window.strides[1], channels], k, plan)
            term = value * weights[part, number, i, k, tap, every_lane]
            return tirx.BufferStore(sums, sums[pixel, every_lane] + term, [as_int64(pixel), every_lane])

        adds = [add(k, *read) for k in range(plan.group) for read in reads if 0 <= read[0] < int(x.shape[2])]
        return when(tirx.all(input_row >= 0, input_row < x.shape[1]), in_order(adds or [tirx.Evaluate(0)]))

    def clear(pixel: Index) -> Statement:
        return vector(lanes, lambda lane: store(sums, (pixel, lane), tirx.const(0, y.dtype)))

    def write(pixel: Index) -> Statement:
        return vector(lanes, lambda lane: store(y, (pixel, start + lane), sums[pixel, lane]))

    steps = [
        loop(length, clear, tirx.ForKind.UNROLLED),
        loop(window.size[0], filter_line),
        loop(length, write, tirx.ForKind.UNROLLED),
    ]
    return with_buffers([sums], in_order(steps))


def _of_each_group(inputs: Any, k: int, plan: Depthwise) -> Any:
    """Give each lane the input `k` of its group."""
    if plan.group == 1:
        return inputs
    return tirx.Shuffle([inputs], [tirx.const(lane - lane % plan.group + k, "int32") for lane in range(plan.lanes)])
