"""The lines that a run passes to its `progress` callback."""

from collections.abc import Callable
from typing import Literal, Self

Kind = Literal["opening", "stage", "count"]
"""`opening` is said while the model loads, `stage` once for each later step, and `count` for every sample."""


class ProgressLine(str):
    """A line of text, with a `kind` by which a display can thin the lines out."""

    kind: Kind

    def __new__(cls, text: str, kind: Kind = "stage") -> Self:
        line = super().__new__(cls, text)
        line.kind = kind
        return line


Progress = Callable[[ProgressLine], None]
"""A callback such as `print`. Any function of a `str` will do."""


def report_progress(progress: Progress | None, text: str, kind: Kind = "stage") -> None:
    if progress is not None:
        progress(ProgressLine(text, kind))
