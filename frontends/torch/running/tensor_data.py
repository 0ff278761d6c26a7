"""The role `torch-data`: torch tensors as the user's data."""

import pickle
from pathlib import Path
from typing import Any

import torch

from convcheck.errors import UsageError, brief
from convcheck.tensors import Array

from ..calling import to_tensor


def as_tensor(array: Array) -> torch.Tensor:
    return to_tensor(array, torch.device("cpu"))


def read_tensors(path: Path) -> Any:
    """Read what `torch.save` has written: tensors in any nesting of dicts, tuples and lists. This runs no code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"data {path} holds more than tensors, dicts, tuples and lists, and is never loaded. Save only those."
        ) from error
    except (RuntimeError, EOFError, ValueError, KeyError, IndexError, OSError) as error:
        raise UsageError(f"data {path} is damaged, or holds no tensors ({brief(error)}). Save it again.") from error
