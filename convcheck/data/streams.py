"""Looking ahead in a dataset, cutting it short, and replaying one that can be read only once."""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError
from convcheck.tensors import Tensors


def limited(dataset: Dataset, most: int | None) -> Dataset:
    if most is None:
        return dataset
    size = None if dataset.size is None else min(dataset.size, most)
    return dataclasses.replace(dataset, samples=lambda: itertools.islice(dataset.samples(), most), size=size)


def only(dataset: Dataset, fits: Callable[[Tensors], bool], note: str) -> Dataset:
    """`note` is added if a sample is left out."""

    def samples() -> Iterator[Sample]:
        for sample in dataset.samples():
            if fits(sample.inputs):
                yield sample
            else:
                dataset.notes[note] = None

    return dataclasses.replace(dataset, samples=samples)


def peek(dataset: Dataset) -> tuple[Sample, Dataset]:
    """The first sample, and the dataset with that sample still in it."""
    rest = dataset.samples()
    first = next(rest, None)
    if first is None:
        raise UsageError("the data holds no samples. Give at least one; an iterator may have been used up.")
    return first, dataset if dataset.repeatable else dataclasses.replace(
        dataset, samples=lambda: itertools.chain([first], rest)
    )


def spooled(dataset: Dataset, path: Path) -> Dataset:
    """A repeatable dataset. One that is not is written to `path`, a private file, as it is read."""
    if dataset.repeatable:
        return dataset
    fresh = dataset.samples()
    path.touch()

    def samples() -> Iterator[Sample]:
        with path.open("r+b") as file:
            while file.peek(1):
                yield pickle.load(file)
            for sample in fresh:
                pickle.dump(sample, file)
                file.flush()
                yield sample

    return dataclasses.replace(dataset, samples=samples, repeatable=True)
