"""Opening a model. A file is loaded in a worker; a live model stays in the caller's process."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convcheck.cache import digest_of_files
from convcheck.errors import ConvcheckError, Crashed, UsageError, brief
from convcheck.graph.origin import Origin
from convcheck.plugins import Description, Step
from convcheck.sources.identify import Model
from convcheck.sources.loaded import Excerpt, LoadedSource
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors, TensorSpec
from convcheck.timing.latency import TimingOptions
from convcheck.user_code import split_reference
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import SLOWEST_START, Worker

_SPECIAL_OPTIONS = {
    "training": ("--training", "a torch nn.Module"),
    "signature": ("--signature", "a SavedModel"),
    "outputs": ("--output", "a frozen GraphDef"),
}


class SourceClient:
    """A source, seen from the comparison. A framework's own exception reaches the caller as `Crashed`."""

    def __init__(self, model: Model, pool: WorkerPool) -> None:
        self.label = model.label
        self._model, self._pool = model, pool
        self._loaded: LoadedSource | None = None
        self._worker: Worker | None = None if model.is_live else pool.spawn(model.label)
        self._description: Description | None = None
        whole = (
            model.given.parent
            if isinstance(model.given, Path) and model.given.name == "saved_model.pb"
            else model.given
        )
        self._files = [path for path in (whole, model.options.weights) if isinstance(path, Path)]
        self._loaded_from = self._stamps()

    @property
    def is_live(self) -> bool:
        return self._model.is_live

    @property
    def description(self) -> Description:
        return self._description or self.load()

    def load(self) -> Description:
        try:
            if self._worker is None:
                self._loaded = LoadedSource(self._model)
            else:
                self._worker.hold(LoadedSource, self._model, limit=self._pool.timeout)
        except Crashed as error:
            raise UsageError(f"cannot load {self.label}: {error}. Check that its own framework loads it.") from error
        description: Description = self._call("describe", doing="starting")
        for option, (flag, kinds) in _SPECIAL_OPTIONS.items():
            if getattr(self._model.options, option) and option not in description.took:
                raise UsageError(f"{flag} is for {kinds}, and {self.label} is none ({description.kind}). Leave it out.")
        self._description = description
        return description

    def revive(self) -> None:
        """Load the model again if its worker has died, which says nothing against its next call."""
        if self._worker is not None and not self._worker.alive:
            self._worker = self._pool.spawn(self.label)
            self.load()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()

    def fingerprint(self) -> str | None:
        digest: str | None = self._call("fingerprint", doing="reading its weights")
        return digest

    def contents(self) -> object:
        """All that its graph depends on, or None if that is code which may read anything."""
        given, options = self._model.given, self._model.options
        if self.is_live or options.trust_code or not self.description.self_contained or split_reference(str(given)):
            return None
        digest = digest_of_files(self._files)
        if self._stamps() != self._loaded_from:  # It has been saved again since it was loaded.
            return None
        return given if isinstance(given, str) else "", digest, dataclasses.replace(options, weights=None)

    def _stamps(self) -> list[tuple[int, int]]:
        files = (file for path in self._files for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
        return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]

    def time(self, inputs: Tensors, protocol: TimingOptions) -> list[float]:
        seconds: list[float] = self._call("time", inputs, protocol, doing="running")
        return seconds

    def guess_inputs(self) -> Sequence[tuple[TensorSpec, ...]]:
        guesses: Sequence[tuple[TensorSpec, ...]] = self._call("guess_inputs", doing="reading its layers")
        return guesses

    def run(self, inputs: Tensors) -> Tensors:
        outputs: Tensors = self._call("run", inputs, doing="running")
        return outputs

    def translate(self, inputs: Tensors, path: Path) -> None:
        self._call("translate", inputs, path, doing="translating")

    def export(self, form: str, inputs: Tensors, path: Path) -> None:
        self._call("export", form, inputs, path, doing="exporting")

    def trace(self, inputs: Tensors, path: Path) -> tuple[TensorStore, dict[str, Origin]]:
        traced: tuple[TensorStore, dict[str, Origin]] = self._call(
            "trace", inputs, path, doing="reading its inner tensors"
        )
        return traced

    def steps(self, form: str, inputs: Tensors) -> Sequence[Step]:
        steps: Sequence[Step] = self._call("steps", form, inputs, doing="exporting")
        return steps

    def excerpt(self, form: str, inputs: Tensors, names: Sequence[str], path: Path) -> Excerpt:
        excerpt: Excerpt = self._call("excerpt", form, inputs, names, path, doing="exporting a part")
        return excerpt

    def _call(self, method: str, *arguments: Any, doing: str) -> Any:
        # An exporter imports much of its framework on first use.
        is_export = method in ("translate", "export", "trace", "steps", "excerpt")
        if self._worker is not None:
            limit = max(self._pool.timeout, SLOWEST_START) if is_export else self._pool.timeout
            return self._worker.call(method, *arguments, doing=doing, limit=limit)
        try:
            with self._pool.logging_prints() if is_export else contextlib.nullcontext():
                return getattr(self._loaded, method)(*arguments)
        except ConvcheckError:
            raise
        except Exception as error:
            raise Crashed(brief(error)) from error
