"""The window of a convolution or a pool. A Pad in front of it counts as its padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.diagnose import operators
from convcheck.diagnose.differences import Difference, here_and_there
from convcheck.diagnose.region import Edit, Region
from convcheck.graph.model import Node, attribute, constant, reads, spec_of

_ATTRIBUTES = {"stride": "strides", "dilation": "dilations", "kernel size": "kernel_shape"}
_POOLS = {"MaxPool": "the maximum", "AveragePool": "the average"}
_Ends = tuple[int, int]


@dataclass(frozen=True)
class Window:
    node: Node
    pad: Node | None
    rank: int
    axes: tuple[int, ...]
    """The spatial axes that count. Keras adds one of size 1 to a one-dimensional layer."""
    sizes: dict[str, tuple[int, ...]]
    padding: tuple[_Ends, ...]
    filling: str

    def settings(self) -> dict[str, object]:
        settings: dict[str, object] = {name: _shortest(sizes) for name, sizes in self.sizes.items()}
        settings["padding"] = self.padding[0] if len(self.padding) == 1 else self.padding
        if self.is_padded:
            settings["padding mode"] = self.filling
        if self.node.op_type in _POOLS:
            settings |= {"pooling": _POOLS[self.node.op_type], "ceil_mode": bool(attribute(self.node, "ceil_mode", 0))}
        return settings

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.padding))

    def on_all_axes(self, values: Sequence[int], others: int) -> list[int]:
        given = dict(zip(self.axes, values, strict=True))
        return [given.get(axis, others) for axis in range(self.rank)]

    def padded_like(self, other: "Window") -> tuple[Edit, ...]:
        """Move all padding into the node itself, with the other window's amounts."""
        before, after = (self.on_all_axes(ends, 0) for ends in zip(*other.padding, strict=True))
        attributes: dict[str, object] = {"pads": [max(size, 0) for size in before + after], "auto_pad": None}
        if self.node.op_type == "ConvTranspose":
            attributes |= {"output_padding": [max(-size, 0) for size in after], "output_shape": None}
        if self.node.op_type == other.node.op_type == "AveragePool":
            attributes["count_include_pad"] = int(other.filling != "left out")
        edits = [Edit(self.node, attributes)]
        if self.pad is not None and (amounts := constant(self.pad.inputs[1])) is not None:
            edits.append(Edit(self.pad, inputs={1: np.zeros_like(amounts)}))
        return tuple(edits)


def window_of(region: Region) -> Window | None:
    node = region.only(operators.CONVOLUTIONS | operators.POOLS)
    shape = None if node is None else spec_of(reads(node)[0]).fixed_shape
    if node is None or shape is None:
        return None
    rank = len(shape) - 2
    kernel = attribute(node, "kernel_shape") or (spec_of(reads(node)[1]).fixed_shape or ())[2:]
    sizes = {name: attribute(node, key) or (1,) * rank for name, key in _ATTRIBUTES.items()} | {"kernel size": kernel}
    pad = region.network.behind_views(reads(node)[0]).producer()
    if pad is not None and (pad.op_type != "Pad" or pad not in region.steps or len(pad.inputs) < 2):
        pad = None
    axes = tuple(axis for axis in range(rank) if shape[2 + axis] > 1 or kernel[axis] > 1) or tuple(range(rank))
    own = _own_padding(node, shape[2:], sizes)
    explicit = _explicit_padding(pad, node, len(axes))
    padding = tuple((own[axis][0] + more[0], own[axis][1] + more[1]) for axis, more in zip(axes, explicit, strict=True))
    sizes = {name: tuple(values[axis] for axis in axes) for name, values in sizes.items()}
    return Window(node, pad, rank, axes, sizes, padding, _filling(node, pad))


def window_differences(port: Region, source: Region) -> Iterator[Difference]:
    theirs, ours = window_of(port), window_of(source)
    if theirs is None or ours is None or len(theirs.axes) != len(ours.axes) or port.family != source.family:
        return
    node = theirs.node
    here, there = theirs.settings(), ours.settings()

    def difference(name: str, *edits: Edit, at: Node = node) -> Difference:
        return Difference(here_and_there(name, here[name], there[name]), at, port_edits=edits)

    for name, key in _ATTRIBUTES.items():
        if here[name] != there[name]:
            yield difference(name, Edit(node, {key: theirs.on_all_axes(ours.sizes[name], 1)}))
    if theirs.padding != ours.padding:
        hint = f"{here_and_there('padding', here['padding'], there['padding'])}, as (before, after) on each axis"
        yield Difference(hint, theirs.pad or node, port_edits=theirs.padded_like(ours))
    elif theirs.is_padded and theirs.filling != ours.filling and node.op_type == ours.node.op_type:
        hint = here_and_there("the padding", theirs.filling, ours.filling)
        if node.op_type == "AveragePool":
            hint += " (count_include_pad)"
        if ours.pad is None:
            yield Difference(hint, theirs.pad or node, port_edits=theirs.padded_like(ours))
        elif theirs.pad is None:
            yield Difference(hint, node, source_edits=ours.padded_like(theirs))
        else:
            edit = Edit(theirs.pad, {"mode": attribute(ours.pad, "mode", "constant")})
            yield Difference(hint, theirs.pad, port_edits=(edit,))
    if node.op_type in _POOLS:
        if here["pooling"] != there["pooling"]:
            counts = attribute(ours.node, "count_include_pad")
            attributes = {"count_include_pad": counts, "storage_order": None}
            yield difference("pooling", Edit(node, attributes, operator=ours.node.op_type))
        if here["ceil_mode"] != there["ceil_mode"]:
            yield difference("ceil_mode", Edit(node, {"ceil_mode": attribute(ours.node, "ceil_mode", 0)}))


def _own_padding(node: Node, lengths: Sequence[int], sizes: dict[str, Sequence[int]]) -> list[_Ends]:
    rank = len(lengths)
    pads = attribute(node, "pads") or (0,) * (2 * rank)
    ends = list(zip(pads[:rank], pads[rank:], strict=True))
    mode = attribute(node, "auto_pad", "NOTSET")
    for axis in range(rank) if mode.startswith("SAME") else ():
        stride = sizes["stride"][axis]
        span = (sizes["kernel size"][axis] - 1) * sizes["dilation"][axis] + 1
        covered = (math.ceil(lengths[axis] / stride) - 1) * stride + span
        total = max(span - stride if node.op_type == "ConvTranspose" else covered - lengths[axis], 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        ends[axis] = (before, total - before)
    grown = attribute(node, "output_padding") or (0,) * rank
    return [(before, after - more) for (before, after), more in zip(ends, grown, strict=True)]


def _explicit_padding(pad: Node | None, node: Node, count: int) -> list[_Ends]:
    """Get what a Pad adds to the last `count` spatial axes. It is channels-last if a Transpose follows it."""
    amounts = None if pad is None else constant(pad.inputs[1])
    if pad is None or amounts is None:
        return [(0, 0)] * count
    ends = [(int(before), int(after)) for before, after in amounts.reshape(2, -1).T]
    value = reads(node)[0]
    while (view := value.producer()) is not None and view is not pad:
        if view.op_type == "Transpose":
            ends.pop()
        value = reads(view)[0]
    return ([(0, 0)] * count + ends)[-count:]


def _filling(node: Node, pad: Node | None) -> str:
    if pad is None:
        is_left_out = node.op_type in _POOLS and not attribute(node, "count_include_pad", 0)
        return "left out" if is_left_out else "zeros"
    mode = attribute(pad, "mode", "constant")
    if mode != "constant":
        return {"reflect": "reflected", "edge": "replicated", "wrap": "circular"}[mode]
    scalar = operators.scalar_of(pad)
    if scalar is None or scalar[1] == 0:
        return "zeros"
    return "left out" if scalar[1] < -1e4 and node.op_type == "MaxPool" else f"filled with {scalar[1]}"


def _shortest(sizes: tuple[int, ...]) -> object:
    return sizes[0] if len(set(sizes)) == 1 else sizes
