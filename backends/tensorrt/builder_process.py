"""The parser and the builder in a process of their own, because the builder segfaults on some networks."""

import contextlib
import functools
import math
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from convcheck.errors import Crashed, Unsupported
from convcheck.graph import storage
from convcheck.graph.model import Graph, bodies, input_specs, is_used, name_of, output_specs, spec_of
from convcheck.graph.symbolic.limits import limits_of
from convcheck.graph.symbolic.sizes import shape_at
from convcheck.plugins import ShapeRange
from convcheck.workers.worker import Timeout, WorkerProcess

from .building import EngineBuilder, Settings
from .libraries import Library

# The check's own time limit ends its worker, and with it this process.
_NO_LIMIT = Timeout(math.inf, "building an engine")
_IDLE_SECONDS = 3.0
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class BuilderProcess:
    """It starts when it is needed, and ends when it has been idle, since it holds RAM and perhaps a CUDA context."""

    def __init__(self, library: Library, plugins: tuple[Path, ...]) -> None:
        self._library = library
        self._plugins = plugins
        self._process: WorkerProcess | None = None
        self._lock = threading.Lock()
        self._idle_timer: threading.Timer | None = None

    def refused_nodes(self, region: Graph) -> dict[str, str]:
        """Return the id of each node that the parser refuses, with the reason."""
        results = [(name_of(node), spec_of(value)) for node in region.graph for value in filter(is_used, node.outputs)]
        try:
            with _as_file(region) as model:
                errors = dict(reversed(self._call(EngineBuilder.parser_errors, model, results)))
        except Unsupported:  # A crash names no node. Trial builds will find it.
            return {}
        reasons = {}
        for node in region.graph:
            members = [node, *(inner for body in bodies(node) for inner in body.all_nodes())]
            if reason := next((errors[member.name] for member in members if member.name in errors), None):
                reasons[name_of(node)] = f"{self._library.title}'s parser refuses it: {reason}"
        return reasons

    def build(self, region: Graph, settings: Settings, engine: Path) -> None:
        """Write the region's engine, or raise `Unsupported` with the library's own reason."""
        ends = (*input_specs(region), *output_specs(region))
        with _as_file(region) as model:
            reason = self._call(EngineBuilder.build, model, ends, _profile_of(region), settings, engine.absolute())
        if reason is not None:
            raise Unsupported(f"{self._library.title} does not build it: {reason}")

    def _call(self, method: Callable[..., object], *arguments: object) -> Any:
        with self._lock:
            if self._idle_timer is not None:
                self._idle_timer.cancel()
            process = self._running()
            try:
                return process.request(_NO_LIMIT, method, arguments, {})
            except Crashed as error:
                if process.exit_signal not in _FAULTS:
                    raise
                raise Unsupported(f"{self._library.title} crashes on it ({process.exit_signal.name})") from error
            finally:
                self._idle_timer = threading.Timer(_IDLE_SECONDS, self._end)
                self._idle_timer.daemon = True
                self._idle_timer.start()

    def _end(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.close()
                self._process = None

    def _running(self) -> WorkerProcess:
        if self._process is None or not self._process.is_alive:
            assert sys.__stderr__ is not None
            process = WorkerProcess(self._library.title, sys.__stderr__, os.environ)
            try:
                process.request(_NO_LIMIT, EngineBuilder, (self._library, self._plugins), {})
            except BaseException:
                process.close()
                raise
            self._process = process
        return self._process


@functools.cache
def builder_process(library: Library, plugins: tuple[Path, ...]) -> BuilderProcess:
    return BuilderProcess(library, plugins)


def _profile_of(region: Graph) -> dict[str, ShapeRange]:
    """Compute the range of each input whose shape has formulas."""
    limits = limits_of(region)
    if limits is None:
        return {}
    corners = limits.bounded().corners()
    profile = {}
    for value in region.graph.inputs:
        if spec_of(value).fixed_shape is None:
            low, usual, high = (shape_at(value, sizes) for sizes in corners)
            profile[name_of(value)] = ShapeRange(
                tuple(map(min, low, usual, high)), usual, tuple(map(max, low, usual, high))
            )
    return profile


@contextlib.contextmanager
def _as_file(region: Graph) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "region.onnx")
        storage.save(region, path)
        yield path
