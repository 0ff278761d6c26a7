"""The CPU's performance counters, over all threads of this process, through Linux's perf_event_open."""

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path
from typing import Self

from convcheck.errors import Unavailable

_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241}
_HARDWARE = {"cycles": 0, "instructions": 1, "cache-misses": 3, "branch-misses": 5}
_USER_SPACE_ONLY = 0b110_0000
_ATTRIBUTE_BYTES = 64


class Counters:
    """A context manager. Threads that start after it was made are not counted."""

    def __init__(self) -> None:
        if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
            raise Unavailable("CPU performance counters are read only on Linux, on x86-64 and AArch64")
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        opened = {name: [_open(event, thread) for thread in threads] for name, event in _HARDWARE.items()}
        self._descriptors = {name: own for name, found in opened.items() if (own := [d for d in found if d >= 0])}
        if not self._descriptors:
            cause = os.strerror(-max(opened["cycles"]))
            raise Unavailable(
                f"this machine gives no CPU performance counters ({cause}). Virtual machines often have none; "
                "elsewhere, kernel.perf_event_paranoid must be 2 or less"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in (descriptor for own in self._descriptors.values() for descriptor in own):
            os.close(descriptor)

    def read(self) -> dict[str, int]:
        return {name: sum(struct.unpack("Q", os.read(d, 8))[0] for d in own) for name, own in self._descriptors.items()}


def _open(event: int, thread: int) -> int:
    """A descriptor, or the negative of the error's number."""
    attributes = struct.pack("IIQQQQQ", 0, _ATTRIBUTE_BYTES, event, 0, 0, 0, _USER_SPACE_ONLY).ljust(
        _ATTRIBUTE_BYTES, b"\0"
    )
    call = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = call(
        _SYSTEM_CALLS[platform.machine()], ctypes.create_string_buffer(attributes), thread, -1, -1, 0
    )
    return descriptor if descriptor >= 0 else -ctypes.get_errno()
