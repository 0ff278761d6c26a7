"""Sending the user's files to the nodes, through Ray's object store."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.files import first_bytes
from convcheck.graph import storage

_CHUNK_BYTES = 64 << 20
_ONNX_FIRST_BYTE = b"\x08"


@dataclass(frozen=True)
class ShippedFiles:
    chunks: dict[Path, list[Any]]
    """Ray's references to each file's contents, by its absolute path on the user's machine."""

    @classmethod
    def of(cls, ray: Any, paths: Iterable[Path]) -> "ShippedFiles":
        """Put these files and folders into the object store, with the files that they depend on."""
        chunks = {}
        for file in _all_files(paths):
            if file not in chunks:
                offsets = range(0, file.stat().st_size, _CHUNK_BYTES)
                chunks[file] = [ray.put(np.fromfile(file, np.uint8, _CHUNK_BYTES, offset=start)) for start in offsets]
        return cls(chunks)

    def unpack(self, ray: Any, root: Path) -> None:
        for path, chunks in self.chunks.items():
            copy = unpacked_path(path, root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as file:
                for chunk in chunks:
                    file.write(ray.get(chunk).data)


def unpacked_path(path: Path, root: Path) -> Path:
    """Get the place under `root` of the file that has this absolute path on the user's machine."""
    return root / os.path.normpath(path).lstrip("/")


def dependencies(path: Path) -> list[Path]:
    """List what a file needs beside it: an ONNX model's weights, or the modules that a script may import."""
    if path.suffix == ".py":
        modules = list(path.parent.glob("*.py"))
        for marker in path.parent.glob("*/__init__.py"):
            modules += marker.parent.rglob("*.py")
        return sorted(modules)
    if path.name == "saved_model.pb":
        return [path.parent]
    if path.is_file() and first_bytes(path, 1) == _ONNX_FIRST_BYTE:
        with contextlib.suppress(Exception):  # Loading the model will say what is wrong with it.
            return _external_weights(path)
    return []


def _external_weights(path: Path) -> list[Path]:
    """List an ONNX model's weight files, apart from those outside its folder."""
    files = set()
    for graph in storage.load(path).graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                location = Path(value.const_value.location)
                if not location.is_absolute() and ".." not in location.parts:
                    files.add(path.parent / location)
    return sorted(filter(Path.is_file, files))


def _all_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        for needed in map(Path.absolute, (path, *dependencies(path))):
            if needed.is_dir():
                yield from filter(Path.is_file, needed.rglob("*"))
            else:
                yield needed
