"""Samples, and a stream of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from convcheck.tensors import Array, Tensors


@dataclass(frozen=True)
class Sample:
    """The inputs of one run of the model."""

    inputs: Tensors
    name: str
    """Where to find it again, such as `val.npz[16:24]`."""
    labels: Array | None = None
    expected: Tensors | None = None
    """Outputs that were stored with it."""
    is_slice: bool = False
    """Whether it is one of several that were cut from the rows of an array."""


@dataclass(frozen=True)
class Dataset:
    samples: Callable[[], Iterator[Sample]]
    """Starts a pass over the samples."""
    description: str
    size: int | None = None
    repeatable: bool = True
    """Whether a second pass would give the same samples."""
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set, which reading may add to."""
    stored_in: Path | None = None
    """Where its samples' expected outputs come from, if they have any."""
    is_ours: bool = False
    """Whether reading it runs no code of the user's."""
    fingerprint: str | None = None
    """That of the model which gave those outputs."""
