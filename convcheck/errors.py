"""The errors that convcheck raises on purpose."""

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal, Self

if TYPE_CHECKING:
    from convcheck.results import Region, Report

Status = Literal["pass", "fail", "inconclusive", "unsupported", "unavailable", "crashed"]

_OUT_OF_ROOM = re.compile(
    "No space left|Disk quota exceeded|File too large|requested and .* written|Too many open files"
    "|allocate memory|bad_alloc"
)


class ConvcheckError(Exception):
    """The base of every error below."""


class UsageError(ConvcheckError, ValueError):
    """Bad usage or input. The message names the cause and the remedy."""


class CannotResume(UsageError):
    """The checkpoint is damaged, or belongs to another run. Starting from the first sample would work."""


class ConversionError(ConvcheckError, AssertionError):
    """The model that `convert` wrote did not pass. `report` says why."""

    def __init__(self, report: "Report") -> None:
        super().__init__(f"{report.headline}\n{report}")
        self.report = report


class CheckStopped(ConvcheckError):
    """An error that ends one check with `status`, and leaves the others running."""

    status: ClassVar[Status]
    is_accident = False
    """Whether the machine was the cause, and not the model: a killed process, a time limit, a full disk or RAM."""

    traceback = ""
    """The frames of the user's code that led to it."""

    def as_accident(self, is_accident: bool = True) -> Self:
        self.is_accident = is_accident
        return self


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


def as_stop(error: Exception) -> ConvcheckError:
    """Turn what a plug-in has raised into one of our errors, and mark it if it comes from a lack of disk or RAM."""
    ours = error if isinstance(error, ConvcheckError) else Crashed(brief(error))
    return ours.as_accident() if isinstance(ours, CheckStopped) and is_out_of_room(error) else ours


def is_out_of_room(error: BaseException | None) -> bool:
    """Tell whether an error, or one that led to it, is for lack of disk or RAM. Libraries use the system's words."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or _OUT_OF_ROOM.search(str(error)):
        return True
    return is_out_of_room(error.__cause__ or error.__context__)


def brief(error: BaseException, limit: int = 300) -> str:
    """Shorten another library's exception, whose text can run to pages, to one line."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    # TorchScript and TVM put a traceback of their own ahead of the cause.
    line = lines[-1] if "Traceback" in text else lines[0]
    if not isinstance(error, ConvcheckError) and not re.match(r"[\w.]*Error:", line):
        line = f"{type(error).__name__}: {line}".removesuffix(": ")
    if len(line) > limit:
        line = line[: limit - 1] + "…"
    return line.rstrip(".")


def listing(items: Iterable[str], limit: int = 8, separator: str = ", ") -> str:
    """Join at most `limit` items, as in `a, b and 3 more`."""
    items = list(items)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + rest


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, as in `1 node` and `2 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Offer the choice nearest to a misspelt word, as a sentence with a leading space. Empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""
