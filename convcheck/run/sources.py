"""Opening a model. A file is loaded in a worker; a live model stays in the caller's process."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convcheck.errors import ConvcheckError, Crashed, Unsupported, UsageError, brief
from convcheck.files import first_bytes, require_readable
from convcheck.graph import storage
from convcheck.graph.origin import Origin
from convcheck.plugins import Description, Frontend, LoadOptions, Source, Step
from convcheck.run import registry
from convcheck.run.cache import digest_of_files
from convcheck.run.callables import CallableSource
from convcheck.run.crew import Crew
from convcheck.run.store import Store
from convcheck.run.timing import Protocol, timings
from convcheck.run.user_code import call_user_code, load_object, split_reference
from convcheck.run.worker import SLOWEST_START, Worker
from convcheck.tensors import Tensors, TensorSpec

_SPECIAL_OPTIONS = {
    "training": ("--training", "a torch nn.Module"),
    "signature": ("--signature", "a SavedModel"),
    "outputs": ("--output", "a frozen GraphDef"),
}


@dataclasses.dataclass(frozen=True)
class Model:
    """A model as the user gave it, known to be of a kind that can be opened."""

    given: object
    label: str
    options: LoadOptions

    @property
    def is_live(self) -> bool:
        return not isinstance(self.given, Path | str)


def identify(given: object, options: LoadOptions) -> Model:
    """Refuse what no frontend will take, before any framework is imported."""
    if not isinstance(given, str | os.PathLike):
        if _frontend(given) is None and not callable(given):
            raise UsageError(f"a {type(given).__name__} is not a model. Give a path, a live model or a callable.")
        return _without_weights(Model(given, getattr(given, "__name__", type(given).__name__), options))
    text = os.fspath(given)
    if reference := split_reference(text):
        require_readable(reference[0], "model")
        return Model(text, text, options)
    path = Path(text)
    if _frontend(text) is not None:
        return Model(text, text, options)
    require_readable(path, "model")
    if _frontend(path) is None:
        raise UsageError(_foreign(path))
    return _without_weights(Model(path, text, options))


def _without_weights(model: Model) -> Model:
    if model.options.weights is not None:
        raise UsageError(
            f"{model.label} has weights of its own. --weights goes with file.py:function or torchvision:NAME."
        )
    return model


def _foreign(path: Path) -> str:
    if path.suffix == ".py":
        return f"{path} needs the name of a function that returns the model. Write {path}:function."
    if path.is_file() and first_bytes(path, 30).startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model. Run git lfs pull."
    kinds = "; ".join(frontend.reads for frontend in registry.frontends())
    what = "a folder that holds no model" if path.is_dir() else "not a model"
    return f"{path} is {what} that convcheck reads. Give one of: {kinds}; file.py:function."


def _frontend(given: object) -> Frontend | None:
    return next((frontend for frontend in registry.frontends() if frontend.recognises(given)), None)


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """A part of a source, exported to `path`, with its graph if it has one."""

    path: Path
    graph: Path | None
    inputs: Tensors
    expected: Tensors
    code: str
    runner: str | None


class LoadedSource:
    """A source, in whichever process holds it. Graphs leave it as files."""

    def __init__(self, model: Model) -> None:
        given, example = model.given, None
        if isinstance(given, str) and (reference := split_reference(given)):
            given = call_user_code(load_object(*reference), reference[0])
            if isinstance(given, tuple) and len(given) == 2:
                given, example = given
            if isinstance(given, str | Path) or (_frontend(given) is None and not callable(given)):
                raise UsageError(
                    f"{model.label} returned a {type(given).__name__}. "
                    "Return a model, or a model and a tuple of example inputs."
                )
        frontend = _frontend(given)
        self._source: Source = frontend.load(given, model.options, example) if frontend else CallableSource(given)
        self.describe, self.run = self._source.describe, self._source.run
        self.fingerprint, self.steps = self._source.fingerprint, self._source.steps
        self.guess_inputs, self.export = self._source.guess_inputs, self._source.export

    def translate(self, inputs: Tensors, path: Path) -> None:
        storage.save(self._source.translate(inputs), path)

    def time(self, inputs: Tensors, protocol: Protocol) -> list[float]:
        if protocol.end_to_end:
            return timings(lambda: self._source.run(inputs), protocol)
        with self._source.resident(inputs) as run:
            return timings(run, protocol)

    def trace(self, inputs: Tensors, path: Path) -> tuple[Store, dict[str, Origin]]:
        store, origins = Store(path), {}
        for tensor in self._source.intermediates(inputs):
            store.add(tensor.name, tensor.array)
            origins[tensor.name] = tensor.origin
        return store, origins

    def excerpt(self, form: str, inputs: Tensors, names: Sequence[str], path: Path) -> Excerpt:
        part = self._source.part(form, inputs, names)
        graph: Path | None = None
        if form != "graph":
            part.source.export(form, part.inputs, path)
            with contextlib.suppress(Unsupported):
                storage.save(part.source.translate(part.inputs), path.with_suffix(".onnx"))
                graph = path.with_suffix(".onnx")
        return Excerpt(path, graph, part.inputs, part.source.run(part.inputs), part.code, part.runner)


class OpenSource:
    """A source, seen from the comparison. A framework's own exception reaches the caller as `Crashed`."""

    def __init__(self, model: Model, crew: Crew) -> None:
        self.label = model.label
        self._model, self._crew = model, crew
        self._loaded: LoadedSource | None = None
        self._worker: Worker | None = None if model.is_live else crew.hire(model.label)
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
                self._worker.hold(LoadedSource, self._model, limit=self._crew.timeout)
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
            self._worker = self._crew.hire(self.label)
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

    def time(self, inputs: Tensors, protocol: Protocol) -> list[float]:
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

    def trace(self, inputs: Tensors, path: Path) -> tuple[Store, dict[str, Origin]]:
        traced: tuple[Store, dict[str, Origin]] = self._call("trace", inputs, path, doing="reading its inner tensors")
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
            limit = max(self._crew.timeout, SLOWEST_START) if is_export else self._crew.timeout
            return self._worker.call(method, *arguments, doing=doing, limit=limit)
        try:
            with self._crew.logging_prints() if is_export else contextlib.nullcontext():
                return getattr(self._loaded, method)(*arguments)
        except ConvcheckError:
            raise
        except Exception as error:
            raise Crashed(brief(error)) from error
