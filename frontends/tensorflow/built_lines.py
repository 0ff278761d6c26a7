"""The lines on which the user's code builds each layer into a functional or Sequential model. Keras keeps none."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import wrapt

from convcheck.graph.origin import own_line

_CREATED: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_CALLED: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Record the lines during the block, from when Keras 3 is imported. It only watches, so no model changes."""
    previous = sys.gettrace()
    is_active = True

    def start(keras: Any) -> None:
        if is_active and hasattr(keras, "Operation"):
            sys.settrace(functools.partial(_on_call, keras.Operation.__init__.__code__))

    wrapt.register_post_import_hook(start, "keras")
    try:
        yield
    finally:
        is_active = False
        sys.settrace(previous)


def _on_call(constructor: CodeType, frame: FrameType, *_: object) -> None:
    if frame.f_code is constructor:
        _CREATED[frame.f_locals["self"]] = own_line(_stack(frame, skipped="__init__")) or own_line(_stack(frame))
    elif frame.f_code.co_name == "symbolic_call" and frame.f_code.co_filename == constructor.co_filename:
        frames = _stack(frame)
        # A Sequential calls all its layers from one line, so the line that creates each says more.
        is_sequential = any(file.endswith("/models/sequential.py") for file, _, _ in frames)
        _CALLED.setdefault(frame.f_locals["self"], []).append("" if is_sequential else own_line(frames))


def line_of(layer: Any, call: int) -> str:
    """Get the line of a layer's call with this number, or else the line that created it."""
    lines = _CALLED.get(layer, [])
    return (lines[call] if call < len(lines) else "") or _CREATED.get(layer, "")


def recorded_operations(model: Any, layers: Sequence[Any]) -> list[Any]:
    """List the operations that are no layers, such as a `+` between two tensors, whose lines are known."""
    known = {id(layer) for layer in layers}
    owners = [owner for owner in (model, *layers) if _CALLED and isinstance(getattr(owner, "operations", 0), list)]
    found = {id(operation): operation for owner in owners for operation in owner.operations}
    return [operation for key, operation in found.items() if key not in known and operation in _CALLED]


def _stack(innermost: FrameType, skipped: str = "") -> list[tuple[str, int, str]]:
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(innermost)]
    return [frame for frame in reversed(frames) if frame[2] != skipped]
