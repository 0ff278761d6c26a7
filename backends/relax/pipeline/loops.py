"""Writing TIR statements. Each loop takes its body as a function of the index."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from .gemm import Index
from .processor import MIN_PARALLEL_WORK
from .sizes import Size, as_int64, is_static, product

Statement = Any
Buffer = Any
Fetch = Callable[[Index, int], list[Statement]]
_TERMS_IN_A_PASS = 4
_CACHE_LINE = 16
"""In elements of float32."""
_REGISTERS_IN_A_LONG_VECTOR = 4
_READ, _INTO_L2, _DATA = 0, 2, 1


def loop(extent: Size, body: Callable[[Index], Statement], kind: Any = tirx.ForKind.SERIAL) -> Statement:
    index = tirx.Var("i", "int64")
    return tirx.For(index, as_int64(0), as_int64(extent), kind, body(index))


def nested(extents: Sequence[Size], body: Callable[..., Statement]) -> Statement:
    if not extents:
        return body()
    return loop(extents[0], lambda first: nested(extents[1:], lambda *rest: body(first, *rest)))


def parallel(extents: Sequence[Size], body: Callable[..., Statement], is_worth_it: bool = True) -> Statement:
    """Share all the iterations among the threads, each of which gets a contiguous part."""

    def task(number: Index) -> Statement:
        return bound(unravel(number, extents), body)

    return loop(product(extents), task, tirx.ForKind.PARALLEL if is_worth_it else tirx.ForKind.SERIAL)


def is_worth_threads(work: Size) -> bool:
    return not is_static(work) or work >= MIN_PARALLEL_WORK


def vector(lanes: int, body: Callable[[Index], Statement]) -> Statement:
    return loop(lanes, body, tirx.ForKind.VECTORIZED)


def vectors(width: int, lanes: int, body: Callable[[Index], Statement]) -> Statement:
    """Loop in unrolled vectors, whose length is a power of two. LLVM makes poor code for other lengths."""
    lanes = math.gcd(width, lanes)
    return loop(width // lanes, lambda i: vector(lanes, lambda lane: body(i * lanes + lane)), tirx.ForKind.UNROLLED)


def long_vectors(width: int, lanes: int, body: Callable[[Index], Statement]) -> Statement:
    """Loop in vectors of several registers. Their instructions alternate, which hides the latency of an activation.

    The last vector starts early if it must, so `body` may get an index twice.
    """
    lanes = lanes_within(width, lanes)
    if rest := width % lanes:
        return in_order([long_vectors(width - rest, lanes, body), vector(lanes, lambda i: body(width - lanes + i))])
    if width <= _REGISTERS_IN_A_LONG_VECTOR * lanes:
        return vector(width, body)
    lanes = math.gcd(width, _REGISTERS_IN_A_LONG_VECTOR * lanes)
    return loop(width // lanes, lambda i: vector(lanes, lambda lane: body(i * lanes + lane)))


def lanes_within(width: int, lanes: int) -> int:
    """Return the longest vector that fits, of a power of two."""
    return min(lanes, 1 << width.bit_length() - 1)


def bound(values: Iterable[Index], body: Callable[..., Statement]) -> Statement:
    """Compute some indices once, for a body that uses them often."""
    values = list(map(as_int64, values))
    names = [tirx.Var("at", "int64") for _ in values]
    return in_order([*map(tirx.Bind, names, values), body(*names)])


def hidden(values: Iterable[Index], body: Callable[..., Statement]) -> Statement:
    """Like `bound`, through memory, which LLVM optimizes away. TVM stalls on nested symbolic divisions."""
    values = list(map(as_int64, values))
    cells = new_buffer([len(values)], "int64", "hidden")
    stores = [store(cells, [i], value) for i, value in enumerate(values)]
    return with_buffers([cells], in_order([*stores, bound((cells[i] for i in range(len(values))), body)]))


def in_order(statements: Iterable[Statement]) -> Statement:
    statements = list(statements)
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]


def when(condition: Any, then: Statement, otherwise: Statement = None) -> Statement:
    return tirx.IfThenElse(condition, then, otherwise)


def store(buffer: Buffer, index: Sequence[Index], value: Any) -> Statement:
    return tirx.BufferStore(buffer, value, list(map(as_int64, index)))


def new_buffer(shape: Sequence[Size], dtype: str, name: str) -> Buffer:
    return tirx.decl_buffer(list(map(as_int64, shape)), dtype, name, layout=None)


def with_buffers(buffers: Sequence[Buffer], body: Statement, name: str = "tile") -> Statement:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], name, body, None, list(buffers)))


def root(statements: Iterable[Statement], buffers: Sequence[Buffer]) -> Statement:
    """Make the body of a kernel."""
    return with_buffers(buffers, in_order(statements), "root")


def whole(buffer: Buffer) -> Any:
    return tirx.BufferRegion(buffer, list(map(tvm.ir.Range, buffer.shape)))


def prefetch(load: Any) -> Statement:
    """Have the cache line of an element fetched. That never faults."""
    arguments = [tirx.const(number, "int32") for number in (_READ, _INTO_L2, _DATA)]
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(load), *arguments))


def in_steps(depth: Size, step: Callable[[Index], Statement], fetch: Fetch | None, start: Index = 0) -> Statement:
    """Loop over the terms of a sum, a few in each pass. `fetch` gets each pass's first term and its number of terms."""
    count = math.gcd(depth, _TERMS_IN_A_PASS) if is_static(depth) else 1

    def one_pass(first: Index) -> Statement:
        return in_order([*(fetch(first, count) if fetch else ()), *(step(first + i) for i in range(count))])

    return loop(depth // count, lambda number: one_pass(start + number * count))


def fetching(element: Callable[[Index], Any], share: int) -> Fetch:
    """Fetch `share` elements for each term of a sum. `element` takes their position."""
    return lambda first, count: [prefetch(element(first * share + i)) for i in range(0, count * share, _CACHE_LINE)]


def in_even_parts(count: Size, longest: int, body: Callable[[Index, Index, int], Statement]) -> Statement:
    """Cover `count` rows with tiles. `body` takes a tile's number, start and height.

    A fixed count gets the fewest tiles, of two heights.
    """
    if not is_static(count):
        return _in_halving_parts(count, longest, body)
    tiles = math.ceil(count / longest)
    short, tall_count = divmod(count, tiles)

    def tiles_of(height: int, first: int, last: int) -> Statement:
        start = first * (short + 1)
        return loop(last - first, lambda i: body(first + i, start + i * height, height))

    tall = [tiles_of(short + 1, 0, tall_count)] if tall_count else []
    return in_order([*tall, tiles_of(short, tall_count, tiles)])


def _in_halving_parts(count: Size, longest: int, body: Callable[[Index, Index, int], Statement]) -> Statement:
    """After the full tiles, take one for each binary digit of the rest."""

    def parts(full: Index, rest: Index) -> Statement:
        steps = [loop(full, lambda i: body(i, i * longest, longest))]
        for digit in reversed(range((longest - 1).bit_length())):
            start = full * longest + (rest >> digit + 1 << digit + 1)
            steps.append(when(tirx.NE(rest & 1 << digit, as_int64(0)), body(full, start, 1 << digit)))
        return in_order(steps)

    return hidden([tirx.truncdiv(count, longest), tirx.truncmod(count, longest)], parts)


def unravel(flat: Index, shape: Sequence[Size]) -> list[Index]:
    """Truncating division is one instruction. TVM would correct a flooring one for negative numbers."""
    index = []
    for size in reversed(shape[1:]):
        index.append(tirx.truncmod(flat, as_int64(size)))
        flat = tirx.truncdiv(flat, as_int64(size))
    return [flat, *reversed(index)]


def replace_loads(code: Any, replace: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(code, (tvm.ir.TensorLoad, replace))
