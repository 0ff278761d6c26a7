"""The lines of a model's own code that one run goes through."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from convcheck.graph.origin import is_framework

_MAX_LINES = 200_000


def lines_run(run: Callable[[], object]) -> list[str]:
    """Call `run`, and list each line outside the frameworks as it starts, as `file:line`."""
    lines: list[tuple[str, int]] = []
    is_skipped = functools.cache(is_framework)

    def on_event(frame: FrameType, event: str, _: object) -> Any:
        if is_skipped(frame.f_code.co_filename) or len(lines) >= _MAX_LINES:
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        elif event == "return" and frame.f_back is not None and not is_skipped(frame.f_back.f_code.co_filename):
            lines.append((frame.f_back.f_code.co_filename, frame.f_back.f_lineno))  # A test may call a function.
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        run()
    finally:
        sys.settrace(previous)
    return [f"{Path(file).name}:{line}" for file, line in lines]
