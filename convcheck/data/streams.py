"""Wrappers that truncate or filter a dataset, look ahead in it, or replay one that can be read only once."""

import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from pathlib import Path

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError


def limited(dataset: Dataset, limit: int | None) -> Dataset:
    """Keep only the first `limit` samples. None keeps them all."""
    if limit is None:
        return dataset
    size = None if dataset.size is None else min(dataset.size, limit)
    return dataclasses.replace(dataset, samples=lambda: itertools.islice(dataset.samples(), limit), size=size)


def in_sequences(dataset: Dataset, steps: int) -> Dataset:
    """Make each run of so many samples one, with the others as its later calls. The last run may be shorter."""

    def samples() -> Iterator[Sample]:
        stream = dataset.samples()
        for first in stream:
            yield dataclasses.replace(first, later=tuple(one.inputs for one in itertools.islice(stream, steps - 1)))

    return dataclasses.replace(dataset, samples=samples, size=dataset.size and -(-dataset.size // steps))


def peek(dataset: Dataset) -> tuple[Sample, Dataset]:
    """Read the first sample. Return it, and a dataset that still starts with it."""
    rest = dataset.samples()
    first = next(rest, None)
    if first is None:
        raise UsageError("the data holds no samples. Give at least one; an iterator may have been used up.")
    if dataset.repeatable:
        return first, dataset
    return first, dataclasses.replace(dataset, samples=lambda: itertools.chain([first], rest))


def spooled(dataset: Dataset, path: Path) -> Dataset:
    """Make the dataset repeatable. If it is not, each sample is saved to `path`, a private file, as it is read."""
    if dataset.repeatable:
        return dataset
    unread = dataset.samples()
    path.touch()

    def samples() -> Iterator[Sample]:
        with path.open("r+b") as file:
            while file.peek(1):
                yield pickle.load(file)
            for sample in unread:
                pickle.dump(sample, file)
                file.flush()
                yield sample

    return dataclasses.replace(dataset, samples=samples, repeatable=True)
