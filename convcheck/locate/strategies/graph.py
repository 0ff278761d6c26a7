"""Locating the faults of the `graph` check, which lie in the translation or in one of our passes."""

import dataclasses
from collections.abc import Sequence

from convcheck.errors import CheckStopped
from convcheck.graph.model import Node
from convcheck.graph.origin import source_name_of
from convcheck.locate import reproducers
from convcheck.locate.divergence import Divergence, OtherModel, Segment
from convcheck.locate.outcome import Files, culprit_of, is_or_are
from convcheck.locate.runner import Finding
from convcheck.locate.strategies.backend import BackendLocator
from convcheck.locate.suspect import Suspect
from convcheck.results import Stage


class GraphSuspect(Suspect):
    def stage_of(self, nodes: Sequence[Node], finding: Finding) -> Stage:
        return "passes"


class GraphLocator(BackendLocator):
    """Compares the graph's tensors with the source's. If they agree, it searches as for a backend."""

    suspect_class = GraphSuspect

    def examine(self) -> None:
        if not self.subject.needs_search or self.fails_on_any_graph():
            return
        suspect = self.suspect()
        if self.subject.check.status == "fail":
            self._blame_translation(suspect)
            if self.outcome.culprits:
                return
            if self._only_stored_outputs_differ(suspect):
                self.outcome.message = (
                    "the graph agrees with the model itself, and both differ from the stored outputs, "
                    "so no node is blamed"
                )
                return
        self.search(suspect)

    def _blame_translation(self, suspect: Suspect) -> None:
        """Add a culprit for each segment of the graph that does not compute what the source does."""
        source = self.model.source
        inputs = self.subject.sample.inputs
        other = OtherModel(source.run(inputs), source.trace(inputs, self.runner.new_path(".tensors")), "fp32")
        for segment in Divergence(self.runner, suspect.cutter, suspect.values, other).segments():
            fault = f"{is_or_are(segment.nodes)} not what {source.description.framework} computes there"
            if segment.pair is not None and not segment.is_certain:
                fault += f" ({segment.pair.certainty})"
            culprit = culprit_of(segment.nodes, "translation", segment.finding, fault)
            self.outcome.culprits.append((culprit, self._reproducer(segment, culprit.message)))
            if not segment.is_certain:
                break

    def _only_stored_outputs_differ(self, suspect: Suspect) -> bool:
        return self.subject.sample.expected is not None and suspect.probe(suspect.cutter.live_nodes()).status == "pass"

    def _reproducer(self, segment: Segment, title: str) -> Files:
        """Write a reproducer that runs the exporter, and so passes once that is fixed. Failing that, cut the graph."""
        source = self.model.source
        names = [source_name_of(value) for node in segment.nodes for value in node.outputs]
        try:
            excerpt = source.excerpt("graph", self.subject.sample.inputs, names, self.runner.new_path(".export"))
        except CheckStopped:
            source.restart_if_dead()
        else:
            if excerpt.runner:
                finding = dataclasses.replace(segment.finding, allowances={})  # They are keyed by the graph's names.
                return reproducers.of_excerpt(excerpt, finding, title, excerpt.runner)
        return segment.reproducer(title)
