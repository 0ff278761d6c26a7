"""A worker process, seen from the process that started it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

from convcheck.errors import Crashed

# Importing a framework beside several others can take this long, whatever limit the user has in mind.
SLOWEST_START = 90.0


class Worker:
    """Holds one object, and calls its methods. Its death or its silence is a `Crashed` for the caller."""

    def __init__(self, name: str, log: IO[str], settings: Mapping[str, str]) -> None:
        self.name = name
        self.deadline: float | None = None
        self._cause: str | None = None
        self._connection, theirs = multiprocessing.Pipe()
        environment = {**settings, "PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in sys.path)}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "convcheck.workers.serve",
                    str(theirs.fileno()),
                    str(os.getpid()),
                    name,
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C then reaches only us, and one signal ends all that it started.
            )

    def hold(self, factory: Callable[..., object], *arguments: Any, limit: float) -> None:
        """Let it make its object. `factory` is a class or a function that it can import."""
        self._exchange((factory, arguments), "starting", max(limit, SLOWEST_START))

    def call(self, method: str, *arguments: Any, doing: str, limit: float) -> Any:
        return self._exchange((method, arguments), doing, limit)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def kill(self, cause: str | None = None) -> None:
        """From any thread. A call that is waiting raises `Crashed` with the cause."""
        self._cause = self._cause or cause
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()

    def _exchange(self, request: object, doing: str, limit: float) -> Any:
        self.deadline = time.monotonic() + limit
        try:
            self._connection.send(request)
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            timed_out = time.monotonic() > self.deadline
            self.kill()
            if timed_out:
                raise Crashed(
                    f"timed out after {limit:g} s while {doing}; if it is only slow, raise --timeout"
                ) from None
            raise Crashed(f"{self._cause or _death(self.process.returncode)} while {doing}") from None
        finally:
            self.deadline = None
        if not succeeded:
            raise value
        return value


def _death(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    if code == -signal.SIGKILL:
        return "its process was killed (SIGKILL), probably for lack of memory,"
    return f"its process died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
