"""Reading a state_dict, and loading it into a module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from convcheck.errors import UsageError, brief, listing
from convcheck.files import require_readable

from .sniffing import sniff
from .unpickling import load_pickle

StateDict = dict[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_weights(path: Path, trust_code: bool) -> StateDict:
    require_readable(path, "--weights")
    form = sniff(path) if path.is_file() else None
    if form == "safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Download it again.") from error
    if form == "damaged zip":
        raise UsageError(f"{path} is cut short or damaged. Save or download it again.")
    found = find_state_dict(load_pickle(path, trust_code)) if form in ("pickle", "legacy pickle") else None
    if found is None:
        raise UsageError(f"--weights {path} holds no state_dict. Give a safetensors file, or one from torch.save.")
    return found


def find_state_dict(loaded: Any) -> StateDict | None:
    if isinstance(loaded, nn.Module):
        return loaded.state_dict()
    if not isinstance(loaded, Mapping) or not loaded:
        return None
    if all(isinstance(value, torch.Tensor) for value in loaded.values()):
        return dict(loaded)
    inner = {key: found for key, value in loaded.items() if (found := find_state_dict(value)) is not None}
    usual = [inner[key] for key in _USUAL_KEYS if key in inner]
    if not usual and len(inner) > 1:
        raise UsageError(f"the checkpoint holds several state_dicts ({listing(map(str, inner))}). Save one alone.")
    return next(iter(usual or inner.values()), None)


def apply_weights(module: nn.Module, weights: StateDict, path: Path) -> None:
    """Every weight must have its place: a model that keeps random ones is another model."""
    wanted = module.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights) and not weights.keys() & wanted.keys():
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    # safetensors stores tied weights once, and older checkpoints lack BatchNorm's counter.
    given = {id(wanted[name]) for name in weights.keys() & wanted.keys()}
    faults = {
        "it lacks": [n for n in wanted if id(wanted[n]) not in given and not n.endswith("num_batches_tracked")],
        "the model has no": [name for name in weights if name not in wanted],
        "shapes differ in": [
            f"{name} ({tuple(tensor.shape)}, not {tuple(wanted[name].shape)})"
            for name, tensor in weights.items()
            if name in wanted and not nn.parameter.is_lazy(wanted[name]) and tensor.shape != wanted[name].shape
        ],
    }
    if found := [f"{what} {listing(names, 3)}" for what, names in faults.items() if names]:
        raise UsageError(f"--weights {path} does not fit the model: {'; '.join(found)}. Give this model's weights.")
    module.load_state_dict(weights, strict=False)
