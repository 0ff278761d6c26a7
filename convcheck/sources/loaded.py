"""A source inside the process that loaded it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from convcheck.errors import Unsupported, UsageError
from convcheck.graph import storage
from convcheck.graph.origin import Origin
from convcheck.plugins import Source
from convcheck.sources.callables import CallableSource
from convcheck.sources.identify import Model, find_frontend
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors
from convcheck.timing.latency import TimingOptions, timings
from convcheck.user_code import call_user_code, load_object, split_reference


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
            if isinstance(given, str | Path) or (find_frontend(given) is None and not callable(given)):
                raise UsageError(
                    f"{model.label} returned a {type(given).__name__}. "
                    "Return a model, or a model and a tuple of example inputs."
                )
        frontend = find_frontend(given)
        self._source: Source = frontend.load(given, model.options, example) if frontend else CallableSource(given)
        self.describe, self.run = self._source.describe, self._source.run
        self.fingerprint, self.steps = self._source.fingerprint, self._source.steps
        self.guess_inputs, self.export = self._source.guess_inputs, self._source.export

    def translate(self, inputs: Tensors, path: Path) -> None:
        storage.save(self._source.translate(inputs), path)

    def time(self, inputs: Tensors, protocol: TimingOptions) -> list[float]:
        if protocol.end_to_end:
            return timings(lambda: self._source.run(inputs), protocol)
        with self._source.resident(inputs) as run:
            return timings(run, protocol)

    def trace(self, inputs: Tensors, path: Path) -> tuple[TensorStore, dict[str, Origin]]:
        store, origins = TensorStore(path), {}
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
