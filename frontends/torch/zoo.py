"""Building the model that `torchvision:NAME` names, without downloading anything."""

import contextlib
import inspect
from typing import Any

import torch
import torchvision
from torch import nn

from convcheck.errors import UsageError, suggestion

from .weights import StateDict


def build_architecture(name: str, weights: StateDict | None) -> nn.Module:
    """Build the model with seeded weights. `weights` only set the number of classes, and are not loaded."""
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
        last_weight = next(key for key in reversed(module.state_dict()) if key.endswith("weight"))
        if weights is None:
            _make_responsive(module)
        elif name in torchvision.models.list_models(torchvision.models):  # an image classifier
            classes = next((len(tensor) for key, tensor in weights.items() if key.endswith(last_weight)), None)
            if classes not in (None, len(module.state_dict()[last_weight])):  # It was fine-tuned for other classes.
                module = builder(**options, num_classes=classes)
    return module.eval()


@torch.no_grad()
def _make_responsive(module: nn.Module) -> None:
    """Adjust an untrained model so that its outputs respond to its inputs and to every layer.

    As initialized, many networks give outputs near zero, or have whole branches that add nothing to them.
    """
    for name, parameter in module.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.5)
        elif parameter.dim() > 1 and not parameter.any():
            parameter.normal_(std=0.02)
    module.eval()
    # Take BatchNorm's running statistics from one random batch.
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.momentum = None
        layer.train()
    if norms:
        with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # Not every model takes a batch of images.
            module(torch.randn(4, 3, 224, 224))
