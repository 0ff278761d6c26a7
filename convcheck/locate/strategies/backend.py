"""Locating the faults of a backend that is built from the graph."""

import contextlib

from convcheck.build.client import BuilderClient
from convcheck.build.spec import Spec
from convcheck.engine.backends import BackendCandidate
from convcheck.errors import CheckStopped, listing
from convcheck.graph.origin import describe
from convcheck.locate import layers, regions
from convcheck.locate.culprits import find_culprits, probe_trivial_graph
from convcheck.locate.locator import Locator
from convcheck.locate.runner import OutOfTime
from convcheck.locate.suspect import Suspect


class BackendLocator(Locator[BackendCandidate]):
    """Builds ever smaller parts of the graph on the backend, until the smallest that fail are left."""

    suspect_class: type[Suspect] = Suspect

    @property
    def spec(self) -> Spec:
        """The SPEC to build parts with."""
        return self.candidate.spec

    def builder(self) -> BuilderClient:
        return self.candidate.builder

    def examine(self) -> None:
        check = self.subject.check
        searches = self.subject.needs_search
        if searches and self.subject.inherits_fault:
            self.outcome.message = "this check only inherits the wrong graph, so none of its nodes is blamed"
            searches = False
            if not (self.options.asks_for_details or regions.need_own_runs(check)):
                return
        if searches and self.fails_on_any_graph():
            return
        suspect = self.suspect()
        if check.samples:
            self.outcome.regions.extend(regions.run_each_alone(suspect, check))
        if searches:
            self.search(suspect)
        elif self.options.search:
            self._search_wrong_region(suspect)
        self._add_requested_details(suspect)
        if searches and check.status == "fail" and not self.outcome.layers:
            self._add_layers_for_the_plot(suspect)

    def fails_on_any_graph(self) -> bool:
        """Try a graph that only copies its input. Return True if that fails too, so no node can be at fault."""
        control = probe_trivial_graph(self.runner, self.spec)
        if control.status == self.subject.check.status:
            cause = "the backend does the same on a graph that only copies its input"
        elif control.status == "unavailable":
            cause = control.message
        else:
            return False
        self.outcome.message = f"{cause}, so no node is blamed"
        return True

    def suspect(self) -> Suspect:
        """Compute every tensor of the graph on the sample, which the parts are then fed with."""
        cutter = self.cutter()
        values = self.runner.trace(cutter, self.subject.sample.inputs)
        region_nodes = self.candidate.history.info.nodes_by_region()
        return self.suspect_class(self.runner, self.spec, self.candidate.plan, cutter, values, region_nodes)

    def search(self, suspect: Suspect) -> None:
        find_culprits(suspect, self.subject.check.status, self.outcome)
        self._announce(suspect)

    def _search_wrong_region(self, suspect: Suspect) -> None:
        """Search the first region that is wrong on its own, although the model's outputs pass."""
        wrong = regions.first_wrong(self.outcome.regions)
        if wrong is None:
            return
        find_culprits(suspect, "fail", self.outcome, among=suspect.nodes_in_region(wrong))
        if self.outcome.culprits:
            self._announce(suspect)

    def _announce(self, suspect: Suspect) -> None:
        if self.options.on_found is not None:
            self.options.on_found(suspect, self.outcome)

    def _add_requested_details(self, suspect: Suspect) -> None:
        """Do what `--layers`, `--dump` and `--reproduce` ask for."""
        options = self.options
        nodes = list(suspect.cutter.graph.graph)
        if options.layers or options.dump:
            got = suspect.trace(self.subject.sample.inputs)
            self.outcome.dumps = layers.dump_files(layers.matching_nodes(nodes, options.dump), suspect.values, got)
            if options.layers:
                self.outcome.layers.extend(layers.measure_layers(suspect, got))
        if chosen := layers.matching_nodes(nodes, options.reproduce):
            finding = suspect.probe(chosen)
            title = listing(map(describe, chosen))
            self.outcome.requested_reproducer = suspect.reproducer(
                chosen, finding, "region" if finding.info.regions else "backend", title
            )

    def _add_layers_for_the_plot(self, suspect: Suspect) -> None:
        """Measure the error at each node, if that works in the time that is left."""
        with contextlib.suppress(CheckStopped, OutOfTime):
            got = suspect.trace(self.subject.sample.inputs)
            self.outcome.layers = [layers.layer_of(node, suspect.values, got) for node in suspect.cutter.live_nodes()]
