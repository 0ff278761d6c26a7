"""Reading the folders in which TVM's MSC saved samples and their outputs."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydantic

from convcheck.data.fitting import Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError
from convcheck.files import inside, read_model
from convcheck.tensors import Array, show_shape

INFO_NAMES = ("msc_info.json", "datas_info.json")


class _Entry(pydantic.BaseModel):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str = pydantic.Field(pattern=r"^(bool|u?int(8|16|32|64)|b?float16|float(32|64))$")
    save_name: str | None = None


class _Info(pydantic.BaseModel):
    num_datas: pydantic.NonNegativeInt
    inputs: dict[str, _Entry]
    outputs: dict[str, _Entry] = {}


def read_msc(path: Path, fitter: Fitter) -> Dataset:
    """Read an MSC folder as a dataset. `path` is the folder's info file."""
    info = read_model(path, _Info)
    folder = path.parent

    def samples() -> Iterator[Sample]:
        for number in range(info.num_datas):
            inputs = {name: _read_array(folder, name, entry, number) for name, entry in info.inputs.items()}
            outputs = {name: _read_array(folder, name, entry, number) for name, entry in info.outputs.items()}
            yield fitter.stored_sample(inputs, f"{folder}[{number}]", outputs or None)

    stored_in = folder if info.outputs else None
    return Dataset(samples, f"{folder} (TVM MSC)", info.num_datas, notes=fitter.notes, stored_in=stored_in)


def _read_array(folder: Path, name: str, entry: _Entry, number: int) -> Array:
    file = inside(folder, f"{entry.save_name or name}/batch_{number}.bin")
    if not file.is_file():
        raise UsageError(f"{file}, '{name}' of sample {number}, is missing. Restore it, or lower num_datas.")
    expected_size = math.prod(entry.shape) * np.dtype(entry.dtype).itemsize
    if file.stat().st_size != expected_size:
        raise UsageError(
            f"{file}, '{name}' of sample {number}, has {file.stat().st_size:,} bytes; {entry.dtype} of shape "
            f"{show_shape(entry.shape)} takes {expected_size:,}. Save it again."
        )
    return np.fromfile(file, entry.dtype).reshape(entry.shape)
