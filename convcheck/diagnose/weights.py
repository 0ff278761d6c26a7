"""A layer's weights by their roles, and which weights the two models share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convcheck.diagnose import operators
from convcheck.diagnose.network import Network
from convcheck.diagnose.region import Edit, Region
from convcheck.graph.model import Node, Value, attribute, constant
from convcheck.layouts import distance, norm_of
from convcheck.tensors import Array

_EXTREMES = 8
_PRODUCT_ROLES = {1: "weight", 2: "bias"}
_NORMALIZATION_ROLES = {1: "scale", 2: "bias", 3: "running mean", 4: "running variance"}
_RECURRENT_ROLES = {1: "input weight", 2: "recurrent weight", 3: "bias"}
_ROLES = {
    **dict.fromkeys(operators.CONVOLUTIONS | {"Gemm"}, _PRODUCT_ROLES),
    **dict.fromkeys(operators.NORMALIZATIONS, _NORMALIZATION_ROLES),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _RECURRENT_ROLES),
    "MatMul": {1: "weight"},
    "Einsum": {1: "weight"},
    "Gather": {0: "table"},
    "PRelu": {1: "slope"},
    "Mul": {0: "scale", 1: "scale"},
    "Div": {1: "divisor"},
    "Add": {0: "bias", 1: "bias"},
    "Sub": {1: "mean"},
}


@dataclass(frozen=True, eq=False)
class Slot:
    """One weight of a layer. `read` and `write` hide how each framework stores it."""

    node: Node
    position: int
    stored: Array
    columns: Array | None = None
    """The output features that count, if the layer's result is split, as into queries, keys and values."""

    def read(self) -> Array:
        if self._is_double_bias:
            return np.asarray(self.stored.reshape(len(self.stored), 2, -1).sum(1))
        array = self.stored.T if self._is_transposed else self.stored
        return array if self.columns is None else array[..., self.columns]

    def write(self, array: Array) -> Edit:
        array = array.reshape(self.read().shape)
        if self._is_double_bias:
            array = np.concatenate([array, np.zeros_like(array)], axis=1)
        if self.columns is not None:
            whole = (self.stored.T if self._is_transposed else self.stored).copy()
            whole[..., self.columns] = array
            array = whole
        return Edit(self.node, inputs={self.position: array.T if self._is_transposed else array})

    @property
    def _is_transposed(self) -> bool:
        return self.node.op_type == "Gemm" and self.position == 1 and bool(attribute(self.node, "transB", 0))

    @property
    def _is_double_bias(self) -> bool:
        """Whether it holds two biases that only count as their sum."""
        is_summed = self.node.op_type in ("LSTM", "GRU", "RNN") and not attribute(self.node, "linear_before_reset", 0)
        return is_summed and self.position == 3


def slots_of(region: Region) -> dict[str, Slot]:
    """Find the weights of a region that is one layer. A matrix is read with its inputs as rows."""
    slots = {}
    for node in region.steps:
        for position, role in _ROLES.get(node.op_type, {}).items():
            array = constant(node.inputs[position]) if position < len(node.inputs) else None
            is_number = node.op_type in operators.ELEMENTWISE - {"PRelu"} and not _is_bias_of_one(region, node)
            if array is not None and array.dtype.kind not in "iub" and not (is_number and array.size == 1):
                slots[role] = Slot(node, position, array.astype(np.float64))
    if (columns := _columns_taken(region, slots)) is not None:
        return {role: Slot(slot.node, slot.position, slot.stored, columns) for role, slot in slots.items()}
    return slots


def _is_bias_of_one(region: Region, node: Node) -> bool:
    return node.op_type == "Add" and region.family in ("linear layer", "convolution")


def _columns_taken(region: Region, slots: dict[str, Slot]) -> Array | None:
    """Find which features of a linear layer reach the region's end, by having each compute its own number."""
    if region.family != "linear layer" or not any(node.op_type in operators.SELECTIONS for node in region.steps):
        return None
    if "weight" not in slots or slots.keys() - {"weight", "bias"} or slots["weight"].stored.ndim != 2:
        return None
    numbering = np.zeros_like(slots["weight"].read())
    numbering[0] = np.arange(numbering.shape[1])
    edits = [slot.write(numbering if role == "weight" else np.zeros_like(slot.read())) for role, slot in slots.items()]
    numbers = region.run(edits, {root: np.ones_like(array) for root, array in region.roots.items()})
    if numbers is None or not np.isin(numbers, numbering[0]).all():
        return None
    return np.unique(numbers).astype(int)


def fingerprint(array: Array) -> Array | None:
    """Summarize a weight in a way that does not depend on the order of its elements. None if they are all equal."""
    values = np.asarray(array, np.float64).ravel()
    if values.size < 2 or values.min() == values.max():
        return None
    count = min(_EXTREMES, values.size)
    extremes = np.partition(values, (count - 1, values.size - count))
    return np.concatenate([np.sort(extremes[:count]), np.sort(extremes[-count:]), [norm_of(values)]])


class WeightIndex:
    """Tells which weights of the port hold the values of which weights of the source, in any order."""

    def __init__(self, port: Network, source: Network, tolerance: float) -> None:
        self.tolerance = tolerance
        self._fingerprints: dict[int, list[tuple[Node, Array]]] = {}
        """The source's, by their sizes."""
        self._partners: dict[Node, set[Node]] = {}
        for node, weight in _weights(source):
            if (summary := fingerprint(weight)) is not None:
                self._fingerprints.setdefault(weight.size, []).append((node, summary))
        for node, weight in _weights(port):
            for other in self.holders(weight):
                self._partners.setdefault(node, set()).add(other)
                self._partners.setdefault(other, set()).add(node)

    def holders(self, weight: Array) -> list[Node]:
        """List the source's nodes that have a weight with these values."""
        summary = fingerprint(weight)
        others = () if summary is None else self._fingerprints.get(weight.size, ())
        return [node for node, other in others if self._are_close(np.asarray(summary), other)]

    def shared(self, port: Region, source: Region) -> bool:
        return not set(self._partners_of(port)).isdisjoint(source.steps)

    def sole_partners(self, region: Region) -> list[Node]:
        """List the other model's nodes that have the region's weights, if no other node of its own model has them."""
        return [other for other in self._partners_of(region) if self._partners[other] <= set(region.steps)]

    def is_held_twice(self, region: Region) -> bool:
        """Tell whether another layer of its own model has the region's weights too."""
        return self.sole_partners(region) != self._partners_of(region)

    def _partners_of(self, region: Region) -> list[Node]:
        return [other for node in region.steps for other in self._partners.get(node, ())]

    def _are_close(self, first: Array, second: Array) -> bool:
        return max(distance(first[:-1], second[:-1]), distance(first[-1:], second[-1:])) <= self.tolerance


def _weights(network: Network) -> Iterator[tuple[Node, Array]]:
    for node in network.nodes:
        values: list[Value] = operators.weights_of(node)
        yield from ((node, array) for array in map(constant, values) if array is not None)
