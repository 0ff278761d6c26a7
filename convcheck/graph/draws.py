"""Fixed draws in place of random operators, so that a random model can be compared.

A model's n-th normal or uniform operator gets the n-th stream of that kind, laid out in row-major order. Every
frontend that follows this rule gives a model and its port the same noise.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Literal

import numpy as np
import onnx_ir as ir

from convcheck.graph.finish import finish
from convcheck.graph.lowering.rewriter import Declined, Rewriter, apply
from convcheck.graph.model import Graph, Value, all_nodes, constant, spec_of
from convcheck.graph.origin import Origin
from convcheck.tensors import Array

Kind = Literal["normal", "uniform"]

_STREAM_LENGTH = 65_521
"""A longer draw repeats the stream. The length is prime, so that the repeats line up with no axis."""
_FLOAT = ir.DataType.FLOAT


@functools.cache
def _stream(kind: Kind, number: int) -> Array:
    random = np.random.default_rng([kind == "normal", number])
    draw = random.standard_normal if kind == "normal" else random.random
    return draw(_STREAM_LENGTH, np.float32)


class Streams:
    """Hands out the streams for one run of a model. `counts` says how many it has drawn."""

    def __init__(self) -> None:
        self.counts: Counter[Kind] = Counter()

    def next(self, kind: Kind) -> Array:
        self.counts[kind] += 1
        return _stream(kind, self.counts[kind])

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        return np.resize(self.next(kind), shape)


def with_shared_draws(graph: Graph) -> tuple[Graph, Counter[Kind]]:
    """Replace the graph's random operators. Return the new graph, and the number of streams of each kind."""
    streams = Streams()
    if not any(node.op_type in _REWRITES for node in all_nodes(graph)):
        return graph, streams.counts
    fixed = graph.clone()
    for node in list(all_nodes(fixed)):
        if not node.domain and node.op_type in _REWRITES:
            apply(functools.partial(_REWRITES[node.op_type], streams), node, fixed, None)
    return (finish(fixed, lambda _: Origin()) if streams.counts else graph), streams.counts


def _draws_like(streams: Streams, write: Rewriter, kind: Kind, x: Value) -> Value:
    if (shape := spec_of(x).fixed_shape) is not None:
        return write.constant(streams.draw(kind, shape))
    positions = write("Range", np.array(0), write("Size", x), np.array(1))
    flat = write("Gather", streams.next(kind), write("Mod", positions, np.array(_STREAM_LENGTH)))
    return write("Reshape", flat, write("Shape", x))


def _scaled(write: Rewriter, draws: Value, scale: float, offset: float, dtype: int | None) -> Value:
    scaled = write("Add", write("Mul", draws, np.array(scale, np.float32)), np.array(offset, np.float32))
    return write.cast(scaled, None if dtype is None else ir.DataType(dtype))


def _normal(
    streams: Streams,
    write: Rewriter,
    x: Value | None = None,
    *,
    shape: tuple[int, ...] = (),
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    if x is None:
        return _scaled(write, write.constant(streams.draw("normal", tuple(shape))), scale, mean, dtype or _FLOAT)
    return _scaled(write, _draws_like(streams, write, "normal", x), scale, mean, dtype or x.dtype)


def _uniform(
    streams: Streams,
    write: Rewriter,
    x: Value | None = None,
    *,
    shape: tuple[int, ...] = (),
    low: float = 0.0,
    high: float = 1.0,
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    if x is None:
        return _scaled(write, write.constant(streams.draw("uniform", tuple(shape))), high - low, low, dtype or _FLOAT)
    return _scaled(write, _draws_like(streams, write, "uniform", x), high - low, low, dtype or x.dtype)


def _bernoulli(
    streams: Streams, write: Rewriter, p: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    is_one = write("Less", _draws_like(streams, write, "uniform", p), write.cast(p, _FLOAT))
    return write.cast(is_one, ir.DataType(dtype) if dtype else p.dtype)


def _dropout(
    streams: Streams,
    write: Rewriter,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> list[Value]:
    dropped = np.array(0.5) if ratio is None else constant(ratio)
    if not constant(training_mode) or not dropped:
        raise Declined
    share = np.array(1 - float(dropped), np.float32)
    is_kept = write("Less", _draws_like(streams, write, "uniform", x), share)
    return [write("Mul", x, write.cast(write("Div", write.cast(is_kept, _FLOAT), share), x.dtype)), is_kept]


_REWRITES: dict[str, Callable[..., Value | list[Value]]] = {
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
}
