"""A run's scratch folder. The run holds a lock in it, so the next run can tell if it was killed, and clear it."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from convcheck.errors import UsageError

_PREFIX = "convcheck-"
_LOCK = "run.lock"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    if sys.platform == "win32":
        raise UsageError("convcheck does not run on Windows itself. Run it under WSL, or on Linux.")
    import fcntl

    with contextlib.ExitStack() as stack:
        try:
            _clear_abandoned(Path(tempfile.gettempdir()))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
            # The lock gets its name only once it is held, or another run could clear this folder in between.
            lock = stack.enter_context((folder / f"new-{_LOCK}").open("w"))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(folder / _LOCK)
        except OSError as error:
            raise UsageError(f"cannot make a scratch folder: {error.strerror}. Set TMPDIR to one with room.") from error
        yield folder


def _clear_abandoned(parent: Path) -> None:
    import fcntl

    for path in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), path.open() as lock:
            if path.parent.lstat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)
