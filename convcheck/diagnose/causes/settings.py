"""Reading a layer's settings, such as its padding and its epsilon, and holding them against another layer's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.diagnose import operators
from convcheck.diagnose.causes.windows import window_differences, window_of
from convcheck.diagnose.differences import Difference, here_and_there
from convcheck.diagnose.region import Edit, Region
from convcheck.graph.model import Node, attribute, constant, reads, schema_of, spec_of

_USUAL_EPSILONS = (1e-5, 1e-3, 1e-6, 1e-12, 1e-4, 1e-8, 1e-7, 1.001e-5, 2e-5, 1e-2, 0.0)
_RESIZE_DEFAULTS = {
    "mode": "nearest",
    "coordinate_transformation_mode": "half_pixel",
    "nearest_mode": "round_prefer_floor",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "antialias": 0,
}
_REPEATING = _RESIZE_DEFAULTS | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_OWN_ATTRIBUTES = {
    "LSTM": ("direction", "activations", "clip"),
    "GRU": ("direction", "activations", "clip", "linear_before_reset"),
    "RNN": ("direction", "activations", "clip"),
    "DepthToSpace": ("mode", "blocksize"),
    "LRN": ("alpha", "beta", "bias", "size"),
    "GridSample": ("mode", "padding_mode", "align_corners"),
    "LpNormalization": ("p",),
    "CumSum": ("exclusive", "reverse"),
    "Trilu": ("upper",),
    "Pad": ("mode",),
}
_STATISTICS = {
    "ReduceMean": "the mean",
    "GlobalAveragePool": "the mean",
    "ReduceMax": "the maximum",
    "GlobalMaxPool": "the maximum",
    "ReduceMin": "the minimum",
    "ReduceSum": "the sum",
}
_BIASED, _UNBIASED = "divided by n", "unbiased (divided by n - 1)"
_GLOBAL_POOLS = {"the mean": "GlobalAveragePool", "the maximum": "GlobalMaxPool"}


@dataclass(frozen=True)
class _Epsilon:
    node: Node
    value: float
    position: int | None = None
    """Its place among the inputs, if the normalization is spelt out."""

    def set_to(self, value: float) -> Edit:
        if self.position is None:
            return Edit(self.node, {"epsilon": value})
        return Edit(self.node, inputs={self.position: np.array(value, np.float32)})


def settings_of(region: Region) -> dict[str, object]:
    """List what can be read of a layer's settings, for a report."""
    settings: dict[str, object] = {}
    if window := window_of(region):
        settings |= window.settings()
    if epsilon := _epsilon_of(region):
        settings["epsilon"] = epsilon.value
    if resize := _resize_of(region):
        settings["interpolation"] = _name_of_resize(resize)
    return settings


def setting_differences(port: Region, source: Region) -> Iterator[Difference]:
    """Compare the settings that both layers state."""
    yield from window_differences(port, source)
    theirs, ours = _epsilon_of(port), _epsilon_of(source)
    if theirs and ours and theirs.value != ours.value:
        hint = here_and_there("epsilon", theirs.value, ours.value)
        yield Difference(hint, theirs.node, port_edits=(theirs.set_to(ours.value),))
    yield from _resize_differences(port, source)
    yield from _statistic_differences(port, source)
    for op_type, names in _OWN_ATTRIBUTES.items():
        node, other = port.only([op_type]), source.only([op_type])
        for name in names if node and other else ():
            assert node is not None and other is not None
            value, wanted = _value_of(port, node, name), _value_of(source, other, name)
            if value != wanted:
                edit = Edit(node, {name: wanted})
                yield Difference(here_and_there(name, value, wanted), node, port_edits=(edit,), is_evident=False)


def setting_guesses(port: Region, source: Region) -> Iterator[Difference]:
    """List other values for the settings that cannot be compared directly. Only a proof makes one of them a hint."""
    theirs, ours = _epsilon_of(port), _epsilon_of(source)
    for value in _USUAL_EPSILONS:
        if theirs and not ours:
            hint = here_and_there("epsilon", theirs.value, value)
            yield Difference(hint, theirs.node, port_edits=(theirs.set_to(value),))
        elif ours and not theirs:
            hint = here_and_there("the epsilon that is folded into its weights", value, ours.value)
            yield Difference(hint, port.steps[0], source_edits=(ours.set_to(value),))
    if port.family == source.family == "normalization":
        hint = here_and_there("the variance", "{}", "{}")
        if edits := _without_bessel(port):
            yield Difference(hint.format(_UNBIASED, _BIASED), edits[0].node, port_edits=edits)
        if edits := _without_bessel(source):
            yield Difference(hint.format(_BIASED, _UNBIASED), port.steps[0], source_edits=edits)
    if node := port.only(operators.SOFTMAXES):
        rank = len(spec_of(node.outputs[0]).shape or ())
        axis = attribute(node, "axis", -1) % max(rank, 1)
        for other in reversed(range(rank)):
            hint = f"the softmax is over axis {axis} here, and over what is axis {other} here in the source"
            yield Difference(hint, node, port_edits=(Edit(node, {"axis": other}),))
        if (other_node := source.only(operators.SOFTMAXES)) and other_node.op_type != node.op_type:
            hint = here_and_there("the operation", node.op_type, other_node.op_type)
            yield Difference(hint, node, port_edits=(Edit(node, operator=other_node.op_type),))


def _without_bessel(region: Region) -> tuple[Edit, ...]:
    """Remove the scalings from a normalization that is written out. They are those of its variance."""
    scalars = {node: operators.scalar_of(node) for node in region.steps if operators.is_scaling(node)}
    return tuple(Edit(node, inputs={scalar[0]: np.ones((), np.float32)}) for node, scalar in scalars.items() if scalar)


def _epsilon_of(region: Region) -> _Epsilon | None:
    if node := region.only(operators.NORMALIZATIONS):
        return _Epsilon(node, operators.as_written(attribute(node, "epsilon", 1e-5)))
    found = []
    for node in region.steps:
        scalar = operators.scalar_of(node)
        neighbours = [user for view in region.network.views_of(node.outputs[0]) for user in view.consumers()]
        neighbours += filter(None, (region.network.behind_views(value).producer() for value in reads(node)))
        if node.op_type == "Add" and scalar and any(other.op_type in ("Sqrt", "Pow") for other in neighbours):
            found.append(_Epsilon(node, operators.as_written(scalar[1]), scalar[0]))
    return found[0] if len(found) == 1 else None


def _resize_of(region: Region) -> dict[str, Any] | None:
    if node := region.only(["Resize"]):
        return {name: attribute(node, name, default) for name, default in _RESIZE_DEFAULTS.items()}
    return _REPEATING if region.steps and all(node.op_type == "Tile" for node in region.steps) else None


def _name_of_resize(settings: dict[str, Any]) -> str:
    coordinates = settings["coordinate_transformation_mode"].removeprefix("pytorch_")
    if settings["mode"] == "nearest":
        return "nearest" if coordinates == "asymmetric" else f"nearest ({coordinates}, {settings['nearest_mode']})"
    name = "bilinear" if settings["mode"] == "linear" else f"bicubic (a={settings['cubic_coeff_a']})"
    corners = {"align_corners": "align_corners=True", "half_pixel": "align_corners=False"}
    name += f" with {corners.get(coordinates, f'{coordinates} coordinates')}"
    return f"{name} and antialiasing" if settings["antialias"] else name


def _resize_differences(port: Region, source: Region) -> Iterator[Difference]:
    theirs, ours = _resize_of(port), _resize_of(source)
    if theirs is None or ours is None or _name_of_resize(theirs) == _name_of_resize(ours):
        return
    hint = here_and_there("the interpolation", _name_of_resize(theirs), _name_of_resize(ours))
    if node := port.only(["Resize"]):
        yield Difference(hint, node, port_edits=(Edit(node, _stated(port, node, ours)),))
    elif node := source.only(["Resize"]):
        yield Difference(hint, port.steps[0], source_edits=(Edit(node, _stated(source, node, theirs)),))


def _stated(region: Region, node: Node, attributes: dict[str, Any]) -> dict[str, Any]:
    """Keep the attributes that the node's opset has."""
    schema = schema_of(node, region.network.graph)
    return {name: value for name, value in attributes.items() if schema is None or name in schema.attributes}


def _statistic_differences(port: Region, source: Region) -> Iterator[Difference]:
    node, other = port.only(_STATISTICS), source.only(_STATISTICS)
    if node is None or other is None or port.family != "pooling" or source.family != "pooling":
        return
    theirs, ours = _STATISTICS[node.op_type], _STATISTICS[other.op_type]
    if theirs != ours:
        reduction = next(name for name, statistic in _STATISTICS.items() if statistic == ours)
        operator = _GLOBAL_POOLS.get(ours, node.op_type) if node.op_type.startswith("Global") else reduction
        yield Difference(here_and_there("the pooling", theirs, ours), node, port_edits=(Edit(node, operator=operator),))
    axes = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    shape = spec_of(node.inputs[0]).fixed_shape if node.inputs[0] is not None else None
    kept = math.prod(spec_of(other.outputs[0]).fixed_shape or ())
    if axes is not None and axes.size == 1 and shape:
        for axis, size in enumerate(shape):
            if axis != axes.item() % len(shape) and math.prod(shape) == kept * size:
                hint = f"it pools over axis {axes.item()} here, and over what is axis {axis} here in the source"
                yield Difference(hint, node, port_edits=(Edit(node, inputs={1: np.array([axis])}),), is_evident=False)


def _value_of(region: Region, node: Node, name: str) -> Any:
    value = attribute(node, name)
    schema = schema_of(node, region.network.graph)
    if value is None and schema is not None and name in schema.attributes:
        default = schema.attributes[name].default_value
        value = ir.serde.deserialize_attribute(default).value if default.name else None
    return operators.as_written(value) if isinstance(value, float) else value
