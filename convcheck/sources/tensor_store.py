"""The tensors inside a model, kept in a file so that memory does not grow with the model's depth."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convcheck.tensors import Array


class _Location(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TensorStore(Mapping[str, Array]):
    """Named tensors in a file. The object holds only their offsets, so it is cheap to send to another process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locations: dict[str, _Location] = {}
        path.write_bytes(b"")

    def add(self, name: str, array: Array) -> None:
        with self._path.open("ab") as file:
            self._locations[name] = _Location(self._path, file.tell(), array.shape, array.dtype)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def overlaid(self, other: "TensorStore", names: Iterable[str]) -> "TensorStore":
        """Make a view of this store in which the tensors `names` come from `other`."""
        view = copy.copy(self)
        view._locations = self._locations | {name: other._locations[name] for name in names}
        return view

    def __getitem__(self, name: str) -> Array:
        path, offset, shape, dtype = self._locations[name]
        size = int(np.prod(shape)) * dtype.itemsize
        return np.fromfile(path, np.uint8, size, offset=offset).view(dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)
