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

_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DAMAGED_FILE_ERRORS = (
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
    """An array that is read on demand, whole or by rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int, int], Array]
    """Reads the rows from `start` up to `stop`. Reading in order is fastest."""
    whole: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Column":
        return cls(array.shape, array.dtype, lambda start, stop: array[start:stop], lambda: array)


Table = dict[str, Column] | list[Column]
"""Arrays by name, or by position."""


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Open the arrays in a file. The format is detected from the file's first bytes, not from its name."""
    head = first_bytes(path, 10)
    require_modest_archive(path)
    with contextlib.ExitStack() as stack:
        with _reporting_damage(path):
            table = _open_columns(path, head, stack)
        if not table:
            raise UsageError(
                f"data {path} is not a .npy, .npz or safetensors file with arrays in it. Save the inputs with np.savez."
            )
        yield table


def _open_columns(path: Path, head: bytes, stack: contextlib.ExitStack) -> Table:
    if head.startswith(npy.MAGIC_PREFIX):
        file = stack.enter_context(path.open("rb"))
        return [_npy_column(file, path.stat().st_size, path)]
    if head.startswith(b"PK"):
        return _npz_columns(path, stack)
    if head[8:] == b'{"':
        return _safetensors_columns(stack.enter_context(path.open("rb")), path)
    return []


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except DAMAGED_FILE_ERRORS as error:
        raise UsageError(f"data {path} is cut short or damaged ({brief(error)}). Save it again.") from error


def _npy_column(file: IO[bytes], size: int, path: Path) -> Column:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(f"data {path} holds pickled Python objects, which are never loaded. Save plain arrays.")
    offset = file.tell()
    if size - offset < math.prod(shape) * dtype.itemsize:
        raise EOFError(f"an array of shape {shape} has only {size - offset} bytes")
    column = _file_column(file, offset, shape, dtype, path)
    if is_fortran_order:
        return Column.of(column.whole().reshape(shape[::-1]).T)
    return column


def _npz_columns(path: Path, stack: contextlib.ExitStack) -> dict[str, Column]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    columns = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            file = stack.enter_context(archive.open(member))
            columns[member.filename.removesuffix(".npy")] = _npy_column(file, member.file_size, path)
    return columns


def _safetensors_columns(file: IO[bytes], path: Path) -> dict[str, Column]:
    with safetensors.safe_open(path, "numpy"):  # The library checks the header against the file.
        header_size = int.from_bytes(file.read(8), "little")
    columns = {}
    for name, entry in json.loads(file.read(header_size)).items():
        if name != "__metadata__":
            offset = 8 + header_size + entry["data_offsets"][0]
            dtype = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]])
            columns[name] = _file_column(file, offset, tuple(entry["shape"]), dtype, path)
    return columns


def _file_column(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype, path: Path) -> Column:
    """Make a column for the array at `offset`. It avoids mmap, as mapped pages would make RAM grow with the data."""

    def read(first: int, count: int) -> Array:
        with _reporting_damage(path):
            file.seek(offset + first * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    def whole() -> Array:
        return read(0, math.prod(shape)).reshape(shape)

    def rows(start: int, stop: int) -> Array:
        row_size = math.prod(shape[1:])
        return read(start * row_size, (stop - start) * row_size).reshape(stop - start, *shape[1:])

    return Column(shape, dtype, rows, whole)
