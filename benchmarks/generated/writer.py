"""Writing small ONNX graphs, and the blocks that they are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convcheck.graph.finish import finish
from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin
from convcheck.tensors import Array

Random = np.random.Generator
_OPSET = 21


class Writer:
    """Values are names. An array, a float or a list of integers becomes a constant that has just one reader."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        name = f"v{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(operator, list(map(self._name_of, inputs)), [name], **attributes))
        return name

    def slice(self, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
        return self("Slice", x, [start], [end], [axis], [step])

    def add_up(self, terms: Sequence[str]) -> str:
        """Add the terms one after another."""
        total = terms[0]
        for term in terms[1:]:
            total = self("Add", total, term)
        return total

    def graph(self, input_shape: tuple[int, ...], result: str) -> Graph:
        """Finish the graph, whose input is `x` and whose output is `y`."""
        nodes = [*self._nodes, onnx.helper.make_node("Identity", [result], ["y"])]
        x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)
        y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        graph = onnx.helper.make_graph(nodes, "generated", [x], [y], self._constants)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)], ir_version=10)
        return finish(ir.from_proto(model), lambda _: Origin())

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        name = f"c{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, name))
        return name


Form = Callable[[Writer, str], str]
"""Writes one way to compute a block, and returns its result."""


@dataclass(frozen=True)
class Block:
    """A function with its weights. The source uses the first of its forms, and a port any."""

    name: str
    forms: dict[str, Form]


Maker = Callable[[Random, Array], Block | None]
"""Draws a block that suits a batch of inputs, or gives None if it has none for their shape."""


def pick(random: Random, *choices: Any) -> Any:
    return choices[random.integers(len(choices))]


def weights(random: Random, shape: Sequence[int], terms: int, x: Array) -> Array:
    """Draw weights whose sums of so many terms of `x` have a size near 1, as those of a trained network do."""
    return np.asarray(random.normal(0, 1 / np.sqrt(terms * np.square(x).mean()), shape), np.float32)


def along_channels(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))
