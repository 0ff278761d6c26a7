"""Cutting a table of arrays into samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.data.columns import Table
from convcheck.data.fitting import Fitter
from convcheck.data.sample import Sample
from convcheck.errors import UsageError, counted, listing
from convcheck.tensors import Array


@dataclass(frozen=True)
class Batching:
    size: int | None = None
    """`--batch-size`."""
    default: int | None = 1
    """The size where neither the user nor the model has one. None keeps the arrays whole."""


class Batches:
    """An array that has exactly its input's fixed shape goes into every sample. The others go by rows."""

    def __init__(
        self, table: Table, where: str, fitter: Fitter, batching: Batching, row_names: Sequence[str] = ()
    ) -> None:
        self._where, self._fitter, self._row_names = where, fitter, row_names
        if isinstance(table, dict):
            fed = [(role, table[key]) for key, role in fitter.roles(list(table), where).items()]
        else:
            ends_in_classes = bool(table) and len(table[-1].shape) < 2 and table[-1].dtype.kind in "iu"
            fed = list(zip(fitter.positions(len(table), where, ends_in_classes), table, strict=True))
        self._labels = next((column for role, column in fed if role is None), None)
        self._columns = {role: column for role, column in fed if role is not None}
        specs = {name: fitter.specs[name] for name in self._columns}
        self._cut = [n for n, c in self._columns.items() if c.shape and c.shape != specs[n].fixed_shape]
        # With one more axis than its input, an array is a stack of whole samples.
        self._stacked = {
            n
            for n in self._cut
            if len(self._columns[n].shape) - 1 == len(specs[n].shape or ()) and specs[n].shape is not None
        }
        own = {name: (specs[name].shape or (None,))[0] for name in self._cut if name not in self._stacked}
        fixed = {size for size in own.values() if isinstance(size, int)}
        self._is_fixed = bool(fixed)
        size = min(fixed) if fixed else batching.size or (1 if self._stacked else batching.default)
        if batching.size and fixed - {batching.size}:
            raise UsageError(f"the model has a fixed batch of {size}. Leave --batch-size out.")
        self._steps = {name: 1 if name in self._stacked else size or self._columns[name].shape[0] for name in self._cut}
        self._steps |= {name: dim for name, dim in own.items() if isinstance(dim, int)}
        self._check_shapes()
        counts = {math.ceil(self._columns[name].shape[0] / step) for name, step in self._steps.items()}
        rows = {self._columns[name].shape[0] for name in own}
        if len(counts) > 1 or (len(rows) > 1 and not fixed):
            self._steps = self._as_one_sample()
            counts = {1}
        self.count = max(counts, default=1)

    def __iter__(self) -> Iterator[Sample]:
        whole = {
            name: self._fitter.fit(name, column.whole(), self._where)
            for name, column in self._columns.items()
            if name not in self._steps
        }
        for number in range(self.count):
            name = self._name(number)
            inputs = {
                key: whole[key] if key in whole else self._fitter.fit(key, self._batch(key, number), name)
                for key in self._columns
            }
            yield Sample(inputs, name, self._labels_of(number), is_slice=self.count > 1 and not self._row_names)

    def _check_shapes(self) -> None:
        for name, step in self._steps.items():
            shape = self._columns[name].shape
            if not shape[0]:
                raise UsageError(f"input '{name}' in {self._where} has no rows. Give at least one sample.")
            if not self._fitter.specs[name].admits(shape[1:] if name in self._stacked else (step, *shape[1:])) or (
                name not in self._stacked and self._is_fixed and shape[0] < step
            ):
                raise self._fitter.misfit(name, shape, self._where)

    def _as_one_sample(self) -> dict[str, int]:
        """Arrays of different lengths have no rows in common, so they can only be one sample."""
        symbols = [(self._fitter.specs[name].shape or (None,))[0] for name in self._cut]
        named = [symbol for symbol in symbols if symbol is not None]
        if len(set(named)) < len(named) or not all(
            self._fitter.specs[n].admits(c.shape) for n, c in self._columns.items()
        ):
            lengths = listing(f"'{name}' has {counted(self._columns[name].shape[0], 'row')}" for name in self._cut)
            raise UsageError(
                f"the arrays in {self._where} differ in length: {lengths}. Give each input the same number."
            )
        self._fitter.notes[f"the arrays in {self._where} differ in length, so they were fed as one sample"] = None
        return {}

    def _span(self, name: str, number: int) -> tuple[int, int]:
        step = self._steps[name]
        return number * step, min((number + 1) * step, self._columns[name].shape[0])

    def _name(self, number: int) -> str:
        start, stop = self._span(next(iter(self._steps)), number) if self._steps else (0, len(self._row_names))
        if self._row_names:
            return self._row_names[start] + (f" to {self._row_names[stop - 1]}" if stop - start > 1 else "")
        if self.count == 1:
            return self._where
        return f"{self._where}[{start}]" if stop - start == 1 else f"{self._where}[{start}:{stop}]"

    def _batch(self, name: str, number: int) -> Array:
        rows = self._columns[name].rows(*self._span(name, number))
        if name in self._stacked:
            return np.asarray(rows[0])
        if self._is_fixed and len(rows) < self._steps[name]:
            self._fitter.notes["the last batch was short, and was filled up by repeating its rows"] = None
            return np.resize(rows, (self._steps[name], *rows.shape[1:]))
        return rows

    def _labels_of(self, number: int) -> Array | None:
        labels = self._labels
        if labels is None or self.count == 1:
            return None if labels is None else labels.whole()
        first = next(iter(self._steps))
        if labels.shape[:1] != self._columns[first].shape[:1]:
            raise UsageError(
                f"{self._where} has {counted(self._columns[first].shape[0], 'row')} of '{first}' and labels of shape "
                f"{labels.shape}. Give one label for each row."
            )
        return labels.rows(*self._span(first, number))
