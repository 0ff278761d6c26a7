"""A worker process: `python -m convcheck.workers.serve DESCRIPTOR PARENT NAME`."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from convcheck.errors import ConvcheckError, Crashed, brief

_PR_SET_PDEATHSIG = 1


def serve(connection: Connection, name: str) -> None:
    held: object = None
    while True:
        try:
            target, arguments = connection.recv()
        except EOFError:
            return
        try:
            if isinstance(target, str):
                connection.send((True, getattr(held, target)(*arguments)))
            else:
                held = target(*arguments)
                connection.send((True, None))
        except Exception as error:
            print(f"--- {name} ---\n{traceback.format_exc()}", file=sys.stderr)
            connection.send((False, error if isinstance(error, ConvcheckError) else Crashed(brief(error))))


def _end_with(parent: int) -> None:
    """Even if the parent is killed outright, and this process is stuck in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):  # When memory runs out, the kernel should pick a worker.
            Path("/proc/self/oom_score_adj").write_text("1000")

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    descriptor, parent, name = sys.argv[1:]
    del sys.argv[1:]  # A user's model file may parse its arguments on import.
    os.set_inheritable(int(descriptor), False)
    faulthandler.enable()
    _end_with(int(parent))
    serve(Connection(int(descriptor)), name)
