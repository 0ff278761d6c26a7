"""Mistakes in loading a layer's weights: transposed, permuted, in another place, or never loaded."""

import itertools
from collections.abc import Iterator

import numpy as np

from convcheck.diagnose import operators
from convcheck.diagnose.differences import Difference
from convcheck.diagnose.mistakes import NEVER_LOADED
from convcheck.diagnose.region import Edit, Region
from convcheck.diagnose.weights import Slot, WeightIndex, slots_of
from convcheck.graph.model import Node, attribute, constant
from convcheck.graph.origin import origin_of
from convcheck.layouts import distance, layouts_between, squeezed
from convcheck.tensors import Array

_GATES = {"LSTM": ("input", "output", "forget", "cell"), "GRU": ("update", "reset", "new")}
"""In the order of ONNX."""
_NEUTRAL = {"bias": 0.0, "scale": 1.0}


def weight_differences(port: Region, source: Region, index: WeightIndex) -> Iterator[Difference]:
    """Compare the weights of two layers of one kind, role by role."""
    if port.family != source.family or _outline(port) != _outline(source):
        return
    theirs, ours = slots_of(port), slots_of(source)
    for role in dict.fromkeys([*theirs, *ours]):
        if role in theirs and role in ours:
            yield from _compared(role, theirs[role], ours, index)
        elif role in theirs and _matters(role, theirs[role]):
            edit = theirs[role].write(np.full_like(theirs[role].read(), _NEUTRAL[role]))
            yield Difference(f"it has a {role}, and the source's layer has none", edit.node, "weights", (edit,))
        elif role in ours and _matters(role, ours[role]):
            edit = ours[role].write(np.full_like(ours[role].read(), _NEUTRAL[role]))
            hint = "{} missing or never loaded"
            yield Difference(hint, port.steps[0], "weights", source_edits=(edit,), subject=role)


def weight_guesses(port: Region, source: Region) -> Iterator[Difference]:
    """List the other orders of a recurrent layer's gates. Keras's GRU is a loop, whose weights have no known roles."""
    node, other = port.only(operators.RECURRENT), source.only(operators.RECURRENT)
    if node is None or other is None or (node.op_type == "Loop") == (other.op_type == "Loop"):
        return
    plain = other if node.op_type == "Loop" else node
    gates = _GATES.get(plain.op_type, ())
    for order in itertools.islice(itertools.permutations(range(len(gates))), 1, None):
        weights = {position: constant(value) for position, value in enumerate(plain.inputs[:4])}
        edits = (Edit(plain, inputs={n: _reordered(w, n, order) for n, w in weights.items() if w is not None}),)
        if plain is node:
            yield Difference(_gate_hint(gates, np.argsort(order).tolist()), node, "weights", port_edits=edits)
        else:
            yield Difference(_gate_hint(gates, list(order)), node, "weights", source_edits=edits)


def _outline(region: Region) -> list[str]:
    """List the layers that have weights. One that is folded into another has other weights, though it may be right."""
    outline = ["product" for node in region.steps if node.op_type in operators.MIXING - operators.RECURRENT]
    outline += [node.op_type for node in region.steps if node.op_type in operators.RECURRENT | {"BatchNormalization"}]
    return outline


def _matters(role: str, slot: Slot) -> bool:
    return role in _NEUTRAL and bool((slot.read() != _NEUTRAL[role]).any())


def _compared(role: str, slot: Slot, source_slots: dict[str, Slot], index: WeightIndex) -> Iterator[Difference]:
    got, wanted = slot.read(), source_slots[role].read()
    if got.size != wanted.size:
        hint = f"its {role} has the shape {got.shape} here, and {wanted.shape} in the source"
        yield Difference(hint, slot.node, "weights")
    elif distance(got.ravel(), wanted.ravel()) > index.tolerance:
        hint = _relation(role, slot, source_slots, index)
        yield Difference(hint, slot.node, "weights", (slot.write(wanted),), subject=role)


def _relation(role: str, slot: Slot, source_slots: dict[str, Slot], index: WeightIndex) -> str:
    """Say how a weight came to differ from the source's."""
    got = slot.read()
    wanted = source_slots[role].read().reshape(got.shape)
    if distance(np.sort(got, axis=None), np.sort(wanted, axis=None)) <= index.tolerance:
        return _rearrangement(slot, got, wanted, index.tolerance)
    for other_role, other in source_slots.items():
        if distance(got.ravel(), other.read().ravel()) <= index.tolerance:
            return f"{{}} swapped: the {role} holds the source's {other_role}"
    if holders := index.holders(got):
        return f"{{}} from another layer: the source's {label_of(holders[0])} has those values"
    if gate_hint := _gate_order(slot, got, wanted, index.tolerance):
        return gate_hint
    factor = float(np.vdot(got, wanted) / (np.vdot(wanted, wanted) or np.inf))
    if factor and got.size > 1 and np.ptp(got) and distance(got, factor * wanted) <= index.tolerance:
        return f"{{}} {operators.as_written(factor)} times the source's"
    if got.size > 2 and np.ptp(got) and distance(got - got.mean(), wanted - wanted.mean()) <= index.tolerance:
        return f"{{}} off by {operators.as_written(got.mean() - wanted.mean())} in every element"
    return NEVER_LOADED


def _rearrangement(slot: Slot, got: Array, wanted: Array, tolerance: float) -> str:
    if gate_hint := _gate_order(slot, got, wanted, tolerance):
        return gate_hint
    is_convolution = slot.node.op_type in operators.CONVOLUTIONS
    if is_convolution and distance(np.flip(got, tuple(range(2, got.ndim))), wanted) <= tolerance:
        return "{} flipped along the kernel's axes"
    for layout in layouts_between(wanted.shape, wanted.shape):
        if layout.only_moves_axes and distance(layout(wanted), got) <= tolerance:
            swaps_kernel = is_convolution and layout.order[:-2] == tuple(range(len(layout.order) - 2)) and got.ndim > 3
            swaps_kernel = swaps_kernel and min(got.shape[-2:]) > 1
            return "{} transposed in height and width" if swaps_kernel else "{} transposed"
    if _is_reshaped(got, wanted, tolerance):
        return "{} reshaped, and not transposed"
    matrix = got.ndim == 2 and slot.node.op_type in operators.PRODUCTS
    if matrix and distance(np.sort(got, axis=0), np.sort(wanted, axis=0)) <= tolerance:
        return "{} permuted along the input features, as for another flatten order"
    return "{} permuted: the values are the source's, in another order"


def _is_reshaped(got: Array, wanted: Array, tolerance: float) -> bool:
    """Tell whether the elements lie in the order of another framework's axes."""
    pairs = [(got, wanted), (got.T, wanted.T)] if got.ndim == 2 else [(got, wanted)]
    for theirs, ours in pairs:
        for first, second in ((theirs, ours), (ours, theirs)):
            orders = itertools.permutations(range(len(squeezed(second.shape))))
            if any(distance(second.squeeze().transpose(order).ravel(), first.ravel()) <= tolerance for order in orders):
                return True
    if got.ndim != 4:
        return False
    # In Keras, a kernel is stored as (height, width, in, out).
    return distance(got.transpose(2, 3, 1, 0).ravel(), wanted.ravel()) <= tolerance


def _gate_order(slot: Slot, got: Array, wanted: Array, tolerance: float) -> str | None:
    gates = _GATES.get(slot.node.op_type, ())
    for order in itertools.permutations(range(len(gates))) if gates else ():
        if distance(_blocks_in(wanted, order, _halves(slot.node, slot.position)), got) <= tolerance:
            return _gate_hint(gates, list(order))
    return None


def _gate_hint(gates: tuple[str, ...], order: list[int]) -> str:
    moved = [f"the {gates[own]} gate has the {gates[held]} gate's" for own, held in enumerate(order) if own != held]
    return f"its weights are permuted, as the gate order differs from the source's: {', and '.join(moved)}"


def _halves(node: Node, position: int) -> int:
    return 2 if position == 3 and attribute(node, "linear_before_reset", 0) else 1


def _reordered(stored: Array, position: int, order: tuple[int, ...]) -> Array:
    return _blocks_in(stored, order, 2 if position == 3 else 1)


def _blocks_in(array: Array, order: tuple[int, ...], halves: int) -> Array:
    return array.reshape(len(array), halves, len(order), -1)[:, :, list(order)].reshape(array.shape)


def label_of(node: Node) -> str:
    """Name the layer that a node belongs to."""
    origin = origin_of(node)
    return f"'{origin.module}'" if origin.module else f"{node.op_type} '{node.name}'"
