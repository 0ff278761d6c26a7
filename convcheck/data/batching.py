"""Splitting a table of arrays into samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.data.columns import Column, Table
from convcheck.data.fitting import EXPECTED, Fitter
from convcheck.data.sample import Sample
from convcheck.errors import UsageError, counted, listing
from convcheck.tensors import Array, Dim, Tensors


@dataclass(frozen=True)
class Batching:
    """The batch size to use if the model does not fix one."""

    size: int | None = None
    """`--batch-size`."""
    default: int | None = 1
    """The size to use without `--batch-size`. None keeps the arrays whole."""


class Batches:
    """The samples in one table of arrays.

    Each array is fed in one of three ways:

    - whole, in every sample, if it is a scalar or has exactly its input's fixed shape;
    - stacked, one row for each sample, if it has one more axis than its input;
    - batched, several rows for each sample, in all other cases.
    """

    def __init__(
        self,
        table: Table,
        where: str,
        fitter: Fitter,
        batching: Batching,
        row_names: Sequence[str] = (),
        may_hold_outputs: bool = False,
    ) -> None:
        self._where = where
        self._fitter = fitter
        self._row_names = row_names
        table, self._expected = _without_outputs(table, fitter) if may_hold_outputs else (table, {})
        self._columns, self._labels = _match_columns(table, where, fitter)
        split = [name for name in self._columns if not self._is_whole(name)]
        self._stacked = {name for name in split if self._is_stacked(name)}
        batched = [name for name in split if name not in self._stacked]
        fixed_batches = {name: dim for name in batched if isinstance(dim := self._batch_dim(name), int)}
        self._has_fixed_batch = bool(fixed_batches)

        self._rows_per_sample = self._choose_rows_per_sample(split, fixed_batches, batching)
        self._check_shapes()
        counts = {math.ceil(self._row_count(name) / rows) for name, rows in self._rows_per_sample.items()}
        lengths = {self._row_count(name) for name in batched}
        self.count = max(counts, default=1)
        """The number of samples."""
        if len(counts) > 1 or (len(lengths) > 1 and not self._has_fixed_batch):
            self._feed_as_one_sample()

    def __iter__(self) -> Iterator[Sample]:
        whole = {
            name: self._fitter.fit(name, column.whole(), self._where)
            for name, column in self._columns.items()
            if name not in self._rows_per_sample
        }
        is_slice = self.count > 1 and not self._row_names
        for number in range(self.count):
            sample_name = self._sample_name(number)
            inputs = {}
            for name in self._columns:
                if name in whole:
                    inputs[name] = whole[name]
                else:
                    inputs[name] = self._fitter.fit(name, self._read_batch(name, number), sample_name)
            yield Sample(inputs, sample_name, self._read_labels(number), self._read_expected(number), is_slice)

    @property
    def has_outputs(self) -> bool:
        return bool(self._expected)

    def _is_whole(self, name: str) -> bool:
        shape = self._columns[name].shape
        return not shape or shape == self._fitter.specs[name].fixed_shape

    def _is_stacked(self, name: str) -> bool:
        input_shape = self._fitter.specs[name].shape
        return input_shape is not None and len(self._columns[name].shape) == len(input_shape) + 1

    def _batch_dim(self, name: str) -> Dim:
        """Get the first dimension of the model's input."""
        shape = self._fitter.specs[name].shape
        return shape[0] if shape else None

    def _row_count(self, name: str) -> int:
        return self._columns[name].shape[0]

    def _choose_rows_per_sample(
        self, names: list[str], fixed_batches: dict[str, int], batching: Batching
    ) -> dict[str, int]:
        size: int | None
        if fixed_batches:
            size = min(fixed_batches.values())
            if batching.size and set(fixed_batches.values()) != {batching.size}:
                raise UsageError(f"the model has a fixed batch of {size}. Leave --batch-size out.")
        elif batching.size:
            size = batching.size
        elif self._stacked:
            size = 1
        else:
            size = batching.default

        rows = {}
        for name in names:
            if name in self._stacked:
                rows[name] = 1
            elif name in fixed_batches:
                rows[name] = fixed_batches[name]
            else:
                rows[name] = size or self._row_count(name)
        return rows

    def _check_shapes(self) -> None:
        for name, rows in self._rows_per_sample.items():
            shape = self._columns[name].shape
            spec = self._fitter.specs[name]
            if not shape[0]:
                raise UsageError(f"input '{name}' in {self._where} has no rows. Give at least one sample.")
            if name in self._stacked:
                fits = spec.admits(shape[1:])
            else:
                is_too_short = self._has_fixed_batch and shape[0] < rows
                fits = spec.admits((rows, *shape[1:])) and not is_too_short
            if not fits:
                raise self._fitter.shape_mismatch(name, shape, self._where)

    def _feed_as_one_sample(self) -> None:
        """Feed every array whole, because arrays of different lengths cannot be split row by row.

        Raise `UsageError` if the model does not take them whole, or needs them to have the same length.
        """
        split = list(self._rows_per_sample)
        batch_dims = [dim for dim in map(self._batch_dim, split) if dim is not None]
        shares_a_batch_dim = len(set(batch_dims)) < len(batch_dims)
        fits_whole = all(self._fitter.specs[name].admits(column.shape) for name, column in self._columns.items())
        if shares_a_batch_dim or not fits_whole:
            lengths = listing(f"'{name}' has {counted(self._row_count(name), 'row')}" for name in split)
            raise UsageError(
                f"the arrays in {self._where} differ in length: {lengths}. Give each input the same number of rows."
            )
        self._fitter.add_note(f"the arrays in {self._where} differ in length, so they were fed as one sample")
        self._rows_per_sample = {}
        self.count = 1

    def _row_range(self, name: str, number: int) -> tuple[int, int]:
        """Get the start and stop of the rows that go into sample `number`."""
        rows = self._rows_per_sample[name]
        return number * rows, min((number + 1) * rows, self._row_count(name))

    def _sample_name(self, number: int) -> str:
        if self._rows_per_sample:
            start, stop = self._row_range(next(iter(self._rows_per_sample)), number)
        else:
            start = 0
            stop = len(self._row_names)
        if self._row_names and stop - start > 1:
            return f"{self._row_names[start]} to {self._row_names[stop - 1]}"
        if self._row_names:
            return self._row_names[start]
        if self.count == 1:
            return self._where
        return f"{self._where}[{start}]" if stop - start == 1 else f"{self._where}[{start}:{stop}]"

    def _read_batch(self, name: str, number: int) -> Array:
        rows = self._columns[name].rows(*self._row_range(name, number))
        if name in self._stacked:
            return np.asarray(rows[0])
        batch_size = self._rows_per_sample[name]
        if self._has_fixed_batch and len(rows) < batch_size:
            self._fitter.add_note("the last batch was short, and was filled up by repeating its rows")
            return np.resize(rows, (batch_size, *rows.shape[1:]))
        return rows

    def _read_expected(self, number: int) -> Tensors | None:
        if self.count == 1 and not self._stacked:
            return {name: column.whole() for name, column in self._expected.items()} or None
        first = next(iter(self._rows_per_sample))
        expected = {}
        for name, column in self._expected.items():
            if column.shape[:1] != (self._row_count(first),):
                raise UsageError(
                    f"{self._where} has {counted(self._row_count(first), 'row')} of '{first}' and outputs of shape "
                    f"{column.shape}. Give the outputs of each row, or take them out."
                )
            rows = column.rows(*self._row_range(first, number))
            if first in self._stacked:
                expected[name] = np.asarray(rows[0])
            else:  # The inputs' last batch may have been filled up.
                size = self._rows_per_sample[first] if self._has_fixed_batch else len(rows)
                expected[name] = np.resize(rows, (size, *rows.shape[1:]))
        return expected or None

    def _read_labels(self, number: int) -> Array | None:
        if self._labels is None:
            return None
        if self.count == 1:
            return self._labels.whole()
        first = next(iter(self._rows_per_sample))
        if self._labels.shape[:1] != (self._row_count(first),):
            raise UsageError(
                f"{self._where} has {counted(self._row_count(first), 'row')} of '{first}' and labels of shape "
                f"{self._labels.shape}. Give one label for each row."
            )
        return self._labels.rows(*self._row_range(first, number))


def _without_outputs(table: Table, fitter: Fitter) -> tuple[Table, dict[str, Column]]:
    """Take out the arrays that are named as the model's outputs are saved. Those are paired by their order."""
    if not isinstance(table, dict) or all(map(EXPECTED.fullmatch, table)):
        return table, {}
    names = [name for name in table if EXPECTED.fullmatch(name) and name not in fitter.specs]
    names.sort(key=lambda name: (len(name), name))
    rest = {name: column for name, column in table.items() if name not in names}
    return rest, {f"output.{number}": table[name] for number, name in enumerate(names)}


def _match_columns(table: Table, where: str, fitter: Fitter) -> tuple[dict[str, Column], Column | None]:
    """Return the column for each of the model's inputs, and the column of labels if there is one."""
    if isinstance(table, dict):
        matches = fitter.match_by_name(list(table), where)
        columns = {name: table[key] for key, name in matches.items()}
        for key in [key for key, name in matches.items() if name is None and key.startswith("arr_")]:
            _require_labels(key, table[key], where)
    else:
        last_may_be_labels = bool(table) and len(table[-1].shape) < 2 and table[-1].dtype.kind in "iu"
        names = fitter.match_by_position(len(table), where, last_may_be_labels)
        columns = dict(zip(names, table, strict=True))
    inputs = {name: column for name, column in columns.items() if name is not None}
    return inputs, columns.get(None)


def _require_labels(key: str, column: Column, where: str) -> None:
    """An array with no name may as well hold outputs, which would then be dropped unnoticed."""
    first_rows = column.rows(0, min(column.shape[0], 64)) if column.shape else column.whole()
    if first_rows.dtype.kind == "f" and (first_rows % 1 != 0).any():
        raise UsageError(
            f"the array '{key}' in {where} is no input, and holds no class labels. If it holds the model's outputs, "
            "save it as `expected`, as in np.savez(path, x=x, expected=y). If not, take it out."
        )
