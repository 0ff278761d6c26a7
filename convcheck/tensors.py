"""Named arrays, and descriptions of them."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Dim = int | str | None
"""A fixed size, the name of a dynamic one, or a dynamic one with no name."""

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class TensorSpec:
    """What is known of an input or output. `None` stands for a shape or dtype that could be any."""

    name: str
    shape: tuple[Dim, ...] | None = None
    dtype: str | None = None
    optional: bool = False

    @classmethod
    def of(cls, name: str, array: Array) -> "TensorSpec":
        return cls(name, array.shape, array.dtype.name)

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if none of it is dynamic."""
        if self.shape is None:
            return None
        sizes = tuple(dim for dim in self.shape if isinstance(dim, int))
        return sizes if len(sizes) == len(self.shape) else None

    def admits(self, shape: Sequence[Dim]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            not isinstance(dim, int) or dim == size for dim, size in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        """As `--input` spells it."""
        return ":".join(filter(None, [self.name, spell_shape(self.shape), self.dtype]))


def spell_shape(shape: Sequence[Dim] | None) -> str:
    """`1x3x224x224`."""
    if shape is None:
        return "?"
    return "x".join("?" if dim is None else str(dim) for dim in shape) or "scalar"


def show_shape(shape: Sequence[Dim] | None) -> str:
    """`(batch, 128)`."""
    if shape is None:
        return "any shape"
    return f"({', '.join('?' if dim is None else str(dim) for dim in shape)})"


def specs_of(tensors: Tensors) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec.of(name, array) for name, array in tensors.items())


def digest_of_tensors(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in tensors.items():
        digest.update(repr((name, array.shape, array.dtype.name)).encode() + array.tobytes())
    return digest.digest()


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def is_array(value: object) -> bool:
    """Whether `value` is an array of NumPy or of any framework."""
    return hasattr(value, "__array__")


def to_array(value: Any) -> Array:
    """Any framework's tensor as a NumPy array, which may share its memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # torch has no NumPy type for it
            return np.asarray(value.float()).astype(BFLOAT16)
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def named_leaves(result: object, taken: Iterable[str] = ()) -> dict[str, Any]:
    """The leaves of a model's nested result under stable names, without those that are None.

    A bare tensor is `output`, a tuple's items are `output.0` and `output.1`, a dict's items have their keys,
    and deeper levels add theirs, as in `aux.0`. A name in `taken` gets the prefix `output.`.
    """
    used = set(taken)
    leaves = {}
    for path, leaf in leaf_paths(result):
        name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        while not name or name in used:
            name = f"output.{name}"
        used.add(name)
        leaves[name] = leaf
    return leaves


def leaf_paths(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each leaf that is not None, with the keys and positions that lead to it."""
    children: Iterable[tuple[str | int, Any]]
    if isinstance(value, Mapping):
        children = ((str(key), item) for key, item in value.items())
    elif isinstance(value, tuple | list):
        children = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        children = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        if value is not None:
            yield path, value
        return
    for key, child in children:
        yield from leaf_paths(child, (*path, key))
