"""Calibrating the source, and giving each check with `precision=int8` its quantized graphs."""

import contextlib
import copy
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from convcheck.data.sample import Dataset
from convcheck.engine.backends import BackendCandidate
from convcheck.engine.quantized import StudyClient
from convcheck.errors import CheckStopped, UsageError, counted
from convcheck.graph import storage
from convcheck.graph.plan import Plan
from convcheck.graph.quantized.int8 import Ranges
from convcheck.progress import Progress, report_progress
from convcheck.quantization.calibrating import Calibrator
from convcheck.quantization.study import Subject
from convcheck.sources.opening import OpenModel
from convcheck.sources.samples import SampleOptions, choose_samples
from convcheck.sources.translations import Translation, Translations
from convcheck.tensors import Tensors
from convcheck.workers.worker import Timeout

CALIBRATION_SAMPLES = 128
"""How many of the samples of `--data` calibrate a model."""


class Int8Translations(Translations):
    """The source's graphs after the int8 pass."""

    def __init__(self, model: OpenModel, plan: Plan | None, progress: Progress | None) -> None:
        floats = model.translations
        super().__init__(model.source, model.pool.scratch, floats.cache, floats.given_shapes)
        self.clip_ranges: Ranges = {}
        self._model = model
        self._plan = plan
        self._worker = model.pool.spawn("calibration", Calibrator)
        self._timeout = Timeout(model.pool.start_timeout, "quantizing")
        self._quantized: dict[Path, Translation] = {}
        self._failure: CheckStopped | None = None
        self.note = "int8 with the ranges of the plan"
        if plan is not None and plan.ranges and model.sample_options.calibration is None:
            self.clip_ranges = dict(plan.ranges)
            return
        report_progress(progress, "calibrating")
        try:
            self._calibrate()
        except CheckStopped as error:
            self._failure = error

    def settings(self) -> str:
        return str(self.clip_ranges)

    def graph_for(self, inputs: Tensors) -> Translation:
        source = self._model.translations.graph_for(inputs).path
        if self._failure is not None:
            raise copy.copy(self._failure)
        if source not in self._quantized:
            descriptor, name = tempfile.mkstemp(".onnx", "int8-", self._model.pool.scratch)
            os.close(descriptor)
            self._worker.call(self._timeout, Calibrator.write, source, self.clip_ranges, self._plan, Path(name))
            self._quantized[source] = Translation(Path(name), storage.load(Path(name)))
        return self._quantized[source]

    def try_graph_for(self, inputs: Tensors) -> Translation | None:
        with contextlib.suppress(CheckStopped):
            return self.graph_for(inputs)
        return None

    def subject_for(self, inputs: Tensors) -> Subject:
        return Subject(self.graph_for(inputs).path, self._model.translations.graph_for(inputs).path)

    def _calibrate(self) -> None:
        dataset = _calibration_data(self._model)
        count = 0
        for sample in dataset.samples():
            path = self._model.translations.graph_for(sample.inputs).path
            self._worker.call(self._timeout, Calibrator.add, path, sample.inputs)
            count += 1
        self.clip_ranges = self._worker.call(self._timeout, Calibrator.ranges)
        self.note = f"int8 calibrated on {counted(count, 'sample')} (data: {dataset.description})"
        if self._model.sample_options.calibration is None:
            self.note += ", which it is judged on too. --calibration gives it data of its own"


def require_calibration_data(candidates: Sequence[BackendCandidate], options: SampleOptions) -> None:
    """Raise `UsageError` unless there is such data for each check that needs it, and a check for the data."""
    quantizing = [candidate for candidate in candidates if candidate.quantizes]
    if options.calibration is not None and not quantizing:
        raise UsageError("--calibration is for a backend with precision=int8. Name one, or leave the option out.")
    for candidate in quantizing:
        if options.reader is None and options.calibration is None and not (candidate.plan and candidate.plan.ranges):
            raise UsageError(
                f"'{candidate.name}' needs calibration data, and generated inputs are none: scales made for noise "
                "would not suit your data. Pass --data or --calibration."
            )


def calibrate(model: OpenModel, candidates: Sequence[BackendCandidate], progress: Progress | None) -> None:
    """Give the candidates that quantize their graphs. Those with the same plan share them."""
    made: dict[Plan | None, tuple[Int8Translations, StudyClient]] = {}
    for candidate in candidates:
        if candidate.quantizes and candidate.stopped is None:
            if candidate.plan not in made:
                graphs = Int8Translations(model, candidate.plan, progress)
                made[candidate.plan] = graphs, StudyClient(model.pool, graphs.subject_for)
            graphs, candidate.study = made[candidate.plan]
            candidate.build_from(graphs, graphs.note)


def _calibration_data(model: OpenModel) -> Dataset:
    """`--samples` limits what is judged, and not what calibrates."""
    options = model.sample_options
    if options.calibration is not None:
        options = dataclasses.replace(options, reader=options.calibration, samples=None)
    elif options.is_in_files:
        options = dataclasses.replace(options, samples=CALIBRATION_SAMPLES)
    else:
        dataset = model.dataset
        return dataclasses.replace(dataset, samples=lambda: itertools.islice(dataset.samples(), CALIBRATION_SAMPLES))
    return choose_samples(options, model.source, model.translations)[1]
