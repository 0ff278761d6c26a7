"""Loading a pickle without running code from it."""

import importlib
import pickle
import pickletools
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convcheck.errors import UsageError, brief, listing

from .sniffing import sniff

# Layers whose constructors only make tensors. The loader can call whatever it is allowed to name.
_LAYER_PACKAGES = (
    "torch.nn.modules.",
    "torch.nn.parallel.data_parallel",
    "torchvision.models.",
    "torchvision.ops.",
    "torchvision.transforms.",
)
# Plain classes and pure functions that those layers hold as attributes.
_ATTRIBUTES = frozenset(
    {
        "functools.partial",
        "torch._C._nn.gelu",
        *(f"torch.nn.functional.{name}" for name in ("relu", "gelu", "silu", "leaky_relu", "elu", "mish")),
        "torch.nn.utils.weight_norm.WeightNorm",
        "torch.nn.utils.spectral_norm.SpectralNorm",
        *(f"torchvision.models.detection._utils.{name}" for name in ("BoxCoder", "Matcher", "SSDMatcher")),
        "torchvision.models.detection._utils.BalancedPositiveNegativeSampler",
        "torchvision.models.swin_transformer.shifted_window_attention",
        "torchvision.ops.poolers.LevelMapper",
    }
)
_LEGACY_PICKLES = 4
_REMEDY = "If you trust the file, pass --trust-code."


def load_pickle(path: Path, trust_code: bool) -> Any:
    try:
        return _load_trusted(path) if trust_code else _load_restricted(path)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error


def _load_restricted(path: Path) -> Any:
    allowed = {name: _own(name) for name in _named_globals(path)}
    if foreign := sorted(name for name, found in allowed.items() if found is None):
        raise UsageError(
            f"{path} names classes that are not torch's or torchvision's layers, and loading it would run their "
            f"code: {listing(foreign, 20)}. {_REMEDY}"
        )
    try:
        with torch.serialization.safe_globals([(found, name) for name, found in allowed.items()]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        raise UsageError(
            f"torch's restricted loader refuses {path}: {cause[1] if cause else brief(error)}. {_REMEDY}"
        ) from error


def _named_globals(path: Path) -> set[str]:
    """The classes and functions that the pickle names, beyond those that torch allows by itself."""
    if sniff(path) == "pickle":
        try:
            return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"{path} is damaged, or uses a pickle protocol that torch's restricted loader cannot read "
                f"({brief(error)}). {_REMEDY}"
            ) from error
    with path.open("rb") as file:  # The format before torch 1.6 is several pickles in a row.
        operations = [operation for _ in range(_LEGACY_PICKLES) for operation in pickletools.genops(file)]
    names = {str(argument).replace(" ", ".") for code, argument, _ in operations if code.name == "GLOBAL"}
    names = {name.replace("__builtin__.", "builtins.") for name in names}
    return names - set(torch._weights_only_unpickler._get_allowed_globals())


def _own(name: str) -> Any:
    """What `name` stands for, if it is one of the frameworks' own. Nothing else is even imported."""
    module_name, _, attribute = name.rpartition(".")
    if name not in _ATTRIBUTES and not module_name.startswith(_LAYER_PACKAGES):
        return None
    try:
        module = torch._C._nn if module_name == "torch._C._nn" else importlib.import_module(module_name)
    except ImportError:
        return None
    found = getattr(module, attribute, None)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__ == module_name
    return found if is_layer or name in _ATTRIBUTES else None


def _load_trusted(path: Path) -> Any:
    # The classes' modules usually lie beside the file, or where the command was typed.
    sys.path += [str(path.parent.absolute()), str(Path.cwd())]
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        cause = str(error).split(" from '")[0].replace("<module ", "").replace("convcheck.workers.serve", "__main__")
        raise UsageError(
            f"{path} needs code that cannot be imported here: {cause}. Put that module beside the file, "
            "or give the model as file.py:function, with its state_dict as --weights."
        ) from error
