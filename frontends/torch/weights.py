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

from . import private
from .formats import detect_format
from .unpickling import load_pickle

StateDict = dict[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_WRAPPER_PREFIXES = ("module.", private.COMPILED_WEIGHT_PREFIX, "model.")


def read_weights(path: Path, trust_code: bool) -> StateDict:
    """Read the file of `--weights`: safetensors, a pickled state_dict, or a checkpoint that holds one."""
    require_readable(path, "--weights")
    form = detect_format(path) if path.is_file() else None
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
    """Find the state_dict in what `torch.load` returned, at any depth of a checkpoint."""
    if isinstance(loaded, nn.Module):
        return loaded.state_dict()
    if not isinstance(loaded, Mapping) or not loaded:
        return None
    if all(isinstance(value, torch.Tensor) for value in loaded.values()):
        return dict(loaded)
    candidates = {}
    for key, value in loaded.items():
        if (state_dict := find_state_dict(value)) is not None:
            candidates[key] = state_dict
    for key in _USUAL_KEYS:
        if key in candidates:
            return candidates[key]
    if len(candidates) > 1:
        raise UsageError(f"the checkpoint holds several state_dicts ({listing(map(str, candidates))}). Save one alone.")
    return next(iter(candidates.values()), None)


def apply_weights(module: nn.Module, weights: StateDict, path: Path) -> None:
    """Load `weights` into `module`. They must match it fully, since a layer left random makes it a different model."""
    expected = module.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights) and not weights.keys() & expected.keys():
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    if mismatches := _mismatches(weights, expected):
        raise UsageError(
            f"--weights {path} does not fit the model: {'; '.join(mismatches)}. Give this model's weights."
        )
    module.load_state_dict(weights, strict=False)


def _mismatches(weights: StateDict, expected: StateDict) -> list[str]:
    """Describe the weights that are missing, unexpected or of the wrong shape."""
    # safetensors stores tied weights once, and older checkpoints lack BatchNorm's counter.
    provided = {id(expected[name]) for name in weights.keys() & expected.keys()}
    missing = [
        name
        for name, tensor in expected.items()
        if id(tensor) not in provided and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in weights if name not in expected]
    wrong_shape = [
        f"{name} ({tuple(tensor.shape)}, not {tuple(expected[name].shape)})"
        for name, tensor in weights.items()
        if name in expected and not nn.parameter.is_lazy(expected[name]) and tensor.shape != expected[name].shape
    ]
    groups = {"it lacks": missing, "the model has no": unexpected, "shapes differ in": wrong_shape}
    return [f"{label} {listing(names, 3)}" for label, names in groups.items() if names]
