"""From `data`, in any of its forms, to a dataset."""

import contextlib
import itertools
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
    images: Images = field(default_factory=Images)
    has_image_flags: bool = False
    """Whether any of `images` was given for this run, and not by a config that serves other runs too."""
    expected: Path | None = None
    """Polygraphy's outputs."""


@dataclass(frozen=True)
class Target:
    """What the data is read for."""

    fitter: Fitter
    batching: Batching
    likely_input: Callable[[], TensorSpec]
    """The first input with a shape, which may take a search to find."""


Reader = Callable[[Target], Dataset]


def reader_of(data: Data) -> Reader:
    """Tell the data's form, and refuse what can be refused before the model is loaded."""
    given = data.given
    if isinstance(given, str | os.PathLike) and split_reference(os.fspath(given)) is None:
        return _reader_of_path(Path(given), data)
    _refuse_unused(data)
    if isinstance(given, str | os.PathLike) and (reference := split_reference(label := os.fspath(given))):
        require_readable(reference[0], "data")
        return lambda target: _from_items(_yielded(*reference), label, target)
    if not is_array(given) and not isinstance(given, Iterable):
        raise UsageError(f"data cannot be a {type(given).__name__}. Give a path, arrays, or an iterable of samples.")
    return lambda target: _from_items(given, "data", target)


def _refuse_unused(data: Data, images_apply: bool = False) -> None:
    if data.expected is not None:
        raise UsageError("--expected goes with Polygraphy's inputs as --data. Leave it out.")
    if data.has_image_flags and not images_apply:
        raise UsageError("--labels and the options for images need a folder of images as --data. Leave them out.")


def _reader_of_path(path: Path, data: Data) -> Reader:
    require_readable(path, "data")
    pair = polygraphy.find_pair(path) if path.is_dir() else None
    if pair is not None or polygraphy.kind_of(path) == "inputs":
        inputs, outputs = pair or (path, polygraphy.outputs_beside(path))
        return lambda target: polygraphy.read_polygraphy(inputs, data.expected or outputs, target.fitter)
    if polygraphy.kind_of(path) == "outputs":
        raise UsageError(f"data {path} holds Polygraphy's outputs. Give its inputs as --data, and this as --expected.")
    for name in (recorded.MANIFEST, *msc.INFO_NAMES):
        if (index := path / name if path.is_dir() else path).name == name and index.is_file():
            _refuse_unused(data)
            read = recorded.read_recorded if name == recorded.MANIFEST else msc.read_msc
            return lambda target: read(index, target.fitter)
    files = sorted(filter(_holds_arrays, path.iterdir()), key=_natural) if path.is_dir() else [path]
    if path.is_dir() and (data.has_image_flags or not files) and images.holds_images(path):
        _refuse_unused(data, images_apply=True)
        return lambda t: images.read_images(path, data.images, t.likely_input(), t.fitter, t.batching)
    if not files:
        raise UsageError(
            f"data {path} holds no samples. Give a folder of images or of {listing(SUFFIXES)} files, or one that "
            "convcheck record, Polygraphy or TVM MSC wrote."
        )
    _refuse_unused(data)
    with open_table(files[0]):
        return lambda target: _from_files(path, files, target)


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _natural(path: Path) -> list[str | int]:
    """So that 2.npy comes before 10.npy."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", path.name))]


def _from_files(path: Path, files: list[Path], target: Target) -> Dataset:
    fitter = target.fitter
    # x.npy beside mask.npy or labels.npy are the columns of one table, not samples in a row.
    are_columns = path.is_dir() and all(f.suffix == ".npy" and f.stem in (*fitter.specs, LABELS) for f in files)

    def tables() -> Iterator[Batches]:
        for group in [files] if are_columns else ([file] for file in files):
            with contextlib.ExitStack() as stack:
                opened: list[Any] = [stack.enter_context(open_table(file)) for file in group]
                table = {f.stem: t[0] for f, t in zip(group, opened, strict=True)} if are_columns else opened[0]
                yield Batches(table, str(path if are_columns else group[0]), fitter, target.batching)

    if path.is_dir() and (others := [e.name for e in sorted(path.iterdir()) if not _holds_arrays(e)]):
        fitter.notes[f"skipped {counted(len(others), 'file')} that hold no arrays: {listing(others, 3)}"] = None
    size = next(tables()).count if are_columns or len(files) == 1 else None
    return Dataset(lambda: (sample for batches in tables() for sample in batches), str(path), size, notes=fitter.notes)


def _yielded(path: Path, name: str) -> Any:
    """What a user's function gives, with its exceptions pointing into the user's file."""
    made = call_user_code(load_object(path, name), path)
    if _is_one_sample(made):
        return made
    items = call_user_code(lambda: iter(made), path)
    return itertools.takewhile(
        lambda item: item is not _END, (call_user_code(lambda: next(items, _END), path) for _ in itertools.count())
    )


def _is_one_sample(data: object) -> bool:
    is_tuple = isinstance(data, tuple) and all(is_array(item) or isinstance(item, int | float) for item in data)
    return is_array(data) or isinstance(data, Mapping) or is_tuple


def _from_items(data: Any, label: str, target: Target) -> Dataset:
    fitter, whole = target.fitter, Batching(target.batching.size, default=None)
    description = label if label != "data" else "given by the caller"
    if _is_one_sample(data):
        batches = Batches(_table(data, label), label, fitter, whole)
        return Dataset(batches.__iter__, description, batches.count, notes=fitter.notes)

    def samples() -> Iterator[Sample]:
        for number, item in enumerate(data):
            yield from Batches(_table(item, where := f"{label}[{number}]"), where, fitter, whole)

    return Dataset(samples, description, repeatable=isinstance(data, list | tuple), notes=fitter.notes)


def _table(item: Any, where: str) -> Table:
    """Loaders give `(inputs, labels)`, where the inputs may themselves be a dict or a tuple."""
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        parts = [{**parts[0], LABELS: parts[1]}]
    elif len(parts) == 2 and isinstance(parts[0], tuple | list) and all(map(is_array, parts[0])):
        parts = [*parts[0], parts[1]]
    try:
        if len(parts) == 1 and isinstance(parts[0], Mapping):
            return {str(name): _column(value) for name, value in parts[0].items()}
        return [_column(value) for value in parts]
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{where} is not made of arrays ({brief(error)}). Give an array, or a tuple or dict of them."
        ) from error


def _column(value: Any) -> Column:
    """A copy, because a generator may fill the same buffer for each sample, and some samples are kept a while."""
    return Column.of(to_array(value).copy())
