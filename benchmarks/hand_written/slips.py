"""The mistakes that are planted in a port, each with the words that its hint must have."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hand_written.networks import Layer, Network

_CONFUSED = {"relu": "leaky", "relu6": "relu", "silu": "gelu", "hardswish": "silu", "elu": "relu", "tanh": "sigmoid"}
_NAMES = {"relu": "ReLU", "relu6": "ReLU6", "silu": "SiLU", "hardswish": "hard swish", "elu": "ELU", "gelu": "GELU"}


@dataclass(frozen=True)
class Slip:
    kind: str
    layers: tuple[Layer, ...]
    """What the port has in the place of the layer `replaces`."""
    replaces: str
    lines: tuple[str, ...]
    """The layers on whose lines it may be reported. A missing layer has no line, so both its neighbours count."""
    hint: str
    """A regular expression."""


def choose(network: Network, count: int, is_torch: bool, random: np.random.Generator) -> list[Slip]:
    """Draw mistakes in different layers. Each kind is as likely as any other."""
    possible = [slip for layer in network.layers for slip in _slips_of(layer, network, is_torch)]
    chosen: list[Slip] = []
    for kind in random.permutation(sorted({slip.kind for slip in possible})):
        taken = {name for slip in chosen for name in (slip.replaces, *slip.lines)}
        free = [slip for slip in possible if slip.kind == kind and taken.isdisjoint((slip.replaces, *slip.lines))]
        if free and len(chosen) < count:
            chosen.append(free[random.integers(len(free))])
    return chosen


def with_slips(layers: Sequence[Layer], slips: Sequence[Slip]) -> list[Layer]:
    replacements = {slip.replaces: slip.layers for slip in slips}
    return [new for layer in layers for new in replacements.get(layer.name, (layer,))]


def _slips_of(layer: Layer, network: Network, is_torch: bool) -> Iterator[Slip]:
    for kind, hint, changes in (*_in_settings(layer, network), *_in_weights(layer, network, is_torch)):
        yield Slip(kind, (layer.with_settings(**changes),), layer.name, (layer.name,), hint)
    readers = [other for other in network.layers if layer.name in other.inputs]
    if layer.kind in ("activation", "sum", "layer_norm") and layer.settings.get("function") != "sigmoid":
        lines = (layer.inputs[0], *(reader.name for reader in readers))
        yield Slip("missing", (dataclasses.replace(layer, kind="nothing", weights=()),), layer.name, lines, "missing")
    if layer.kind == "dense" and not any(reader.kind == "activation" for reader in readers):
        first = dataclasses.replace(layer, name=f"{layer.name}_before", settings={"weights_of": layer.name})
        extra = Layer(layer.name, "activation", (first.name,), network.shapes[layer.name], {"function": "relu"})
        yield Slip("extra", (first, extra), layer.name, (layer.name,), "extra ReLU")
    if layer.kind == "concat":
        swapped = dataclasses.replace(layer, inputs=layer.inputs[::-1])
        yield Slip("operand order", (swapped,), layer.name, (layer.name,), "another order")


def _in_settings(layer: Layer, network: Network) -> Iterator[tuple[str, str, dict[str, object]]]:
    settings = layer.settings
    kinds = {other.kind for other in network.layers}
    if layer.kind.endswith("norm"):
        yield "epsilon", r"epsilon is 1e-05 here, and 0\.001", {"epsilon": 1e-5}
    if layer.kind == "conv" and settings["stride"] == 2 and settings["kernel"] % 2 and settings["kernel"] > 1:
        yield "padding", "padding is", {"is_symmetric": True}
    if layer.kind == "conv" and layer.inputs == ("x",) and settings["stride"] == 2 and "global_pool" in kinds:
        yield "stride", "stride is 1 here, and 2", {"stride": 1}
    if layer.kind == "activation":
        function = settings["function"]
        if function == "leaky":
            yield "slope", r"slope is 0\.01 here, and 0\.3", {"slope": 0.01}
        elif function == "gelu":
            yield "GELU form", "GELU is the tanh approximation here", {"function": "gelu_tanh"}
        elif function in _CONFUSED:
            hint = f"here, and {_NAMES.get(function, function)}"
            yield "activation", hint, {"function": _CONFUSED[function], "slope": 0.1}
    if layer.kind == "upsample":
        other = "nearest" if settings["mode"] == "bilinear" else "bilinear"
        yield "interpolation", f"interpolation is {other}", {"mode": other}
    if layer.kind in ("pool", "global_pool"):
        yield "pooling", "pooling is the", {"statistic": "average" if settings["statistic"] == "max" else "max"}
    if layer.kind == "scores":
        yield "attention scale", r"scale is 0\.25 here, and 0\.5", {"scale": settings["scale"] / 2}
    if layer.kind == "softmax" and len(layer.input_shape) > 1:
        yield "softmax axis", "softmax is over axis", {"axis": -2}


def _in_weights(layer: Layer, network: Network, is_torch: bool) -> Iterator[tuple[str, str, dict[str, object]]]:
    if not layer.weights:
        return
    yield "never loaded", "never loaded", {"loading": "none"}
    first = layer.weights[0]
    if layer.kind in ("dense", "conv") and first[0] == first[1] > 1 and len(first) != 3:
        yield "transposed", "transposed", {"loading": "transposed"}
    if layer.kind == "dense" and is_torch and any(_is_flatten_before(other, layer) for other in network.layers):
        yield "flatten order", "flatten order", {"loading": "other flatten"}
    if layer.kind == "recurrent":
        yield "gate order", "gate order", {"loading": "gates"}
    if layer.kind == "batch_norm":
        yield "swapped roles", "swapped", {"loading": "swapped"}
    twins = [other for other in network.layers if other.weights == layer.weights and other.kind == layer.kind]
    for twin in [other for other in twins if other is not layer and layer.kind in ("dense", "conv")][:1]:
        yield "another layer", "another layer", {"weights_of": twin.name}


def _is_flatten_before(other: Layer, layer: Layer) -> bool:
    return other.kind == "flatten" and layer.inputs == (other.name,)
