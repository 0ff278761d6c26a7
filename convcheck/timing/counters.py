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
_HARDWARE_EVENTS = {"cycles": 0, "instructions": 1, "cache-misses": 3, "branch-misses": 5}
_USER_SPACE_ONLY = 0b110_0000
_ATTRIBUTE_BYTES = 64


class Counters:
    """A context manager that counts hardware events. Threads that start after it was made are not counted."""

    def __init__(self) -> None:
        if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
            raise Unavailable("CPU performance counters are read only on Linux, on x86-64 and AArch64")
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        results = {name: [_open(event, thread) for thread in threads] for name, event in _HARDWARE_EVENTS.items()}
        self._descriptors: dict[str, list[int]] = {}
        for name, numbers in results.items():
            if opened := [number for number in numbers if number >= 0]:
                self._descriptors[name] = opened
        if not self._descriptors:
            cause = os.strerror(-max(results["cycles"]))
            raise Unavailable(
                f"this machine gives no CPU performance counters ({cause}). Virtual machines often have none; "
                "elsewhere, kernel.perf_event_paranoid must be 2 or less"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptors in self._descriptors.values():
            for descriptor in descriptors:
                os.close(descriptor)

    def read(self) -> dict[str, int]:
        """Read each counter, summed over the threads."""
        return {name: sum(map(_read, descriptors)) for name, descriptors in self._descriptors.items()}


def _read(descriptor: int) -> int:
    return int.from_bytes(os.read(descriptor, 8), sys.byteorder)


def _open(event: int, thread: int) -> int:
    """Open one counter on one thread. Return its file descriptor, or the negated errno."""
    fields = struct.pack("IIQQQQQ", 0, _ATTRIBUTE_BYTES, event, 0, 0, 0, _USER_SPACE_ONLY)
    attributes = ctypes.create_string_buffer(fields.ljust(_ATTRIBUTE_BYTES, b"\0"))
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(_SYSTEM_CALLS[platform.machine()], attributes, thread, -1, -1, 0)
    return descriptor if descriptor >= 0 else -ctypes.get_errno()
