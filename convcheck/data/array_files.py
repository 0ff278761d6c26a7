"""A file of arrays, or a folder of such files, as a dataset."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from convcheck.data.batching import Batches, Batching
from convcheck.data.columns import SUFFIXES, Table, open_table
from convcheck.data.fitting import EXPECTED, LABELS, Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, counted, listing

_INPUT = re.compile(r"inputs?[._-]?(\d*)", re.IGNORECASE)
_KERAS_COLUMN = re.compile(r"[xy](_(test|val|valid|train))?", re.IGNORECASE)
_Group = Path | Mapping[str, Path]
"""The files of one table: a file that is one, or a .npy file for each column."""


def list_files(path: Path) -> list[Path]:
    return sorted(filter(_holds_arrays, path.iterdir()), key=_natural_order) if path.is_dir() else [path]


def names_in(path: Path) -> list[str]:
    """List the names of the arrays in the first file, if it is one that names them."""
    for file in list_files(path)[:1]:
        if file.suffix.lower() in (".npz", ".safetensors"):
            with open_table(file) as table:
                return list(table) if isinstance(table, dict) else []
    return []


def read_files(path: Path, files: list[Path], fitter: Fitter, batching: Batching) -> Dataset:
    """Read `files`, which are the array files in the folder `path`, or just the file `path`."""
    groups = _grouped(path, files, fitter) if path.is_dir() else [path]

    def tables() -> Iterator[Batches]:
        for group in groups:
            where = group if isinstance(group, Path) else path if len(groups) == 1 else next(iter(group.values()))
            with _opened(group) as table:
                yield Batches(table, str(where), fitter, batching, may_hold_outputs=True)

    def samples() -> Iterator[Sample]:
        for batches in tables():
            if batches.has_outputs != first.has_outputs:
                raise UsageError(f"only some files in {path} hold outputs. Give files of one kind.")
            yield from batches

    if path.is_dir():
        skipped = [entry.name for entry in sorted(path.iterdir()) if not _holds_arrays(entry)]
        if skipped:
            fitter.add_note(f"skipped {counted(len(skipped), 'file')} that hold no arrays: {listing(skipped, 3)}")
    first = next(tables())
    size = first.count if len(groups) == 1 else None
    return Dataset(samples, str(path), size, notes=fitter.notes, stored_in=path if first.has_outputs else None)


def _grouped(folder: Path, files: list[Path], fitter: Fitter) -> list[_Group]:
    """Files such as x.npy, mask.npy and labels.npy are the columns of one table, and not one sample each."""
    by_stem = {file.stem: file for file in files if file.suffix == ".npy"}
    if len(by_stem) < len(files):
        return list(files)
    outputs = {stem: file for stem, file in by_stem.items() if EXPECTED.fullmatch(stem) and stem not in fitter.specs}
    others = {stem: file for stem, file in by_stem.items() if stem not in outputs}
    if not others:
        return list(files)
    if others.keys() <= {*fitter.specs, LABELS} or all(map(_KERAS_COLUMN.fullmatch, others)) or len(others) == 1:
        return [by_stem] if outputs or len(others) > 1 or others.keys() <= fitter.specs.keys() else list(files)
    numbered = {found[1]: file for stem, file in others.items() if (found := _INPUT.fullmatch(stem))}
    if len(numbered) == len(others) and len(fitter.required) > 1:
        return [dict(zip(fitter.first_inputs(len(others), str(folder)), others.values(), strict=True)) | outputs]
    if not outputs:
        return list(files)
    by_number = {re.sub(r"\D", "", stem): file for stem, file in outputs.items()}
    if len(numbered) < len(others) or by_number.keys() != numbered.keys():
        raise UsageError(
            f"it is not clear which inputs in {folder} go with {listing(outputs, 3)}. "
            "Name them input_0.npy and output_0.npy, and so on."
        )
    name = fitter.first_inputs(1, str(folder))[0]
    return [{name: file, "expected": by_number[number]} for number, file in numbered.items()]


@contextlib.contextmanager
def _opened(group: _Group) -> Iterator[Table]:
    with contextlib.ExitStack() as stack:
        if isinstance(group, Path):
            yield stack.enter_context(open_table(group))
            return
        tables = {name: stack.enter_context(open_table(file)) for name, file in group.items()}
        yield {name: table[0] for name, table in tables.items() if isinstance(table, list)}


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _natural_order(path: Path) -> list[str | int]:
    """Make a sort key that puts 2.npy before 10.npy."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]
