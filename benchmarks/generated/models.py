"""Drawing a model from a seed: its inputs, a chain of blocks, and right ports of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convcheck import evaluators
from convcheck.graph.model import Graph
from convcheck.tensors import Array, Tensors

from . import convolutions, pointwise, products, quantized
from .writer import Block, Form, Maker, Random, Writer, pick

_SAMPLES = 4
_ROWS = 2
_MAX_ELEMENTS = 1 << 14
_LEAST_RESPONSE = 0.25
"""A block is drawn again if its result's spread over the samples is below this share of its size."""
_WEIGHTED: tuple[Maker, ...] = (convolutions.convolution, products.linear)
_OTHERS: tuple[Maker, ...] = (
    *[pointwise.activation] * 4,
    *[pointwise.normalization] * 2,
    *(pointwise.softmax, pointwise.standardization, pointwise.gate),
    *(convolutions.transposed_convolution, convolutions.pool, convolutions.global_pool),
    *(convolutions.resize, convolutions.reflected_blur),
    *(products.low_rank, products.running_sum, products.spectrum, products.reshape),
    *[products.attention, products.recurrent] * 2,
)


@dataclass(frozen=True)
class Model:
    samples: list[Tensors]
    blocks: list[Block]

    def source(self) -> Graph:
        return _chain(self.samples[0]["x"].shape, [block.forms["plain"] for block in self.blocks])

    def port(self, random: Random) -> tuple[Graph, str]:
        """Rewrite most of the blocks that have other forms. Return the graph, and a description of the rewrites."""
        names = [pick(random, "plain", *list(block.forms)[1:] * 3) for block in self.blocks]
        chosen = list(zip(self.blocks, names, strict=True))
        description = ", ".join(block.name if name == "plain" else f"{block.name} [{name}]" for block, name in chosen)
        return _chain(self.samples[0]["x"].shape, [block.forms[name] for block, name in chosen]), description


def draw_model(random: Random, in_int8: bool) -> Model:
    samples, is_raw = _draw_inputs(random)
    values = samples
    weighted = (quantized.quantized_layer,) if in_int8 else _WEIGHTED
    blocks: list[Block] = []
    length = random.integers(2, 9)
    while len(blocks) < length:
        if is_raw and not blocks:
            maker: Maker = pointwise.standardization
        else:
            maker = pick(random, *(weighted if len(blocks) == is_raw or random.random() < 0.3 else _OTHERS))
        block = maker(random, values[0])
        if block is None:
            continue
        run = evaluators.first().build(_chain(values[0].shape, [block.forms["plain"]])).run
        results = [run({"x": x})["y"] for x in values]
        if _is_usable(np.stack(results)):
            blocks.append(block)
            values = results
    return Model([{"x": x} for x in samples], blocks)


def _draw_inputs(random: Random) -> tuple[list[Array], bool]:
    """Draw maps, sequences or rows. Also tell whether they are raw pixels, which need standardizing."""
    side = pick(random, 8, 8, 12, 16, 32)
    shape = pick(
        random,
        *[(pick(random, 3, 4, 8), side, side)] * 2,
        (pick(random, 4, 8, 16), pick(random, 8, 16, 32)),
        (pick(random, 16, 64, 1024, 4096),),
    )
    x = random.standard_normal((_SAMPLES, _ROWS, *shape))
    x += 0.7 * random.standard_normal((_SAMPLES, _ROWS, shape[0], *[1] * (len(shape) - 1)))
    kind = pick(random, "normal", "normal", "pixels", "on black")
    if kind == "pixels":
        x = (120 + 50 * x).round().clip(0, 255)
    if kind == "on black":
        x = np.abs(x)
        x[..., : shape[-1] * 3 // 8] = 0
    return list(x.astype(np.float32)), kind == "pixels"


def _is_usable(results: Array) -> bool:
    spread = np.sqrt(results.var(0).mean())
    return results[0].size <= _MAX_ELEMENTS and bool(spread > _LEAST_RESPONSE * np.sqrt(np.square(results).mean()))


def _chain(input_shape: tuple[int, ...], forms: Sequence[Form]) -> Graph:
    writer = Writer()
    value = "x"
    for form in forms:
        value = form(writer, value)
    return writer.graph(input_shape, value)
