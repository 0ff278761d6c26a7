"""The object in the worker that studies one model's quantized graphs."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.model import Graph, Node, name_of
from convcheck.graph.origin import parent_of
from convcheck.graph.pin import pin
from convcheck.graph.quantized.ends import Ends, with_source_ends
from convcheck.graph.quantized.form import form_of, without_quantizers
from convcheck.quantization.findings import LayerName, Tracing, Weighing, WrongKernel
from convcheck.quantization.kernels import wrong_kernels
from convcheck.quantization.layers import PASSED_THROUGH, PRODUCTS, VIEWS, data_of, weight_of
from convcheck.quantization.simulation import Simulation
from convcheck.quantization.tracing import Traced
from convcheck.quantization.weighing import Weigher
from convcheck.tensors import Tensors

Version = Literal["restored", "quantized"]
"""The graph as if it had never been quantized, or as it is."""

_DRAWS = 8
_STEPS_OF_A_BYTE = 256


@dataclass(frozen=True)
class Subject:
    """A quantized graph and its source."""

    graph: Path
    source: Path
    ends: Ends | None = None
    """None if it has the source's inputs and outputs."""
    is_translated: bool = False
    """Whether it only describes a file of another format, whose dynamic quantizers may work in another way."""

    def load(self) -> Graph:
        graph = storage.load(self.graph)
        return graph if self.ends is None else with_source_ends(graph, self.ends)


def file_of(stem: Path, version: Version) -> Path:
    return stem.with_name(f"{stem.name}-{version}.onnx")


class Study:
    """Each subject is known by the stem of the files that `trace` writes for it."""

    def __init__(self) -> None:
        self._traced: dict[Path, Traced] = {}
        self._subjects: dict[Path, Subject] = {}
        self._with_rounding = functools.cache(self._simulate_rounding)

    def trace(self, stem: Path, subject: Subject, inputs: Tensors, reference: Tensors) -> Tracing:
        """Raise `Unsupported` if the graph is quantized in a way that is not understood."""
        form = form_of(subject.load(), evaluate_constants)
        source = pin(storage.load(subject.source), {}, evaluate_constants)
        outputs = {name_of(value) for value in form.graph.graph.outputs}
        traced = Traced(form, source, inputs, {name: array for name, array in reference.items() if name in outputs})
        storage.save(form.graph, file_of(stem, "quantized"))
        storage.save(without_quantizers(form, traced.exact), file_of(stem, "restored"))
        self._traced[stem], self._subjects[stem] = traced, subject
        return traced.tracing

    def run(self, stem: Path, inputs: Tensors, version: Version) -> Tensors:
        traced = self._traced[stem]
        if version == "restored":
            return traced.simulation.run(inputs, traced.restored)
        return traced.simulation.run(inputs, traced.as_is, _switches(traced))

    def run_with_floats(self, stem: Path, inputs: Tensors, in_float: Collection[str]) -> Tensors:
        """Run the graph with no quantizers in the layers that have these ids."""
        traced = self._traced[stem]
        kept = {name: traced.restored[name] for name, layer in traced.owners.items() if parent_of(layer) in in_float}
        on = [one.name for one in traced.form.quantizers if parent_of(traced.owner_of(one)) not in in_float]
        return traced.simulation.run(inputs, traced.as_is | kept, on)

    def draws(self, stem: Path, inputs: Tensors, version: Version) -> list[Tensors]:
        """Run a version with the roundings that its graph does not show. Return no runs if it has none.

        Those are what the untraced constants were rounded from, or how kernels round the data of quantized weights.
        """
        traced = self._traced[stem]
        if version == "quantized":
            simulation = self._with_rounding(stem)
            steps = np.linspace(1, 1.25, _DRAWS) if simulation else ()
            return [simulation.run(inputs, traced.as_is, _switches(traced), None, step) for step in steps if simulation]
        random = np.random.default_rng(0)
        runs = []
        for _ in range(_DRAWS if traced.untraced else 0):
            variables = traced.restored
            for name in traced.untraced:
                array = variables[name]
                moves = random.uniform(-0.5, 0.5, array.shape) * traced.form.weights[name].scale
                variables[name] = np.asarray(array + moves, array.dtype)
            runs.append(traced.simulation.run(inputs, variables))
        return runs

    def weigh(self, stem: Path, samples: Sequence[Tensors]) -> Weighing:
        return Weigher(self._traced[stem], samples).weigh()

    def wrong_kernels(self, stem: Path, inputs: Tensors) -> list[WrongKernel]:
        """Only the layers of a user's ONNX file can be run alone here."""
        traced, subject = self._traced[stem], self._subjects[stem]
        if subject.ends is None or subject.is_translated:
            return []

        def layer_of(kernel: Node) -> LayerName:
            parts = [node for node in traced.form.graph.graph if parent_of(node) == kernel.name]
            return traced.name_of(next((node for node in parts if node.op_type not in PASSED_THROUGH), kernel))

        return wrong_kernels(subject.load(), inputs, layer_of)

    def _simulate_rounding(self, stem: Path) -> Simulation | None:
        traced = self._traced[stem]
        is_translated = self._subjects[stem].is_translated
        stated = {
            one.dequantizer
            for one in traced.form.quantizers
            if (not is_translated if one.grid is None else one.grid.high - one.grid.low < _STEPS_OF_A_BYTE)
        }
        rounding = []
        for node in traced.form.graph.graph:
            weight = weight_of(node) if node.op_type in PRODUCTS else None
            if weight is not None and weight.name in traced.form.weights:
                before = data_of(node).producer()
                while before is not None and before.op_type in VIEWS:
                    before = data_of(before).producer()
                if before not in stated:
                    rounding.append(name_of(node))
        return Simulation(traced.form, traced.owners, rounding) if rounding else None


def _switches(traced: Traced) -> list[str]:
    return [quantizer.name for quantizer in traced.form.quantizers]
