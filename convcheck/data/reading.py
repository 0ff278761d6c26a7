"""Turning the `data` argument, in any of its forms, into a dataset."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convcheck.config import Images
from convcheck.data import images, msc, polygraphy, recorded
from convcheck.data.batching import Batches, Batching
from convcheck.data.columns import SUFFIXES, Column, Table, open_table
from convcheck.data.fitting import LABELS, Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, brief, counted, listing
from convcheck.files import require_readable
from convcheck.tensors import TensorSpec, is_array, to_array
from convcheck.user_code import call_user_code, load_object, split_reference

_END = object()


@dataclass(frozen=True)
class Data:
    """What the user gave as data."""

    given: Any
    """A path, `file.py:function`, arrays, or an iterable of samples."""
    images: Images = field(default_factory=Images)
    has_image_flags: bool = False
    """Whether any option in `images` was given for this run. Options from a config file do not count."""
    expected: Path | None = None
    """`--expected`: a file of Polygraphy's outputs."""


@dataclass(frozen=True)
class Target:
    """The model's inputs and the batch size that the data must fit."""

    fitter: Fitter
    batching: Batching
    likely_input: Callable[[], TensorSpec]
    """Returns the model's first input with a shape. If the model declares none, this searches for one that runs."""


Reader = Callable[[Target], Dataset]
"""A function that opens the data, once the model's inputs are known."""


def reader_of(data: Data) -> Reader:
    """Detect the form of the data, and return its reader. Raise any error that can be found without the model."""
    given = data.given
    if isinstance(given, str | os.PathLike):
        label = os.fspath(given)
        function = split_reference(label)
        if function is None:
            return _reader_of_path(Path(given), data)
        _reject_unused_options(data)
        file, function_name = function
        require_readable(file, "data")
        return lambda target: _from_items(_call_data_function(file, function_name), label, target)
    _reject_unused_options(data)
    if not is_array(given) and not isinstance(given, Iterable):
        raise UsageError(f"data cannot be a {type(given).__name__}. Give a path, arrays, or an iterable of samples.")
    return lambda target: _from_items(given, "data", target)


def _reject_unused_options(data: Data, is_images: bool = False) -> None:
    if data.expected is not None:
        raise UsageError("--expected needs Polygraphy's inputs as --data. Leave it out.")
    if data.has_image_flags and not is_images:
        raise UsageError("--labels and the options for images need a folder of images as --data. Leave them out.")


def _reader_of_path(path: Path, data: Data) -> Reader:
    require_readable(path, "data")
    if reader := _polygraphy_reader(path, data) or _indexed_folder_reader(path, data):
        return reader
    files = sorted(filter(_holds_arrays, path.iterdir()), key=_natural_order) if path.is_dir() else [path]
    if path.is_dir() and (data.has_image_flags or not files) and images.holds_images(path):
        _reject_unused_options(data, is_images=True)
        return lambda target: images.read_images(
            path, data.images, target.likely_input(), target.fitter, target.batching
        )
    if not files:
        raise UsageError(
            f"data {path} holds no samples. Give a folder of images or of {listing(SUFFIXES)} files, or one that "
            "convcheck record, Polygraphy or TVM MSC wrote."
        )
    _reject_unused_options(data)
    with open_table(files[0]):  # This raises now if the file is damaged.
        return lambda target: _from_files(path, files, target)


def _polygraphy_reader(path: Path, data: Data) -> Reader | None:
    """Return a reader if `path` is Polygraphy's file of inputs, or a folder that holds one."""
    kind = polygraphy.kind_of(path)
    if kind == "outputs":
        raise UsageError(f"data {path} holds Polygraphy's outputs. Give its inputs as --data, and this as --expected.")
    if kind == "inputs":
        inputs = path
        outputs = polygraphy.outputs_beside(path)
    elif path.is_dir() and (pair := polygraphy.find_pair(path)):
        inputs, outputs = pair
    else:
        return None
    return lambda target: polygraphy.read_polygraphy(inputs, data.expected or outputs, target.fitter)


def _indexed_folder_reader(path: Path, data: Data) -> Reader | None:
    """Return a reader if `path` is a recorded dataset or a TVM MSC folder, or the JSON index of one."""
    for name in (recorded.MANIFEST, *msc.INFO_NAMES):
        index = path / name if path.is_dir() else path
        if index.name == name and index.is_file():
            _reject_unused_options(data)
            read = recorded.read_recorded if name == recorded.MANIFEST else msc.read_msc
            return lambda target: read(index, target.fitter)
    return None


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _natural_order(path: Path) -> list[str | int]:
    """Make a sort key that puts 2.npy before 10.npy."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def _from_files(path: Path, files: list[Path], target: Target) -> Dataset:
    """Read `files`, which are the array files in the folder `path`, or just the file `path`."""
    fitter = target.fitter
    # Files such as x.npy, mask.npy and labels.npy are the columns of one table, not one sample each.
    column_names = (*fitter.specs, LABELS)
    are_columns = path.is_dir() and all(file.suffix == ".npy" and file.stem in column_names for file in files)

    def tables() -> Iterator[Batches]:
        if are_columns:
            with contextlib.ExitStack() as stack:
                opened: dict[str, Any] = {file.stem: stack.enter_context(open_table(file)) for file in files}
                columns = {name: table[0] for name, table in opened.items()}
                yield Batches(columns, str(path), fitter, target.batching)
            return
        for file in files:
            with open_table(file) as table:
                yield Batches(table, str(file), fitter, target.batching)

    def samples() -> Iterator[Sample]:
        for batches in tables():
            yield from batches

    if path.is_dir():
        skipped = [entry.name for entry in sorted(path.iterdir()) if not _holds_arrays(entry)]
        if skipped:
            fitter.add_note(f"skipped {counted(len(skipped), 'file')} that hold no arrays: {listing(skipped, 3)}")
    size = next(tables()).count if are_columns or len(files) == 1 else None
    return Dataset(samples, str(path), size, notes=fitter.notes)


def _call_data_function(path: Path, name: str) -> Any:
    """Call the user's function, and return its sample or an iterator over its samples.

    An exception in the function, also during iteration, is reported with its line in the user's file.
    """
    result = call_user_code(load_object(path, name), path)
    if _is_one_sample(result):
        return result
    iterator = call_user_code(lambda: iter(result), path)

    def items() -> Iterator[Any]:
        while True:
            item = call_user_code(lambda: next(iterator, _END), path)
            if item is _END:
                return
            yield item

    return items()


def _is_one_sample(data: object) -> bool:
    if is_array(data) or isinstance(data, Mapping):
        return True
    return isinstance(data, tuple) and all(is_array(item) or isinstance(item, int | float) for item in data)


def _from_items(data: Any, label: str, target: Target) -> Dataset:
    """Read one sample in memory, or an iterable of them. Only a fixed batch or `--batch-size` splits a sample."""
    fitter = target.fitter
    batching = Batching(target.batching.size, default=None)
    description = "given by the caller" if label == "data" else label
    if _is_one_sample(data):
        batches = Batches(_to_table(data, label), label, fitter, batching)
        return Dataset(batches.__iter__, description, batches.count, notes=fitter.notes)

    def samples() -> Iterator[Sample]:
        for number, item in enumerate(data):
            where = f"{label}[{number}]"
            yield from Batches(_to_table(item, where), where, fitter, batching)

    return Dataset(samples, description, repeatable=isinstance(data, list | tuple), notes=fitter.notes)


def _to_table(item: Any, where: str) -> Table:
    """Convert one sample to a table."""
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if len(parts) == 2:
        # Data loaders yield `(inputs, labels)`, where the inputs may themselves be a dict or a tuple.
        inputs, labels = parts
        if isinstance(inputs, Mapping):
            parts = [{**inputs, LABELS: labels}]
        elif isinstance(inputs, tuple | list) and all(map(is_array, inputs)):
            parts = [*inputs, labels]
    try:
        if len(parts) == 1 and isinstance(parts[0], Mapping):
            return {str(name): _to_column(value) for name, value in parts[0].items()}
        return [_to_column(value) for value in parts]
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{where} is not made of arrays ({brief(error)}). Give an array, or a tuple or dict of them."
        ) from error


def _to_column(value: Any) -> Column:
    """Copy the value into a column. A generator may refill the same buffer while an earlier sample is still in use."""
    return Column.of(to_array(value).copy())
