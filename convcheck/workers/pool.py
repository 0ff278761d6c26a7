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

from convcheck.workers import memory
from convcheck.workers.worker import Worker

_T = TypeVar("_T")

_WATCH_INTERVAL = 0.1
_STDOUT = 1
_LOG_TAIL = 1 << 20
_MOST_THREADS = 256
_THREAD_COUNTS = ("TVM_NUM_THREADS", "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_SETTINGS = {
    "TVM_BIND_THREADS": "0",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would hand each large tensor back to the kernel, and take page faults for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# Idle thread pools must sleep: the other workers need the cores. They spin only for the fraction of a millisecond
# between two operators, since waking a thread costs more than many an operator does.
_SLEEPING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "8000", "TVM_THREAD_POOL_SPIN_COUNT": "800"}


class WorkerPool:
    """A context manager. However its block ends, no worker outlives it."""

    def __init__(self, timeout: float, threads: int | None = None, is_timed: bool = False) -> None:
        """Where workers are timed, one at a time, their thread pools may spin as they would in production."""
        self.timeout = timeout
        usual = min(
            psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1 << 16
        )
        counts = dict.fromkeys(_THREAD_COUNTS, str(threads or usual))
        self._settings = {
            **_SETTINGS,
            **({} if is_timed else _SLEEPING),
            **counts,
            **os.environ,
            **(counts if threads else {}),
        }
        self.threads = int(self._settings["TVM_NUM_THREADS"])
        self._workers: list[Worker] = []
        self._done = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="convcheck-")))
            self._log = stack.enter_context((self.scratch / "log").open("a", buffering=1, errors="replace"))
            stack.callback(self._close_workers)
            self._threads = stack.enter_context(ThreadPoolExecutor(_MOST_THREADS, "convcheck"))
            # Python waits for a pool's threads before `atexit`, where a pool that outlives its block is ended.
            threading.Thread(target=self._watch, daemon=True).start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for worker in self._workers:
            worker.kill("the run was stopped")
        self._stack.close()

    def spawn(self, name: str) -> Worker:
        """Only from the thread that entered the pool: on Linux a worker ends with the thread that started it."""
        worker = Worker(name, self._log, {**self._settings, "TMPDIR": str(self.scratch)})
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
