"""Arrays in .npy, .npz and safetensors files, read a few rows at a time."""

import contextlib
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
from numpy.lib import format as npy

from convcheck.errors import UsageError, brief
from convcheck.files import first_bytes, require_modest_archive
from convcheck.tensors import Array

SUFFIXES = (".npy", ".npz", ".safetensors")

_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
DAMAGE = (
    safetensors.SafetensorError,
    tokenize.TokenError,
    KeyError,
    TypeError,
    RuntimeError,
    ValueError,
    EOFError,
    OSError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    SyntaxError,
)
"""What NumPy, zipfile and safetensors raise on a damaged file."""


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int, int], Array]
    """From one row up to another. Reading in order is fastest."""
    whole: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Column":
        return cls(array.shape, array.dtype, lambda start, stop: array[start:stop], lambda: array)


Table = dict[str, Column] | list[Column]
"""Arrays by name, or by position."""


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """The arrays of a file, which is told by its content."""
    head = first_bytes(path, 10)
    require_modest_archive(path)
    with contextlib.ExitStack() as stack:
        with _reading(path):
            if head.startswith(npy.MAGIC_PREFIX):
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
            elif head[8:] == b'{"':
                table = _safetensors(stack.enter_context(path.open("rb")), path)
            else:
                table = []
        if not table:
            raise UsageError(
                f"data {path} is not a .npy, .npz or safetensors file with arrays in it. Save the inputs with np.savez."
            )
        yield table


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except DAMAGE as error:
        raise UsageError(f"data {path} is cut short or damaged ({brief(error)}). Save it again.") from error


def _column(file: IO[bytes], size: int, path: Path) -> Column:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(f"data {path} holds pickled Python objects, which are never loaded. Save plain arrays.")
    begin = file.tell()
    if size - begin < math.prod(shape) * dtype.itemsize:
        raise EOFError(f"an array of shape {shape} has only {size - begin} bytes")
    column = _stored_column(file, begin, shape, dtype, path)
    return Column.of(column.whole().reshape(shape[::-1]).T) if by_columns else column


def _safetensors(file: IO[bytes], path: Path) -> Table:
    with safetensors.safe_open(path, "numpy"):  # The library checks the header against the file.
        length = int.from_bytes(file.read(8), "little")
    entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
    return {
        name: _stored_column(
            file, 8 + length + e["data_offsets"][0], tuple(e["shape"]), np.dtype(_SAFETENSORS_TYPES[e["dtype"]]), path
        )
        for name, e in entries.items()
    }


def _stored_column(file: IO[bytes], begin: int, shape: tuple[int, ...], dtype: np.dtype, path: Path) -> Column:
    """It reads and does not map, because mapped pages would count as memory that grows with the data."""

    def read(first: int, count: int) -> Array:
        with _reading(path):
            file.seek(begin + first * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    def whole() -> Array:
        return read(0, math.prod(shape)).reshape(shape)

    def rows(start: int, stop: int) -> Array:
        width = math.prod(shape[1:])
        return read(start * width, (stop - start) * width).reshape(stop - start, *shape[1:])

    return Column(shape, dtype, rows, whole)
