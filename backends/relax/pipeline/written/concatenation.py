"""Joining feature maps along their channels. TVM's own kernel chooses the operand anew for each element."""

import itertools
import math

from ..gemm import Index
from ..loops import Buffer, Statement, in_order, is_worth_threads, loop, nested, parallel, store, vector
from ..sizes import product, sizes_of


def concatenate(*arguments: Buffer) -> Statement:
    """Take the operands, the result, and the number of lanes."""
    *operands, y, lanes = arguments
    widths = [int(x.shape[-1]) for x in operands]
    pixels = sizes_of(y.shape[:-1])

    def pixel(*place: Index) -> Statement:
        def copy(x: Buffer, width: int, start: int) -> Statement:
            step = math.gcd(width, lanes)

            def element(channel: Index) -> Statement:
                return store(y, (*place, start + channel), x[(*place, channel)])

            return loop(width // step, lambda i: vector(step, lambda lane: element(i * step + lane)))

        return in_order(map(copy, operands, widths, itertools.accumulate(widths, initial=0)))

    return parallel(pixels, pixel, is_worth_threads(product(pixels) * sum(widths)))


def copy(x: Buffer, y: Buffer) -> Statement:
    """For a small tensor."""
    return nested(sizes_of(x.shape), lambda *index: store(y, index, x[index]))
