"""A backend's worker, as the main process sees it."""

from convcheck.build.builder import Builder
from convcheck.build.spec import Spec
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Worker


class BuilderClient:
    """Starts a backend's worker when it is first needed, and again on request after it has ended.

    `start` and `running` may spawn a process, so they are only for the thread that entered the pool.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._worker: Worker[Builder] | None = None

    def start(self, pool: WorkerPool) -> Worker[Builder]:
        """Get the worker, dead or alive. The first call spawns it, without waiting for its imports."""
        if self._worker is None:
            self._worker = pool.spawn(self._spec.text, Builder, self._spec)
        return self._worker

    def running(self, pool: WorkerPool) -> Worker[Builder]:
        """Get a worker that is alive. It is a new one if the last has crashed or was closed."""
        if self._worker is not None and not self._worker.process.is_alive:
            self._worker = None
        return self.start(pool)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.process.kill()
