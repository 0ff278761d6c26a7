"""The object in the worker that calibrates a model, and writes its int8 graphs."""

import functools
from collections.abc import Callable
from pathlib import Path

from convcheck.evaluators import build_plain, evaluate_constants
from convcheck.graph import storage
from convcheck.graph.decisions import exposing
from convcheck.graph.model import Graph, name_of
from convcheck.graph.plan import Plan, marked
from convcheck.graph.quantized.int8 import INT8, Ranges, places_in, ready_for_int8, with_int8
from convcheck.quantization.sketches import Sketch
from convcheck.tensors import Tensors

_SKETCHES_KEPT = 64


class Calibrator:
    """It keeps only a sketch of each tensor, so its RAM does not grow with the samples."""

    def __init__(self) -> None:
        self._sketches: dict[str, list[Sketch]] = {}
        self._ready = functools.lru_cache(2)(_ready)
        self._tracer = functools.lru_cache(2)(self._make_tracer)

    def add(self, path: Path, inputs: Tensors) -> None:
        for name, tensor in self._tracer(path)(inputs).items():
            sketches = self._sketches.setdefault(name, [])
            sketches.append(Sketch.of(tensor))
            if len(sketches) > _SKETCHES_KEPT:
                sketches[:] = [Sketch.joined(sketches).thinned()]

    def ranges(self) -> dict[str, float]:
        """Choose for each tensor the range with the least squared error."""
        self._tracer.cache_clear()
        return {name: float(Sketch.joined(parts).best_grid(INT8).top) for name, parts in self._sketches.items()}

    def write(self, source: Path, ranges: Ranges, plan: Plan | None, path: Path) -> None:
        storage.save(with_int8(marked(self._ready(source), plan), ranges), path)

    def _make_tracer(self, path: Path) -> Callable[[Tensors], Tensors]:
        graph = self._ready(path)
        names = {name_of(place.value) for place in places_in(graph) if place.channel_axis is None}
        run = build_plain(exposing(graph, names - {name_of(value) for value in graph.graph.inputs})).run
        return lambda inputs: {name: array for name, array in (inputs | run(inputs)).items() if name in names}


def _ready(path: Path) -> Graph:
    return ready_for_int8(storage.load(path), evaluate_constants)
