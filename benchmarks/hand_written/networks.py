"""The architectures, as lists of layers that either framework can be written from. Shapes are channels-last."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convcheck.tensors import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    inputs: tuple[str, ...]
    input_shape: Shape
    settings: dict[str, Any] = field(default_factory=dict)
    weights: tuple[Shape, ...] = ()
    """Their shapes in Keras."""

    def with_settings(self, **changes: Any) -> "Layer":
        return dataclasses.replace(self, settings=self.settings | changes)


class Network:
    """Each method adds a layer, and returns its name."""

    def __init__(self, shape: Shape, is_tokens: bool = False) -> None:
        self.input_shape = shape
        self.is_tokens = is_tokens
        self.layers: list[Layer] = []
        self.shapes = {"x": shape}

    def add(self, kind: str, *inputs: str, shape: Shape = (), weights: tuple[Shape, ...] = (), **settings: Any) -> str:
        name = f"t{len(self.layers)}"
        self.layers.append(Layer(name, kind, inputs, self.shapes[inputs[0]], settings, weights))
        self.shapes[name] = shape or self.shapes[inputs[0]]
        return name

    def conv(self, x: str, width: int, kernel: int = 3, stride: int = 1, depthwise: bool = False) -> str:
        *sides, channels = self.shapes[x]
        shape = (*(math.ceil(side / stride) for side in sides), width)
        weights = ((*(kernel for _ in sides), channels, 1 if depthwise else width), (width,))
        return self.add("conv", x, shape=shape, weights=weights, kernel=kernel, stride=stride, depthwise=depthwise)

    def dense(self, x: str, width: int) -> str:
        *rows, features = self.shapes[x]
        return self.add("dense", x, shape=(*rows, width), weights=((features, width), (width,)))

    def batch_norm(self, x: str) -> str:
        return self.add("batch_norm", x, weights=(self.shapes[x][-1:],) * 4, epsilon=1e-3)

    def layer_norm(self, x: str) -> str:
        return self.add("layer_norm", x, weights=(self.shapes[x][-1:],) * 2, epsilon=1e-3)

    def activation(self, x: str, function: str = "relu") -> str:
        return self.add("activation", x, function=function, slope=0.3)

    def pool(self, x: str, statistic: str = "max") -> str:
        height, width, channels = self.shapes[x]
        return self.add("pool", x, shape=(height // 2, width // 2, channels), statistic=statistic)

    def global_pool(self, x: str) -> str:
        return self.add("global_pool", x, shape=self.shapes[x][-1:], statistic="mean")

    def upsample(self, x: str, mode: str) -> str:
        height, width, channels = self.shapes[x]
        return self.add("upsample", x, shape=(2 * height, 2 * width, channels), mode=mode)

    def concat(self, first: str, second: str) -> str:
        shape = (*self.shapes[first][:-1], self.shapes[first][-1] + self.shapes[second][-1])
        return self.add("concat", first, second, shape=shape)

    def recurrent(self, x: str, cell: str, width: int) -> str:
        steps, features = self.shapes[x]
        columns = width * (4 if cell == "LSTM" else 3)
        weights = ((features, columns), (width, columns), (columns,) if cell == "LSTM" else (2, columns))
        return self.add("recurrent", x, shape=(steps, width), weights=weights, cell=cell)

    def attention(self, x: str, heads: int) -> str:
        query, key, value = (self.dense(x, self.shapes[x][-1]) for _ in range(3))
        scale = (self.shapes[x][-1] // heads) ** -0.5
        scores = self.add("scores", query, key, heads=heads, scale=scale)
        return self.dense(self.add("attend", self.add("softmax", scores), value, heads=heads), self.shapes[x][-1])

    def random_weights(self, random: np.random.Generator) -> dict[str, Array]:
        weights = {}
        for layer in self.layers:
            for number, shape in enumerate(layer.weights):
                is_factor = layer.kind.endswith("norm") and number in (0, 3)
                fan_in = math.prod(shape[:2] if layer.settings.get("depthwise") else shape[:-1])
                deviation = 0.2 if len(shape) == 1 or number == 2 else math.sqrt(1.5 / fan_in)
                values = random.uniform(0.5, 1.5, shape) if is_factor else random.normal(0, deviation, shape)
                weights[f"{layer.name}_{number}"] = values.astype(np.float32)
        return weights


def classifier() -> Network:
    net = Network((16, 16, 3))
    x = net.activation(net.conv("x", 8))
    x = net.activation(net.batch_norm(net.conv(x, 8, stride=2)), "leaky")
    x = net.pool(net.activation(net.conv(x, 8)))
    x = net.add("flatten", x, shape=(math.prod(net.shapes[x]),))
    x = net.activation(net.dense(x, 16))
    x = net.activation(net.dense(x, 16), "tanh")
    net.add("softmax", net.dense(x, 5))
    return net


def resnet() -> Network:
    net = Network((16, 16, 3))
    x = net.activation(net.batch_norm(net.conv("x", 8, 5, stride=2)))
    for width, stride in ((8, 1), (12, 2), (12, 1)):
        y = net.activation(net.batch_norm(net.conv(x, width, stride=stride)))
        y = net.batch_norm(net.conv(y, width))
        shortcut = x if stride == 1 else net.batch_norm(net.conv(x, width, 1, stride))
        x = net.activation(net.add("sum", y, shortcut))
    net.dense(net.global_pool(x), 6)
    return net


def mobilenet() -> Network:
    net = Network((12, 12, 3))
    x = net.activation(net.batch_norm(net.conv("x", 8, stride=2)), "hardswish")
    for function in ("relu6", "silu"):
        y = net.activation(net.batch_norm(net.conv(x, 16, 1)), function)
        y = net.activation(net.batch_norm(net.conv(y, 16, depthwise=True)), function)
        gate = net.activation(net.dense(net.activation(net.dense(net.global_pool(y), 4)), 16), "sigmoid")
        x = net.add("sum", net.batch_norm(net.conv(net.add("gate", y, gate), 8, 1)), x)
    net.dense(net.global_pool(x), 6)
    return net


def unet() -> Network:
    net = Network((16, 16, 2))
    first = net.activation(net.conv("x", 6), "leaky")
    second = net.activation(net.conv(net.pool(first), 8), "leaky")
    x = net.activation(net.batch_norm(net.conv(net.pool(second, "average"), 8)), "elu")
    x = net.activation(net.conv(net.concat(net.upsample(x, "bilinear"), second), 6))
    x = net.activation(net.conv(net.concat(net.upsample(x, "nearest"), first), 6))
    net.activation(net.conv(x, 2, 1), "sigmoid")
    return net


def transformer() -> Network:
    net = Network((10,), is_tokens=True)
    x = net.add("embedding", "x", shape=(10, 16), weights=((40, 16),))
    for _ in range(2):
        x = net.add("sum", net.attention(net.layer_norm(x), 4), x)
        x = net.add("sum", net.dense(net.activation(net.dense(net.layer_norm(x), 32), "gelu"), 16), x)
    net.dense(net.global_pool(net.layer_norm(x)), 4)
    return net


def speech() -> Network:
    net = Network((20, 6))
    x = net.activation(net.batch_norm(net.conv("x", 8, 4, stride=2)), "gelu")
    x = net.recurrent(net.recurrent(x, "LSTM", 7), "GRU", 9)
    x = net.activation(net.dense(net.layer_norm(x), 9), "silu")
    net.add("softmax", net.dense(x, 5))
    return net


NETWORKS: tuple[Callable[[], Network], ...] = (classifier, resnet, mobilenet, unet, transformer, speech)
