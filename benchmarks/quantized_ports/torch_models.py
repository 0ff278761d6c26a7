"""Trained torch models, each with the groups of modules that an exporter fuses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from studied import digits, digits_classifier, photographs, resnet, train_on_digits
from torch import Tensor, nn

from convcheck.tensors import Array


@dataclass(frozen=True)
class Trained:
    module: nn.Module
    calibration: Array
    images: Array
    labels: Array | None
    layers: list[tuple[str, ...]]
    """Each weighted module, followed by the normalization and the activation that go with it."""


def _unit(before: int, after: int, size: int, groups: int = 1, activation: nn.Module | None = None) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation or nn.Identity())


class _Mobile(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(1, 16, 3, activation=nn.ReLU())
        self.expand = _unit(16, 48, 1, activation=nn.ReLU6())
        self.depthwise = _unit(48, 48, 3, groups=48, activation=nn.ReLU6())
        self.project = _unit(48, 16, 1)
        self.last = _unit(16, 32, 3, activation=nn.ReLU())
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = x + self.project(self.depthwise(self.expand(x)))
        x = self.last(nn.functional.max_pool2d(x, 2))
        scores: Tensor = self.head(x.mean((2, 3)))
        return scores


class _Transformer(nn.Module):
    """Each row of the image is a token."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.positions = nn.Parameter(torch.randn(8, width) / 4)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)
        self.up = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU())
        self.down = nn.Linear(2 * width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x.flatten(1, 2)) + self.positions
        weights = (self.query(x) @ self.key(x).transpose(1, 2) / 8).softmax(-1)
        x = self.norm(x + self.mix(weights @ self.value(x)))
        scores: Tensor = self.head((x + self.down(self.up(x))).mean(1))
        return scores


def _on_digits(module: nn.Module, layers: list[tuple[str, ...]]) -> Trained:
    images, labels = digits(held_out=True)
    return Trained(module, digits(held_out=False)[0][:128], images[:64], labels[:64], layers)


def _trained(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return train_on_digits(make(), nn.functional.cross_entropy, to_labels=True)


def _mobile() -> Trained:
    units = ("stem", "expand", "depthwise", "project", "last")
    return _on_digits(_trained(_Mobile), [*((f"{unit}.0", f"{unit}.1", f"{unit}.2") for unit in units), ("head",)])


def _transformer() -> Trained:
    alone = ("embed", "query", "key", "value", "mix", "down", "head")
    return _on_digits(_trained(_Transformer), [*((name,) for name in alone), ("up.0", "up.1")])


def _resnet18() -> Trained:
    crops = np.concatenate(photographs(20))
    blocks = [f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)]
    layers = [(f"{block}.conv1", f"{block}.bn1", f"{block}.relu") for block in blocks]
    return Trained(resnet(18), crops[4:], crops[:4], None, list(layers))


MODELS: dict[str, Callable[[], Trained]] = {
    "digits classifier": lambda: _on_digits(digits_classifier(), [("0", "1", "2"), ("5",), ("8",)]),
    "digits mobile net": _mobile,
    "digits transformer": _transformer,
    "ResNet-18": _resnet18,
}
