"""The files that a node needs, carried to it in Ray's object store."""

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

_PIECE = 64 << 20


def companions(path: Path) -> Iterator[Path]:
    """The files that go with one that the user named: an ONNX file's weights, and the modules beside a script."""
    if path.suffix == ".py":
        packages = (init.parent for init in path.parent.glob("*/__init__.py"))
        yield from sorted(
            [*path.parent.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
        )
    elif path.name == "saved_model.pb":
        yield path.parent
    elif path.is_file() and first_bytes(path, 1) == b"\x08":
        with contextlib.suppress(Exception):  # Loading it will say what is wrong with it.
            tensors = (v.const_value for scope in storage.load(path).graphs() for v in scope.initializers.values())
            names = {Path(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
            yield from sorted(
                path.parent / n
                for n in names
                if not n.is_absolute() and ".." not in n.parts and (path.parent / n).is_file()
            )


@dataclass(frozen=True)
class ShippedFiles:
    pieces: dict[Path, list[Any]]
    """References to each file's contents, under its absolute path here."""

    @classmethod
    def of(cls, ray: Any, paths: Iterable[Path]) -> "ShippedFiles":
        def put(file: Path) -> list[Any]:
            return [
                ray.put(np.fromfile(file, np.uint8, _PIECE, offset=start))
                for start in range(0, file.stat().st_size, _PIECE)
            ]

        named = dict.fromkeys(file.absolute() for path in paths for file in (path, *companions(path)))
        files = (
            file for path in named for file in (filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path])
        )
        return cls({file: put(file) for file in dict.fromkeys(files)})

    def unpack(self, ray: Any, root: Path) -> None:
        for path, pieces in self.pieces.items():
            (copy := place_of(path, root)).parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as file:
                for piece in pieces:
                    file.write(ray.get(piece).data)


def place_of(path: Path, root: Path) -> Path:
    """Where a parcel that is unpacked in `root` puts the file that has this absolute path on the user's machine."""
    return root / os.path.normpath(path).lstrip("/")
