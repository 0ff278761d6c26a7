"""What follows a comparison: for each check that failed, the search that fits it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convcheck import evaluators
from convcheck.build.backends import GRAPH_SPEC, PRECISION, make_backend
from convcheck.build.spec import Spec
from convcheck.codegen.spelling import Names
from convcheck.data.sample import Sample
from convcheck.engine.candidates import BackendCandidate, Candidate, PortCandidate
from convcheck.engine.envelopes import Envelopes
from convcheck.errors import CheckStopped, UsageError, counted, listing
from convcheck.graph.model import Node, name_of
from convcheck.graph.origin import describe, source_name_of
from convcheck.locate import builds, layers, regions, reproducers
from convcheck.locate.builds import Suspect
from convcheck.locate.divergence import Divergence, Other, Stretch
from convcheck.locate.importers import locate_in_importer
from convcheck.locate.outcome import Files, Outcome, culprit_of
from convcheck.locate.parts import Cutter
from convcheck.locate.runner import OutOfTime, SubgraphRunner
from convcheck.results import Check, Search
from convcheck.sources.client import SourceClient
from convcheck.sources.translations import Translations
from convcheck.workers.pool import WorkerPool

_INHERITS = "it only inherits the wrong graph, so none of its nodes is blamed"


@dataclass(frozen=True)
class LocateOptions:
    locate: bool
    seconds: float
    layers: bool = False
    dump: tuple[str, ...] = ()
    reproduce: tuple[str, ...] = ()

    def check_names(self, nodes: Sequence[Node]) -> None:
        for flag, patterns in (("--dump", self.dump), ("--reproduce", self.reproduce)):
            for pattern in (pattern for pattern in patterns if not layers.chosen(nodes, [pattern])):
                raise UsageError(
                    f"{flag} '{pattern}' names no node, module or tensor. "
                    f"The nodes are: {listing(map(name_of, nodes), 12)}."
                )


@dataclass(frozen=True)
class FailedCheck:
    """A check, with the sample to look at."""

    candidate: Candidate
    check: Check
    sample: Sample
    is_wrong: bool
    """Whether its status can have come from a node."""
    follows_graph: bool


class Locator:
    def __init__(
        self,
        pool: WorkerPool,
        source: SourceClient,
        translations: Translations,
        envelopes: Envelopes,
        wishes: LocateOptions,
    ) -> None:
        self._pool, self._source, self._translations, self._envelopes = pool, source, translations, envelopes
        self._wishes = wishes
        self.begin()
        self.on_found: Callable[[Suspect, Outcome], None] = lambda *_: None
        """Gets each search of a backend that is built from the graph, while its worker is still there."""

    def begin(self) -> None:
        """The files of another report."""
        self.files: Files = {}
        self._stems = Names()

    def follow(self, lead: FailedCheck) -> Check:
        wishes, candidate = self._wishes, lead.candidate
        searches = wishes.locate and lead.is_wrong
        if regions.is_whole(lead.check) and lead.check.samples:
            whole = dataclasses.replace(
                lead.check.regions[0],
                status=lead.check.status,
                z=max((o.z for o in lead.check.outputs if o.z is not None), default=None),
            )
            lead = dataclasses.replace(lead, check=dataclasses.replace(lead.check, regions=(whole,)))
        if not searches and not self._has_more_to_do(lead.check):
            return lead.check
        helper = (
            candidate
            if isinstance(candidate, BackendCandidate)
            else BackendCandidate(GRAPH_SPEC, make_backend(GRAPH_SPEC))
        )
        lab, outcome, start = (
            SubgraphRunner(self._pool, self._envelopes, helper, wishes.seconds),
            Outcome(),
            time.monotonic(),
        )
        try:
            self._search(lab, lead, searches, outcome)
        except OutOfTime:
            left = outcome.suspects
            reached = f", having narrowed a fault down to {counted(len(left), 'node')}: {listing(left)}" if left else ""
            outcome.message = f"the search ran out of its {wishes.seconds:g} s{reached}. --locate-time gives it more"
            outcome.is_complete = False
        except CheckStopped as error:
            outcome.message, outcome.is_complete = f"the search could not go on: {error}", False
            self._source.revive()
        finally:
            if helper is not candidate:
                helper.close()
        search = Search(
            outcome.is_complete,
            outcome.message,
            lead.sample.name,
            tuple(lab.builds),
            round(time.monotonic() - start, 2),
            tuple(outcome.suspects),
        )
        return self._filed(
            regions.judged(lead.check, outcome.regions),
            outcome,
            search if searches or outcome.culprits or outcome.message else None,
        )

    def _search(self, lab: SubgraphRunner, lead: FailedCheck, searches: bool, outcome: Outcome) -> None:
        candidate, inputs, symptom = lead.candidate, lead.sample.inputs, lead.check.status
        if isinstance(candidate, BackendCandidate) and candidate.backend.source_form:
            if searches:
                locate_in_importer(lab, candidate.spec, self._source, inputs, symptom, outcome)
            return
        made = self._translations.graph_for(inputs)
        if isinstance(made, CheckStopped):
            raise made
        cutter = Cutter(made.graph)
        if isinstance(candidate, PortCandidate):
            self._against_port(lab, cutter, candidate, lead, searches, outcome)
            return
        assert isinstance(candidate, BackendCandidate)
        spec = candidate.spec.without("require-full") if "require-full" in candidate.spec.options else candidate.spec
        if searches and lead.follows_graph and spec != GRAPH_SPEC:
            searches, outcome.message = False, _INHERITS
        elif searches and (control := builds.on_a_trivial_graph(lab, spec)).status in (symptom, "unavailable"):
            same = "it does the same on a graph that only copies its input"
            outcome.message = f"{same if control.status == symptom else control.message}, so no node is blamed"
            return
        if not (searches or self._has_more_to_do(lead.check)):
            return
        suspect = Suspect(lab, spec, candidate.plan, cutter, lab.trace(cutter, inputs), lead.check.regions)
        if lead.check.samples and not regions.is_whole(lead.check):
            outcome.regions.extend(regions.checked_alone(suspect, lead.check))
        if searches and spec == GRAPH_SPEC and symptom == "fail" and self._against_source(suspect, lead, outcome):
            return
        if searches:
            builds.locate_in_backend(suspect, symptom, outcome)
        elif self._wishes.locate and (wrong := [region for region in outcome.regions if region.status == "fail"]):
            builds.locate_in_backend(
                suspect, "fail", outcome, [n for n in cutter.live_nodes() if builds.holds(wrong[0], [n])]
            )
        if searches or outcome.culprits:
            self.on_found(suspect, outcome)
        if spec != GRAPH_SPEC:
            self._as_wished(suspect, lead, outcome)
        if searches and symptom == "fail" and spec != GRAPH_SPEC and not outcome.layers:
            with contextlib.suppress(CheckStopped, OutOfTime):  # It is only for the report's drawing.
                got = lab.trace(cutter, inputs, spec, candidate.plan)
                outcome.layers = [layers.layer_of(node, suspect.values, got, None) for node in cutter.live_nodes()]

    def _has_more_to_do(self, check: Check) -> bool:
        has_regions = bool(check.regions) and not regions.is_whole(check)
        return bool(
            check.samples and (has_regions or self._wishes.layers or self._wishes.dump or self._wishes.reproduce)
        )

    def _as_wished(self, suspect: Suspect, lead: FailedCheck, outcome: Outcome) -> None:
        wishes, nodes = self._wishes, list(suspect.cutter.graph.graph)
        if wishes.layers or wishes.dump:
            got = suspect.lab.trace(suspect.cutter, lead.sample.inputs, suspect.spec, suspect.plan)
            outcome.dumps = layers.dumps_of(layers.chosen(nodes, wishes.dump), suspect.values, got)
            outcome.layers.extend(layers.layers_of(suspect, got) if wishes.layers else ())
        if asked := layers.chosen(nodes, wishes.reproduce):
            finding = suspect.probe(asked)
            stage = "region" if finding.facts.regions else "backend"
            outcome.reproducers.append(builds.reproducer(suspect, asked, finding, stage, listing(map(describe, asked))))  # type: ignore[arg-type]

    def _against_source(self, suspect: Suspect, lead: FailedCheck, outcome: Outcome) -> bool:
        """Says whether that has settled it. Otherwise the translation is right, and one of our passes is wrong."""
        inputs, lab = lead.sample.inputs, suspect.lab
        other = Other(self._source.run(inputs), *self._source.trace(inputs, lab.path(".tensors")), GRAPH_SPEC)
        for stretch in Divergence(lab, suspect.cutter, suspect.values, other).stretches():
            is_sure = stretch.pair is None or stretch.pair.by == "name"
            how = f"{_is(stretch.nodes)} not what {self._source.description.framework} computes there"
            culprit = culprit_of(
                stretch.nodes,
                "translation",
                stretch.finding,
                how + ("" if is_sure or not stretch.pair else f" ({stretch.pair.certainty})"),
            )
            outcome.culprits.append((culprit, self._of_translation(lab, stretch, lead, culprit.message)))
            if not is_sure:
                break
        if (
            not outcome.culprits
            and lead.sample.expected is not None
            and suspect.probe(suspect.cutter.live_nodes()).status == "pass"
        ):
            outcome.message = (
                "the graph agrees with the model itself, and both differ from the stored outputs, so no node is blamed"
            )
            return True
        return bool(outcome.culprits)

    def _of_translation(self, lab: SubgraphRunner, stretch: Stretch, lead: FailedCheck, title: str) -> Files:
        """Through the exporter, so that the script passes once that is mended, if the source can be cut there."""
        names = [source_name_of(value) for node in stretch.nodes for value in node.outputs]
        try:
            excerpt = self._source.excerpt("graph", lead.sample.inputs, names, lab.path(".export"))
            if excerpt.runner:
                return reproducers.of_code(
                    excerpt.code,
                    excerpt.inputs,
                    excerpt.expected,
                    dataclasses.replace(stretch.finding, allowances={}),
                    title,
                    excerpt.runner,
                )
        except CheckStopped:
            self._source.revive()
        return reproducers.of_graph(stretch.part, stretch.finding, title, evaluators.first().reproducer(), GRAPH_SPEC)

    def _against_port(
        self,
        lab: SubgraphRunner,
        cutter: Cutter,
        port: PortCandidate,
        lead: FailedCheck,
        searches: bool,
        outcome: Outcome,
    ) -> None:
        inputs, precision = lead.sample.inputs, Spec("", "", {PRECISION: port.precision})
        outputs, tensors, origins = port.trace(inputs, self._source.run(inputs), lab.path(".tensors"))
        if not tensors:
            outcome.message = (
                "it shows no tensors of its inside, so the place cannot be found. Give it as a model file" * searches
            )
            return
        ours = lab.trace(cutter, inputs)
        divergence = Divergence(lab, cutter, ours, Other(outputs, tensors, origins, precision))
        stretches = divergence.stretches()
        for stretch in stretches if searches else ():
            pair = stretch.pair
            place = f"its '{origins[pair.other].module or pair.other}', {pair.certainty}" if pair else "its output"
            how = f"{_is(stretch.nodes)} where the port {'also' if outcome.culprits else 'first'} diverges, at {place}"
            culprit = culprit_of(stretch.nodes, "port", stretch.finding, how)
            outcome.culprits.append(
                (
                    culprit,
                    reproducers.of_graph(
                        stretch.part, stretch.finding, culprit.message, evaluators.first().reproducer(), GRAPH_SPEC
                    ),
                )
            )
            if pair is not None and pair.by != "name":  # Behind an error, pairs by value are too often wrong.
                break
        if searches and not stretches:
            paired = counted(len(divergence.pairs), "tensor")
            outcome.message = f"none of the {paired} paired inside it diverges by itself: the error builds up"
        local = {stretch.end: stretch.finding for stretch in stretches}
        for value, pair in divergence.pairs.items() if self._wishes.layers or searches else ():
            if (node := value.producer()) is not None:
                outcome.layers.append(
                    layers.layer_of(
                        node,
                        ours,
                        divergence.theirs,
                        local.get(value) if self._wishes.layers else None,
                        f"{pair.other}, {pair.certainty}" * self._wishes.layers,
                    )
                )
        outcome.dumps = layers.dumps_of(
            layers.chosen(list(cutter.graph.graph), self._wishes.dump), ours, divergence.theirs
        )

    def _filed(self, check: Check, outcome: Outcome, search: Search | None) -> Check:
        stem, culprits = self._stems.fresh(check.name.partition(":")[0].rpartition("/")[2]), []
        for number, (culprit, files) in enumerate(outcome.culprits):
            self.files |= {f"repro/{stem}-{number}/{name}": data for name, data in files.items()}
            culprits.append(dataclasses.replace(culprit, reproducer=f"repro/{stem}-{number}" if files else None))
        notes = []
        for files in outcome.reproducers:
            self.files |= {f"repro/{stem}-chosen/{name}": data for name, data in files.items()}
            notes.append(f"the reproducer that was asked for is in repro/{stem}-chosen")
        self.files |= {f"tensors/{stem}/{name}": data for name, data in outcome.dumps.items()}
        notes += [f"the tensors that were asked for are in tensors/{stem}"] * bool(outcome.dumps)
        return dataclasses.replace(
            check, culprits=tuple(culprits), search=search, layers=tuple(outcome.layers), notes=(*check.notes, *notes)
        )


def _is(nodes: Sequence[Node]) -> str:
    return "is" if len(nodes) == 1 else "are"
