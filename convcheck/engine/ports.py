"""The candidate for a port: a model that the user converted, and gave with `--against`."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from convcheck.build.requests import BuildInfo
from convcheck.engine.candidate import Candidate, Task
from convcheck.graph.narrowing import HALVES, Precision
from convcheck.plugins import Description
from convcheck.sources.client import SourceClient
from convcheck.sources.identify import ModelRef
from convcheck.sources.loaded import Intermediates
from convcheck.sources.pairing import Pairing
from convcheck.sources.translations import Translations
from convcheck.tensors import Tensors, is_float
from convcheck.workers.pool import WorkerPool


class PortCandidate(Candidate):
    """A port is loaded like a source. A `Pairing` gives its inputs and outputs the source's names and layout."""

    def __init__(self, name: str, model: ModelRef, precision: Precision, name_map: Mapping[str, str]) -> None:
        super().__init__(name, precision)
        self.is_live = model.is_live
        self._model = model
        self._name_map = name_map
        self._port: SourceClient | None = None
        self._loading: Future[Description] | None = None
        self._pairing: Pairing | None = None

    def identity(self) -> str:
        file = self._model.given
        stamp = (file.stat().st_size, file.stat().st_mtime_ns) if isinstance(file, Path) else ""
        return f"{super().identity()} {stamp}"

    def start(self, pool: WorkerPool) -> None:
        self._started(pool)

    def task(self, pool: WorkerPool, translations: Translations, inputs: Tensors, reference: Tensors) -> Task:
        port = self._started(pool)

        def run() -> Tensors:
            pairing = self._paired(port)
            start = time.perf_counter()
            outputs = pairing.run(port.run, inputs, reference)
            self.history.add_run(time.perf_counter() - start)
            self.history.add_info(BuildInfo(notes=tuple(pairing.notes)))
            return self._widened(outputs, reference)

        return run

    def trace(self, pool: WorkerPool, inputs: Tensors, reference: Tensors, path: Path) -> tuple[Tensors, Intermediates]:
        """Run one sample. Return the port's outputs under the reference's names, and its intermediate tensors."""
        port = self._started(pool)
        port.restart_if_dead()
        pairing = self._paired(port)
        outputs = pairing.run(port.run, inputs, reference)
        return outputs, port.trace(pairing.feed(inputs), path)

    def close(self) -> None:
        if self._port is not None:
            self._port.close()

    def _started(self, pool: WorkerPool) -> SourceClient:
        if self._port is None:
            self._port = SourceClient(self._model, pool)
            if not self.is_live:
                self._loading = pool.submit(self._port.load)
        return self._port

    def _paired(self, port: SourceClient) -> Pairing:
        """Get the pairing. The first call waits until the port has loaded."""
        if self._pairing is None:
            description = port.description if self._loading is None else self._loading.result()
            self._pairing = Pairing(self.name, description, self._name_map)
            self.libraries = description.libraries
            self.history.add_info(BuildInfo(notes=description.notes))
        return self._pairing

    def _widened(self, outputs: Tensors, reference: Tensors) -> Tensors:
        """Cast half-precision outputs to the reference's type, if the port is said to compute in that precision."""
        if self.precision not in HALVES:
            return outputs
        half = HALVES[self.precision].numpy()
        widened = dict(outputs)
        for name, output in outputs.items():
            if output.dtype == half and is_float(reference[name].dtype):
                widened[name] = output.astype(reference[name].dtype)
        return widened
