"""The workers of one run, with their log, their scratch folder and their limits."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from convcheck.run import memory
from convcheck.run.worker import Worker

_T = TypeVar("_T")

_WATCH_INTERVAL = 0.1
_STDOUT = 1
_LOG_TAIL = 1 << 20
_MOST_THREADS = 256


class Crew:
    """A context manager. However its block ends, no worker outlives it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._workers: list[Worker] = []
        self._done = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="convcheck-")))
            self._log = stack.enter_context((self.scratch / "log").open("a", buffering=1, errors="replace"))
            stack.callback(self._close_workers)
            self._threads = stack.enter_context(ThreadPoolExecutor(_MOST_THREADS, "convcheck"))
            self._threads.submit(self._watch)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for worker in self._workers:
            worker.kill("the run was stopped")
        self._stack.close()

    def hire(self, name: str) -> Worker:
        """Only from the thread that entered the crew: on Linux a worker ends with the thread that started it."""
        worker = Worker(name, self._log, self.scratch)
        self._workers.append(worker)
        return worker

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Future[_T]:
        """Run something that waits for a worker, side by side with others."""
        return self._threads.submit(function, *arguments)

    @contextlib.contextmanager
    def logging_prints(self) -> Iterator[None]:
        """For an exporter that runs in this process. Its native code writes straight to the descriptor."""
        sys.stdout.flush()
        terminal = os.dup(_STDOUT)
        try:
            os.dup2(self._log.fileno(), _STDOUT)
            with contextlib.redirect_stdout(self._log), contextlib.redirect_stderr(self._log):
                yield
        finally:
            os.dup2(terminal, _STDOUT)
            os.close(terminal)

    def log_tail(self) -> str:
        with (self.scratch / "log").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL))
            return file.read().decode(errors="replace")

    def _close_workers(self) -> None:
        for worker in self._workers:
            worker.close()

    def _watch(self) -> None:
        while not self._done.wait(_WATCH_INTERVAL):
            for worker in list(self._workers):
                if (deadline := worker.deadline) is not None and time.monotonic() > deadline:
                    worker.kill()
            self._relieve_memory()

    def _relieve_memory(self) -> None:
        """Stop a worker that is about to push the machine into swapping."""
        total = memory.total_bytes()
        if memory.available_bytes() > total // 32:
            return
        for worker in list(self._workers):
            with contextlib.suppress(psutil.Error):
                if (used := psutil.Process(worker.process.pid).memory_info().rss) > total // 4:
                    worker.kill(f"it was stopped at {used / 1e9:.1f} GB, with the machine out of memory,")
