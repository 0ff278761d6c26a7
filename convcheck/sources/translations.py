"""The source's graph for each sample, made once and kept as a file that workers map."""

import functools
from dataclasses import dataclass
from pathlib import Path

from convcheck.cache import Cache, digest_of_files, key_of
from convcheck.errors import CheckStopped, Unsupported
from convcheck.graph import storage
from convcheck.graph.model import Graph, input_specs, notes_of
from convcheck.sources.client import SourceClient
from convcheck.tensors import Tensors, specs_of


@dataclass(frozen=True)
class Translation:
    path: Path
    graph: Graph

    def takes(self, inputs: Tensors) -> bool:
        specs = input_specs(self.graph)
        return {spec.name for spec in specs} == inputs.keys() and all(
            spec.admits(inputs[spec.name].shape) and spec.dtype == inputs[spec.name].dtype.name for spec in specs
        )

    @functools.cached_property
    def digest(self) -> str:
        return digest_of_files(storage.files_of(self.path))


class Translations:
    """Only for the thread that entered the pool."""

    def __init__(self, source: SourceClient, scratch: Path, cache: Cache) -> None:
        self._source, self._scratch, self.cache = source, scratch, cache
        self._made: list[Translation] = []
        self._refused: dict[object, CheckStopped] = {}
        self._exports: dict[object, Path] = {}
        self.was_cached = False

    def graph_for(self, inputs: Tensors) -> Translation | CheckStopped:
        """The translation, or why there is none."""
        for translation in self._made:
            if translation.takes(inputs):
                return translation
        key = specs_of(inputs)
        if key not in self._refused:
            try:
                self._made.append(self._translate(inputs, self._scratch / f"graph-{len(self._made)}.onnx"))
                return self._made[-1]
            except CheckStopped as error:
                self._refuse(key, error)
        return self._refused[key]

    def export_for(self, form: str, inputs: Tensors) -> Path | CheckStopped:
        key = (form, specs_of(inputs))
        if key not in self._exports and key not in self._refused:
            path = self._scratch / f"export-{len(self._exports)}.pt2"
            try:
                self._source.export(form, inputs, path)
                self._exports[key] = path
            except CheckStopped as error:
                self._refuse(key, error)
        return self._exports.get(key) or self._refused[key]

    def _translate(self, inputs: Tensors, path: Path) -> Translation:
        contents = self._source.contents() if self.cache.root else None
        libraries = self._source.description.libraries
        key = key_of(contents, specs_of(inputs), path.name, libraries=libraries) if contents else None
        if key and self.cache.fetch(key, self._scratch):
            self.was_cached = True
            return Translation(path, storage.load(path))
        self._source.translate(inputs, path)
        made = Translation(path, storage.load(path))
        if key and not notes_of(made.graph):  # A trace, which has a note, can depend on the sample's values.
            self.cache.store(key, storage.files_of(path))
        return made

    def _refuse(self, key: object, error: CheckStopped) -> None:
        self._refused[key] = (
            error if isinstance(error, Unsupported) else Unsupported(f"the translation failed: {error}")
        )
        self._source.revive()
