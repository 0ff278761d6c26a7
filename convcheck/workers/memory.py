"""How much memory there is, and how many checks fit in it."""

import contextlib
from pathlib import Path

import psutil

_FRAMEWORK_BYTES = 600 << 20
_COPIES_OF_WEIGHTS = 3
_MOST_SIDE_BY_SIDE = 10 << 30
_CGROUP = Path("/sys/fs/cgroup")


def total_bytes() -> int:
    """The machine's memory, or the container's limit."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def available_bytes() -> int:
    return min(psutil.virtual_memory().available, total_bytes())


def is_over_its_share() -> bool:
    """Whether this worker should let go of what it keeps only to save time."""
    return bool(psutil.Process().memory_info().rss > total_bytes() // 6)


def checks_at_once(weight_bytes: int) -> int:
    """Within half of the memory, since the source and the envelope need the rest. A large model's go in turn."""
    return max(1, min(total_bytes() // 2, _MOST_SIDE_BY_SIDE) // (_FRAMEWORK_BYTES + _COPIES_OF_WEIGHTS * weight_bytes))
