"""Locating where a user's port diverges from the source."""

from convcheck.build.backends import GRAPH_SPEC
from convcheck.build.client import BuilderClient
from convcheck.engine.ports import PortCandidate
from convcheck.errors import counted
from convcheck.locate import layers
from convcheck.locate.divergence import Divergence, OtherModel, Segment
from convcheck.locate.locator import Locator
from convcheck.locate.outcome import culprit_of, is_or_are
from convcheck.locate.parts import Cutter, Values
from convcheck.sources.loaded import Intermediates


class PortLocator(Locator[PortCandidate]):
    """A port cannot be cut into parts. Its intermediate tensors are paired with the graph's, and compared."""

    def builder(self) -> BuilderClient:
        return BuilderClient(GRAPH_SPEC)

    def examine(self) -> None:
        try:
            self._compare_tensors(self.cutter())
        finally:
            self.runner.close()

    def _compare_tensors(self, cutter: Cutter) -> None:
        inputs = self.subject.sample.inputs
        reference = self.model.source.run(inputs)
        outputs, traced = self.candidate.trace(self.model.pool, inputs, reference, self.runner.new_path(".tensors"))
        if not traced.tensors:
            if self.subject.needs_search:
                self.outcome.message = (
                    "the port exposes no intermediate tensors, so the fault cannot be located. Give it as a model file"
                )
            return
        values = self.runner.trace(cutter, inputs)
        divergence = Divergence(self.runner, cutter, values, OtherModel(outputs, traced, self.candidate.precision))
        segments = divergence.segments()
        if self.subject.needs_search:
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
            self.outcome.culprits.append((culprit, segment.reproducer(culprit.message)))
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
