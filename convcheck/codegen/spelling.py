"""Identifiers, comments and literals for generated source. Text from a model must pass through one of these."""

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
    """A supply of unique identifiers, which avoids Python's keywords and builtins and the names in `reserved`."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        builtin_names = set(dir(builtins)) - {"input"}
        self._taken = {*keyword.kwlist, *builtin_names, "self", *reserved}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """Return an unused identifier that resembles `wanted`."""
        stem = identifier(wanted)
        count = self._counts.get(stem, 0) + 1
        self._counts[stem] = count
        name = fresh_name(stem if count == 1 else f"{stem}_{count}", self._taken)
        self._taken.add(name)
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._taken


def identifier(text: str) -> str:
    """Sanitize `text` into a Python identifier. A long text keeps only its end."""
    name = re.sub(r"[^a-zA-Z0-9]+", "_", text).strip("_")
    name = name[-_LONGEST_NAME:].lstrip("_")
    return name if name[:1].isalpha() else f"layer_{name}".rstrip("_")


def remark(text: str) -> str:
    """Sanitize `text` for a comment or a docstring."""
    return re.sub(r"[^a-zA-Z0-9_ .,:;/()?'=+-]", "?", text)


def literal(value: Any) -> str:
    """Write a Python value as source. A float that is exact in float32 gets only the digits that float32 needs."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        items = ", ".join(map(literal, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if not isinstance(value, float):
        return ascii(value)
    if not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    with np.errstate(over="ignore"):
        as_float32 = np.float32(value)
    # The short form of the largest float32 lies beyond it, and torch refuses that as an overflow.
    if float(as_float32) == value and abs(as_float32) < np.finfo(np.float32).max:
        return repr(float(str(as_float32)))
    return repr(value)


def call(function: str, *arguments: str, **keywords: Any) -> str:
    """Write a call. `arguments` are source text. `keywords` are Python values, and any that is None is left out."""
    named = (f"{name}={literal(value)}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def formatted(source: str) -> str:
    """Format the source with ruff. The user's settings are ignored, so that the result is the same on every run."""
    command = [sys.executable, "-P", "-m", "ruff", "format", "--isolated", "--no-cache", "--line-length", "120", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if process.returncode:
        raise ConvcheckError(f"ruff cannot format the generated source: {process.stderr.strip()}")
    return process.stdout
