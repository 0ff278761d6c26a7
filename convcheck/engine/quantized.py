"""The study of a check's quantized graph, as the main process sees it."""

import copy
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from convcheck.engine.envelopes import Envelopes
from convcheck.envelopes.envelope import Envelope, EnvelopeRequest, NoEnvelope
from convcheck.errors import CheckStopped, Unsupported
from convcheck.quantization.findings import Tracing, Weighing, WrongKernel
from convcheck.quantization.study import Study, Subject, Version, file_of
from convcheck.tensors import Tensors, specs_of
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout, Worker

_P = ParamSpec("_P")
_R = TypeVar("_R")


class StudyClient:
    """`subject_for` gets the quantized graph that takes some inputs, or raises `CheckStopped`."""

    def __init__(self, pool: WorkerPool, subject_for: Callable[[Tensors], Subject]) -> None:
        self._pool = pool
        self._subject_for = subject_for
        self._worker: Worker[Study] | None = None
        self._stems: dict[object, Path] = {}
        """For each set of input shapes, the stem of the study's files."""
        self._tracings: dict[tuple[Path, frozenset[str]], tuple[Path, Tracing | CheckStopped]] = {}

    def trace(self, inputs: Tensors, reference: Tensors) -> Tracing:
        subject = self._subject_for(inputs)
        key = (subject.graph, frozenset(inputs))
        if key not in self._tracings:
            stem = Path(tempfile.mkdtemp(dir=self._pool.scratch), "graph")
            try:
                self._tracings[key] = stem, self._call(Study.trace, stem, subject, inputs, reference)
            except CheckStopped as error:
                self._tracings[key] = stem, error
        self._stems[specs_of(inputs)], tracing = self._tracings[key]
        if isinstance(tracing, CheckStopped):
            raise copy.copy(tracing)
        return tracing

    def file(self, inputs: Tensors, version: Version) -> Path:
        return file_of(self._stem(inputs), version)

    def run(self, inputs: Tensors, version: Version) -> Tensors:
        return self._call(Study.run, self._stem(inputs), inputs, version)

    def run_with_floats(self, inputs: Tensors, in_float: Collection[str]) -> Tensors:
        return self._call(Study.run_with_floats, self._stem(inputs), inputs, in_float)

    def draws(self, inputs: Tensors, version: Version) -> list[Tensors]:
        return self._call(Study.draws, self._stem(inputs), inputs, version)

    def weigh(self, samples: Sequence[Tensors]) -> Weighing:
        """Weigh the graph of the first sample, on those that it takes."""
        stem = self._stem(samples[0])
        return self._call(Study.weigh, stem, [one for one in samples if self._stems.get(specs_of(one), stem) == stem])

    def wrong_kernels(self, inputs: Tensors) -> list[WrongKernel]:
        return self._call(Study.wrong_kernels, self._stem(inputs), inputs)

    def envelope(
        self, envelopes: Envelopes, version: Version, inputs: Tensors, request: EnvelopeRequest
    ) -> Envelope | NoEnvelope:
        stem = self._stems.get(specs_of(inputs))
        tracing = next((tracing for own, tracing in self._tracings.values() if own == stem), None)
        if not isinstance(tracing, Tracing):
            return NoEnvelope("its quantizers cannot be taken out")
        if version == "restored" and tracing.untraced:
            return NoEnvelope("some of its weights cannot be unrounded")
        return envelopes.of_graph(self.file(inputs, version), "fp32", None, inputs, request)

    def _stem(self, inputs: Tensors) -> Path:
        if specs_of(inputs) not in self._stems:
            raise Unsupported("its graph for these inputs has not been studied")
        return self._stems[specs_of(inputs)]

    def _call(self, method: Callable[Concatenate[Study, _P], _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if self._worker is None:
            self._worker = self._pool.spawn("quantization", Study)
        timeout = Timeout(self._pool.start_timeout, "studying the quantized graph")
        return self._worker.call(timeout, method, *args, **kwargs)
