"""`torchvision:NAME`. Nothing is downloaded."""

import contextlib
import inspect
from typing import Any

import torch
import torchvision
from torch import nn

from convcheck.errors import UsageError, suggestion

from .weights import StateDict


def build_architecture(name: str, weights: StateDict | None) -> nn.Module:
    names = torchvision.models.list_models()
    if name.lower() not in names:
        remedy = suggestion(name, names) or " torchvision.models.list_models() has the names."
        raise UsageError(f"torchvision has no model '{name}'.{remedy}")
    builder = torchvision.models.get_model_builder(name)
    options: dict[str, Any] = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module: nn.Module = builder(**options)
        last = next(name for name in reversed(module.state_dict()) if name.endswith("weight"))
        if weights is None:
            _enliven(module)
        elif name in torchvision.models.list_models(torchvision.models):
            classes = next((len(tensor) for key, tensor in weights.items() if key.endswith(last)), None)
            if classes not in (None, len(module.state_dict()[last])):  # a fine-tuned classifier
                module = builder(**options, num_classes=classes)
    return module.eval()


@torch.no_grad()
def _enliven(module: nn.Module) -> None:
    """As initialized, many networks give outputs near zero, or ones to which whole branches add nothing."""
    for name, parameter in module.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.5)
        elif parameter.dim() > 1 and not parameter.any():
            parameter.normal_(std=0.02)
    module.eval()
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.momentum = None
        layer.train()
    if norms:
        with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # It takes no batch of images.
            module(torch.randn(4, 3, 224, 224))
