"""The tensors inside a model, kept in a file so that memory does not grow with the model's depth."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convcheck.tensors import Array


class TensorStore(Mapping[str, Array]):
    """It can be sent to another process on this machine."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, tuple[Path, int, tuple[int, ...], np.dtype[Any]]] = {}
        path.write_bytes(b"")

    def add(self, name: str, array: Array) -> None:
        with self._path.open("ab") as file:
            self._places[name] = self._path, file.tell(), array.shape, array.dtype
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def overlaid(self, other: "TensorStore", names: Iterable[str]) -> "TensorStore":
        """With the other's tensors under `names`."""
        both = copy.copy(self)
        both._places = self._places | {name: other._places[name] for name in names}
        return both

    def __getitem__(self, name: str) -> Array:
        path, offset, shape, dtype = self._places[name]
        return (
            np.fromfile(path, np.uint8, int(np.prod(shape)) * dtype.itemsize, offset=offset).view(dtype).reshape(shape)
        )

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
