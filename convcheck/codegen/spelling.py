"""The only ways in which text from a model reaches source code: as a cleaned name, comment or literal."""

import builtins
import keyword
import math
import re
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from convcheck.errors import ConvcheckError
from convcheck.graph.model import fresh_name

_LONGEST_NAME = 60


class Names:
    """Identifiers that differ from one another, from Python's own, and from `reserved`."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*keyword.kwlist, *(name for name in dir(builtins) if name != "input"), "self", *reserved}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        stem = identifier(wanted)
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        name = fresh_name(stem if count == 1 else f"{stem}_{count}", self._taken)
        self._taken.add(name)
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._taken


def identifier(text: str) -> str:
    cleaned = re.sub(r"[^a-zA-Z0-9]+", "_", text).strip("_")[-_LONGEST_NAME:].lstrip("_")
    return cleaned if cleaned[:1].isalpha() else f"layer_{cleaned}".rstrip("_")


def remark(text: str) -> str:
    """Fit for a comment or a docstring."""
    return re.sub(r"[^a-zA-Z0-9_ .,:;/()?'=+-]", "?", text)


def literal(value: Any) -> str:
    """A float that float32 holds is written with the few digits that tell it apart in float32."""
    if isinstance(value, list | tuple):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if not isinstance(value, float):
        return ascii(value)
    if not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    with np.errstate(over="ignore"):
        return repr(float(str(narrow))) if float(narrow := np.float32(value)) == value else repr(value)


def call(function: str, *arguments: str, **keywords: Any) -> str:
    """`keywords` are Python values, and those that are None are left out."""
    named = (f"{name}={literal(value)}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def formatted(source: str) -> str:
    """By ruff, with no settings of the user's, so that it is the same on every run."""
    command = [sys.executable, "-P", "-m", "ruff", "format", "--isolated", "--no-cache", "--line-length", "120", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ConvcheckError(f"ruff cannot format the generated source: {done.stderr.strip()}")
    return done.stdout
