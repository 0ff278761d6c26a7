"""Arrays in .npy and .npz files, read a few rows at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from convcheck.errors import UsageError, brief
from convcheck.files import first_bytes
from convcheck.tensors import Array

_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SyntaxError, NotImplementedError)


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    rows: Callable[[int, int], Array]
    """From one row up to another. Reading in order is fastest."""
    whole: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Column":
        return cls(array.shape, lambda start, stop: array[start:stop], lambda: array)


Table = dict[str, Column] | list[Column]
"""Arrays by name, or by position."""


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """The arrays of a file, which is told by its content."""
    head = first_bytes(path, 6)
    with contextlib.ExitStack() as stack:
        with _reading(path):
            if head == npy.MAGIC_PREFIX:
                table: Table = [_column(stack.enter_context(path.open("rb")), path.stat().st_size, path)]
            elif head.startswith(b"PK"):
                archive = stack.enter_context(zipfile.ZipFile(path))
                table = {
                    member.filename.removesuffix(".npy"): _column(
                        stack.enter_context(archive.open(member)), member.file_size, path
                    )
                    for member in archive.infolist()
                    if member.filename.endswith(".npy")
                }
            else:
                table = []
        if not table:
            raise UsageError(
                f"data {path} is not a .npy or .npz file with arrays in it. Save the inputs with np.savez."
            )
        yield table


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(f"data {path} is cut short or damaged ({brief(error)}). Save it again.") from error


def _column(file: IO[bytes], size: int, path: Path) -> Column:
    """It reads and does not map, because mapped pages would count as memory that grows with the data."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(f"data {path} holds pickled Python objects, which are never loaded. Save plain arrays.")
    begin = file.tell()
    if size - begin < math.prod(shape) * dtype.itemsize:
        raise EOFError(f"an array of shape {shape} has only {size - begin} bytes")

    def read(first: int, count: int) -> Array:
        with _reading(path):
            file.seek(begin + first * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    def whole() -> Array:
        return read(0, math.prod(shape)).reshape(shape, order="F" if by_columns else "C")

    def rows(start: int, stop: int) -> Array:
        width = math.prod(shape[1:])
        return read(start * width, (stop - start) * width).reshape(stop - start, *shape[1:])

    return Column.of(whole()) if by_columns else Column(shape, rows, whole)
