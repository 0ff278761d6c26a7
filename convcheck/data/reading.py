"""From `data`, in any of its forms, to a dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from convcheck.data.batching import Batches, Batching
from convcheck.data.columns import Column, Table, open_table
from convcheck.data.fitting import Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, brief
from convcheck.files import require_readable
from convcheck.tensors import is_array, to_array


def check_data(data: object) -> None:
    """Refuse what can be refused before the model is loaded."""
    if isinstance(data, str | os.PathLike):
        require_readable(path := Path(data), "data")
        if path.is_dir():
            raise UsageError(f"data {path} is a folder. Give a .npy or .npz file.")
        with open_table(path):
            pass
    elif not is_array(data) and not isinstance(data, Iterable):
        raise UsageError(f"data cannot be a {type(data).__name__}. Give a path, arrays, or an iterable of samples.")


def read_data(data: Any, fitter: Fitter, batching: Batching) -> Dataset:
    if isinstance(data, str | os.PathLike):
        return _from_file(Path(data), fitter, batching)
    whole = Batching(batching.size, default=None)
    if is_array(data) or isinstance(data, Mapping) or (isinstance(data, tuple) and all(map(_is_leaf, data))):
        batches = Batches(_table(data, "data"), "data", fitter, whole)
        return Dataset(batches.__iter__, "the given arrays", batches.count, notes=fitter.notes)

    def samples() -> Iterator[Sample]:
        for number, item in enumerate(data):
            yield from Batches(_table(item, where := f"data[{number}]"), where, fitter, whole)

    return Dataset(samples, "the given samples", repeatable=isinstance(data, list | tuple), notes=fitter.notes)


def _from_file(path: Path, fitter: Fitter, batching: Batching) -> Dataset:
    def samples() -> Iterator[Sample]:
        with open_table(path) as table:
            yield from Batches(table, str(path), fitter, batching)

    with open_table(path) as table:
        size = Batches(table, str(path), fitter, batching).count
    return Dataset(samples, str(path), size, notes=fitter.notes)


def _is_leaf(item: object) -> bool:
    return is_array(item) or isinstance(item, int | float)


def _table(item: Any, where: str) -> Table:
    try:
        if isinstance(item, Mapping):
            return {str(name): Column.of(to_array(value)) for name, value in item.items()}
        return [Column.of(to_array(value)) for value in (item if isinstance(item, tuple | list) else [item])]
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{where} is not made of arrays ({brief(error)}). Give an array, or a tuple or dict of them."
        ) from error
