"""The errors that convcheck raises on purpose."""

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from convcheck.results import Region, Report

Status = Literal["pass", "fail", "inconclusive", "unsupported", "unavailable", "crashed"]


class ConvcheckError(Exception):
    """The base of every error below."""


class UsageError(ConvcheckError, ValueError):
    """Bad usage or input. The message names the cause and the remedy."""


class ConversionError(ConvcheckError, AssertionError):
    """What `convert` wrote did not pass. `report` says why."""

    def __init__(self, report: "Report") -> None:
        super().__init__(f"{report.headline}\n{report}")
        self.report = report


class CheckStopped(ConvcheckError):
    """Ends one check with `status`, and leaves the others running."""

    status: ClassVar[Status]


class Unsupported(CheckStopped):
    """The model holds something that the backend cannot build."""

    status = "unsupported"


class Unavailable(CheckStopped):
    """This machine lacks a library or a device."""

    status = "unavailable"


class Crashed(CheckStopped):
    """The backend raised, died, hung or ran out of memory."""

    status = "crashed"


class Failed(CheckStopped):
    """The check failed before any output could be compared."""

    status = "fail"

    def __init__(self, message: str, regions: tuple["Region", ...] = ()) -> None:
        super().__init__(message)
        self.regions = regions


def brief(error: BaseException, limit: int = 300) -> str:
    """One line for another library's exception, whose text can run to pages."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    # TorchScript and TVM put a traceback of their own ahead of the cause.
    line = lines[-1] if "Traceback" in text else lines[0]
    if not isinstance(error, ConvcheckError) and not re.match(r"[\w.]*Error:", line):
        line = f"{type(error).__name__}: {line}".removesuffix(": ")
    return (line if len(line) <= limit else line[: limit - 1] + "…").rstrip(".")


def listing(items: Iterable[str], limit: int = 8) -> str:
    """`a, b and 3 more`."""
    items = list(items)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def counted(number: int, noun: str) -> str:
    """`1 node`, `2 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""
