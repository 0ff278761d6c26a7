"""The process that workers are forked from: `python -m convcheck.workers.fork_server DESCRIPTOR PARENT`.

It imports libraries once for all of them. It never sees a model or a user's code, so each worker still starts clean.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from pathlib import Path
from typing import NoReturn

from convcheck import registry
from convcheck.workers import memory, serve
from convcheck.workers.forking import NUMBER, Fork

_POLL_SECONDS = 0.25


class _Server:
    def __init__(self, connection: Connection, parent: int) -> None:
        self._connection = connection
        self._parent = parent
        self._statuses: dict[int, socket.socket] = {}
        self._first_environment = dict(os.environ)
        self._first_path = list(sys.path)

    def run(self) -> None:
        """Serve until the parent ends, or has hung up and its last worker has ended."""
        signal.signal(signal.SIGCHLD, lambda *_: self._report_exits())
        while os.getppid() == self._parent and (self._statuses or not self._connection.closed):
            if self._connection.closed:
                time.sleep(_POLL_SECONDS)
            elif self._connection.poll(_POLL_SECONDS):
                self._answer()
            self._report_exits()
        for pid in list(self._statuses):
            serve.kill_group(pid)

    def _answer(self) -> None:
        try:
            request = self._connection.recv()
        except (EOFError, OSError):
            self._connection.close()
            return
        if isinstance(request, Fork):
            self._fork(request)
        else:
            _import_all(request)

    def _fork(self, request: Fork) -> None:
        with socket.socket(fileno=os.dup(self._connection.fileno())) as channel:
            descriptor, log, status_descriptor = recvfds(channel, 3)
        status = socket.socket(fileno=status_descriptor)
        # A thread that an import has started would be missing in the copy, along with the locks that it holds.
        can_be_copied = len(list(Path("/proc/self/task").iterdir())) == 1
        server = os.getpid()
        pid = os.fork()
        if not pid:
            self._connection.close()
            for inherited in (status, *self._statuses.values()):
                inherited.close()
            self._become_worker(request, descriptor, log, server, can_be_copied)
        with contextlib.suppress(OSError):  # The worker does this too. Its group must be there before its id is known.
            os.setpgid(pid, pid)
        os.close(descriptor)
        os.close(log)
        try:
            status.send(NUMBER.pack(pid))
        except OSError:  # The run was stopped while this request waited.
            serve.kill_group(pid)
        self._statuses[pid] = status
        self._report_exits()

    def _become_worker(self, request: Fork, descriptor: int, log: int, server: int, can_be_copied: bool) -> NoReturn:
        code = 1
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
            os.close(log)
            os.chdir(request.folder)
            if not can_be_copied:
                os.set_inheritable(descriptor, True)
                os.execve(sys.executable, serve.command(descriptor, server, request.name), request.environment)
            self._take_settings(request)
            _seed_anew()
            serve.main(descriptor, server, request.name)
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _take_settings(self, request: Fork) -> None:
        """Look like a process that was started for this request, and has then imported the libraries."""
        own_scratch = self._first_environment["TMPDIR"]
        set_by_imports = {
            name: value
            for name, value in os.environ.items()
            if name not in self._first_environment and not value.startswith(own_scratch)
        }
        os.environ.clear()
        os.environ.update(set_by_imports | request.environment)
        tempfile.tempdir = None
        added_by_imports = [entry for entry in sys.path if entry not in self._first_path]
        sys.path[:] = [*request.python_path, *added_by_imports]
        sys.path_importer_cache.clear()

    def _report_exits(self) -> None:
        for pid in list(self._statuses):
            with contextlib.suppress(OSError):  # The signal's handler may have got here first.
                ended, wait_status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with self._statuses.pop(pid) as status:
                        status.send(NUMBER.pack(os.waitstatus_to_exitcode(wait_status)))


def _import_all(modules: Iterable[str]) -> None:
    for module in (*registry.own_frontend_modules(), *modules):
        with contextlib.suppress(Exception):  # The worker that needs it fails in the same way, and reports that.
            importlib.import_module(module)
    if schemas := sys.modules.get("onnx.defs"):  # The first use registers them all, which takes 20 ms.
        schemas.has("Add")
    gc.freeze()  # A worker's collections would write to every shared page, and take a long time.


def _seed_anew() -> None:
    """Two workers that draw unseeded weights must not get the same ones. Python's own generator sees to that itself."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    gc.set_threshold(memory.OBJECTS_BETWEEN_COLLECTIONS)
    _Server(Connection(descriptor), parent).run()
    os._exit(0)  # Unloading the libraries would take seconds.
