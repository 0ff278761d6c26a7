"""Loading a pickle without running code from it."""

import pickle
import pickletools
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convcheck.errors import UsageError, brief, listing

from . import private
from .formats import detect_format

# A pickle can call anything on the allowlist. The constructors of the layers in these packages only create tensors.
_ALLOWED_LAYER_PACKAGES = (
    "torch.nn.modules.",
    "torch.nn.parallel.data_parallel",
    "torchvision.models.",
    "torchvision.ops.",
    "torchvision.transforms.",
)
# Plain classes and pure functions that those layers hold as attributes, under the names that pickles record.
_ALLOWED_ATTRIBUTES = frozenset(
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
_PICKLES_IN_LEGACY_FILE = 4
_REMEDY = "If you trust the file, pass --trust-code."


def load_pickle(path: Path, trust_code: bool) -> Any:
    """Load a file that `torch.save` wrote. Without `trust_code`, it may name only what is on the allowlist."""
    try:
        return _load_trusted(path) if trust_code else _load_restricted(path)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error


def _load_restricted(path: Path) -> Any:
    resolved = {name: _resolve_allowed(name) for name in _named_globals(path)}
    if refused := sorted(name for name, found in resolved.items() if found is None):
        raise UsageError(
            f"{path} names classes that are not torch's or torchvision's layers, and loading it would run their "
            f"code: {listing(refused, 20)}. {_REMEDY}"
        )
    try:
        with torch.serialization.safe_globals([(found, name) for name, found in resolved.items()]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        raise UsageError(
            f"torch's restricted loader refuses {path}: {cause[1] if cause else brief(error)}. {_REMEDY}"
        ) from error


def _named_globals(path: Path) -> set[str]:
    """List the classes and functions that the pickle names, except those that torch allows by default."""
    if detect_format(path) == "pickle":
        try:
            return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"{path} is damaged, or uses a pickle protocol that torch's restricted loader cannot read "
                f"({brief(error)}). {_REMEDY}"
            ) from error
    with path.open("rb") as file:  # The format before torch 1.6 is several pickles in a row.
        operations = [operation for _ in range(_PICKLES_IN_LEGACY_FILE) for operation in pickletools.genops(file)]
    names = {str(argument).replace(" ", ".") for code, argument, _ in operations if code.name == "GLOBAL"}
    names = {name.replace("__builtin__.", "builtins.") for name in names}
    return names - private.default_allowed_globals()


def _resolve_allowed(name: str) -> Any:
    """Import the class or function `name` if it is on the allowlist, or return None. No other module is imported."""
    module_name, _, attribute = name.rpartition(".")
    if name not in _ALLOWED_ATTRIBUTES and not module_name.startswith(_ALLOWED_LAYER_PACKAGES):
        return None
    try:
        module = private.import_module(module_name)
    except ImportError:
        return None
    found = getattr(module, attribute, None)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__ == module_name
    return found if is_layer or name in _ALLOWED_ATTRIBUTES else None


def _load_trusted(path: Path) -> Any:
    # The modules that define the pickled classes are usually in the file's folder or the current one.
    sys.path += [str(path.parent.absolute()), str(Path.cwd())]
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        cause = str(error).split(" from '")[0].replace("<module ", "")
        # The pickle asked for `__main__`, which in this process is the worker's module.
        cause = cause.replace("convcheck.workers.serve", "__main__")
        raise UsageError(
            f"{path} needs code that cannot be imported here: {cause}. Put that module beside the file, "
            "or give the model as file.py:function, with its state_dict as --weights."
        ) from error
