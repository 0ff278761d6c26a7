"""A digest of a module, which is the same for a live module and for its pickle."""

import contextlib
import hashlib
import inspect

import torch
from torch import nn

from . import private


def fingerprint(module: nn.Module) -> str:
    """Hash the weights, each layer's class and settings, and the `forward` source of the user's own classes."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_quantized and tensor.layout == torch.strided:
            digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    for name, layer in module.named_modules():
        class_name = private.class_name(layer, type(layer).__name__)
        digest.update(f"{name}:{class_name}({layer.extra_repr()})".encode())
    if isinstance(module, torch.fx.GraphModule):
        digest.update(module.code.encode())
    for layer_class in dict.fromkeys(type(layer) for layer in module.modules()):
        if not layer_class.__module__.startswith(("torch.", "torchvision.")):
            with contextlib.suppress(OSError, TypeError):  # A class defined at a prompt has no source.
                digest.update(inspect.getsource(layer_class.forward).encode())
    return digest.hexdigest()
