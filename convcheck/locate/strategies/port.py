"""Locating the mistakes of a user's port."""

import dataclasses
import functools

from convcheck.build.backends import GRAPH_SPEC
from convcheck.build.client import BuilderClient
from convcheck.engine.ports import PortCandidate
from convcheck.engine.quantized import StudyClient
from convcheck.errors import counted
from convcheck.graph import storage
from convcheck.graph.model import weight_bytes
from convcheck.locate import layers, port_reproducers, quantized
from convcheck.locate.divergence import Divergence, OtherModel, Segment
from convcheck.locate.hints import MistakeFinder, culprit_from
from convcheck.locate.locator import Locator
from convcheck.locate.outcome import culprit_of, is_or_are
from convcheck.locate.parts import Values
from convcheck.locate.runner import OutOfTime
from convcheck.quantization.judge import QuantizedJudge
from convcheck.results import Culprit
from convcheck.sources.loaded import Intermediates
from convcheck.state import is_lifted


class PortLocator(Locator[PortCandidate]):
    """It tries the port's own graph, then its two ends, and then the tensors that it computes when it runs."""

    def builder(self) -> BuilderClient:
        return BuilderClient(GRAPH_SPEC)

    def examine(self) -> None:
        try:
            if isinstance(self.judge, QuantizedJudge) and self.candidate.study is not None:
                self._examine_quantized(self.judge, self.candidate.study)
                return
            if self.subject.needs_search:
                self._name_mistakes()
            self._compare_tensors(blames=self.subject.needs_search and not self.outcome.culprits)
        finally:
            self.runner.close()

    def _name_mistakes(self) -> None:
        finder = MistakeFinder(self.model, self.candidate, self.subject.sample.inputs, self.runner, self.rules)
        if branch := finder.frozen_branch():
            self._add(culprit_from(branch))
            return
        diagnosis = finder.in_its_graph()
        for mistake in diagnosis.mistakes:
            self._add(culprit_from(mistake))
        if not diagnosis.is_complete:
            raise OutOfTime
        for mistake in () if diagnosis.mistakes else finder.at_its_ends():
            self._add(culprit_from(mistake))

    def _examine_quantized(self, judge: QuantizedJudge, study: StudyClient) -> None:
        inputs = self.subject.sample.inputs
        if self.subject.needs_search:
            for culprit in quantized.wrong_constants(judge, "port"):
                self._add(culprit)
            if judge.function.failed:
                self._name_mistakes_behind_quantizers(study)
            elif not judge.has_bug:
                for kernel in judge.wrong_kernels or study.wrong_kernels(inputs):
                    self._add(quantized.of_kernel(kernel))
            if not self.outcome.culprits:
                self._add(quantized.of_whole_model(judge))
        if self.options.asks_for_details:
            self._compare_tensors(blames=False)

    def _name_mistakes_behind_quantizers(self, study: StudyClient) -> None:
        finder = MistakeFinder(self.model, self.candidate, self.subject.sample.inputs, self.runner, self.rules)
        diagnosis = finder.without_its_quantizers(study)
        for mistake in diagnosis.mistakes:
            self._add(culprit_from(mistake))
        if not diagnosis.is_complete:
            raise OutOfTime

    @functools.cached_property
    def _serialized_source(self) -> bytes | None:
        """The graph that stands for a live source in a reproducer."""
        if not self.model.source.model.is_live:
            return None
        translation = self.model.translations.by_layers(self.subject.sample.inputs, self.runner.new_path(".onnx"))
        if translation is None or weight_bytes(translation.graph) > storage.LARGEST_MESSAGE:
            return None
        return bytes(storage.to_proto(translation.graph).SerializeToString())

    def _add(self, culprit: Culprit) -> None:
        inputs = self.subject.sample.inputs
        has_state = any(map(is_lifted, inputs.keys() - self.model.first.inputs.keys()))
        # No script could find a closure again, and `compare` takes no state as data.
        if has_state or (self.candidate.is_live and self.candidate.takes_arrays()):
            self.outcome.culprits.append((culprit, {}))
            return
        port, _ = self.candidate.running(self.model.pool, inputs)
        options = self.rules.as_arguments()
        if self.model.name_map:
            options["map"] = dict(self.model.name_map)
        if self.candidate.precision != "fp32":
            options["precision"] = self.candidate.precision
        source = self.model.source.model
        files = port_reproducers.of_port(culprit, source, self._serialized_source, port.model, inputs, options)
        self.outcome.culprits.append((culprit, files))

    def _compare_tensors(self, blames: bool) -> None:
        inputs = self.subject.sample.inputs
        reference = self.model.source.run(inputs)
        outputs, traced = self.candidate.trace(self.model.pool, inputs, reference, self.runner.new_path(".tensors"))
        if not traced.tensors:
            if blames:
                self.outcome.message = (
                    "the port exposes no intermediate tensors, and none of the usual mistakes at its inputs and "
                    "outputs explains it, so the fault cannot be located. Give it as a model file"
                )
            return
        cutter = self.cutter()
        values = self.runner.trace(cutter, inputs)
        divergence = Divergence(self.runner, cutter, values, OtherModel(outputs, traced, self.candidate.precision))
        segments = divergence.segments() if blames or self.options.layers else []
        if blames:
            self._blame(segments, traced, len(divergence.pairs))
        if self.subject.needs_search or self.options.layers:
            self._add_layers(divergence, segments, values)
        dumped = layers.matching_nodes(list(cutter.graph.graph), self.options.dump)
        self.outcome.dumps = layers.dump_files(dumped, values, divergence.theirs)

    def _blame(self, segments: list[Segment], traced: Intermediates, paired: int) -> None:
        if not segments:
            self.outcome.message = (
                f"none of the port's {counted(paired, 'paired tensor')} diverges by itself: the error builds up"
            )
        for segment in segments:
            place = "its output"
            if pair := segment.pair:
                place = f"its '{traced.origins[pair.other].module or pair.other}', {pair.certainty}"
            when = "also" if self.outcome.culprits else "first"
            fault = f"{is_or_are(segment.nodes)} where the port {when} diverges, at {place}"
            culprit = culprit_of(segment.nodes, "port", segment.finding, fault)
            if pair:
                origin = traced.origins[pair.other]
                culprit = dataclasses.replace(culprit, port_module=origin.module, port_source=origin.source)
            self._add(culprit)
            if not segment.is_certain:  # Downstream of an error, pairs by value are too often wrong.
                break

    def _add_layers(self, divergence: Divergence, segments: list[Segment], values: Values) -> None:
        """Measure the error at each paired tensor. `--layers` adds the local error and how the pair was found."""
        local_findings = {segment.end: segment.finding for segment in segments}
        for value, pair in divergence.pairs.items():
            node = value.producer()
            if node is None:
                continue
            if self.options.layers:
                pairing = f"{pair.other}, {pair.certainty}"
                layer = layers.layer_of(node, values, divergence.theirs, local_findings.get(value), pairing)
            else:
                layer = layers.layer_of(node, values, divergence.theirs)
            self.outcome.layers.append(layer)
