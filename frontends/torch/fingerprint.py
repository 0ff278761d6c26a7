"""A digest of a module: the same for a live module and for its pickle."""

import contextlib
import hashlib
import inspect

import torch
from torch import nn


def fingerprint(module: nn.Module) -> str:
    """Of its weights, its layers with their settings, and the code of those that are not a framework's own."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_quantized and tensor.layout == torch.strided:
            digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    for name, layer in module.named_modules():
        kind = getattr(layer, "original_name", type(layer).__name__)
        digest.update(f"{name}:{kind}({layer.extra_repr()})".encode())
    if isinstance(module, torch.fx.GraphModule):
        digest.update(module.code.encode())
    for kind in dict.fromkeys(type(layer) for layer in module.modules()):
        if not kind.__module__.startswith(("torch.", "torchvision.")):
            with contextlib.suppress(OSError, TypeError):  # A class typed at a prompt has no source.
                digest.update(inspect.getsource(kind.forward).encode())
    return digest.hexdigest()
