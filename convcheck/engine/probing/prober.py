"""The probes and the coverage of a whole run."""

from collections.abc import Mapping

from convcheck.data.probes.calls import repeated
from convcheck.data.probes.probe import Axis
from convcheck.data.probes.sizes import Declared, free_axes
from convcheck.engine.candidate import Candidate
from convcheck.engine.checks import Checks
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.ports import PortCandidate
from convcheck.engine.probing import coverage
from convcheck.engine.probing.check import CheckProbes
from convcheck.engine.probing.plan import ProbePlan
from convcheck.engine.probing.trials import ProbeTrials
from convcheck.engine.probing.watching import Watcher
from convcheck.errors import CheckStopped, listing
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.progress import Progress, report_progress
from convcheck.quantization.judge import QuantizedJudge
from convcheck.sources.opening import OpenModel


class Prober:
    """Construct it before the samples run, so that the worker which watches the graph's edges starts meanwhile."""

    def __init__(
        self,
        model: OpenModel,
        judges: Mapping[Candidate, Judge],
        rules: Rules,
        envelopes: Envelopes,
        progress: Progress | None,
    ) -> None:
        self.seen = coverage.Seen()
        self.probes: dict[Candidate, CheckProbes] = {}
        self.coverage: dict[Candidate, tuple[str, ...]] = {}
        self._model = model
        self._judges = judges
        self._rules = rules
        self._progress = progress
        self._trials = ProbeTrials(model, judges, rules, envelopes)
        self._is_on = model.dataset.domains is not None if rules.probe is None else rules.probe
        self._base = model.probe_base(self._is_on)
        description = model.source.description
        self._source = Declared.of(description.inputs, description.profiles, model.first.inputs)
        self._watcher = None
        if model.graph is not None and rules.probe is not False:
            with_state = model.translations.with_state
            translation = model.translations.graph_for(with_state(model.first.inputs))
            self._watcher = Watcher(model.pool, translation, self._is_on, feed=with_state)

    def run(self, checks: Checks) -> None:
        """Probe the checks of one turn, after their samples."""
        if self._watcher is not None:
            self._watcher.watch(*self.seen.first)
        for candidate in checks:
            if candidate.stopped is None and self._judges[candidate].samples:
                self._probe(checks, candidate)

    def finish(self) -> tuple[str, ...]:
        """Say what no check has covered."""
        fed = set(self._model.first.inputs).union(*(probes.fed for probes in self.probes.values()))
        optional = (spec.name for spec in self._model.source.description.inputs if spec.optional)
        unfed = [name for name in optional if name not in fed and "." not in name]  # Those with a dot are *args.
        lines = [f"optional inputs that were never fed: {listing(unfed)}"] if unfed else []
        lines += [f"{name} never masked anything" for name in self.seen.constant_masks() if not self._is_on]
        if self._watcher is not None:
            self._watcher.close()
            where = "in the source" if self.seen.is_all_kept else f"in the first {len(self.seen.first)} samples"
            if any(not judge.failed for judge in self._judges.values()):
                lines += coverage.unreached_line(self._watcher.unreached, where)
        return tuple(lines)

    def _probe(self, checks: Checks, candidate: Candidate) -> None:
        axes = free_axes(self._base, self._source, candidate.declared_shapes(self._model))
        lines: list[str] = []
        if self._can_probe(candidate):
            report_progress(self._progress, f"probing {candidate.name}")
            own_watcher = self._own_watcher(candidate)
            watchers = [watcher for watcher in (self._watcher, own_watcher) if watcher is not None]
            has_tolerances = self._rules.tolerance is not None or bool(self._rules.output_tolerances)
            plan = ProbePlan(self._model, self._base, candidate, axes, watchers, has_tolerances)
            probes = self.probes[candidate] = CheckProbes(plan, self._trials, checks)
            timings = list(candidate.history.timings)
            try:
                probes.run(plan if self._is_on else [[repeated(self._base.inputs)]])
            except CheckStopped as error:
                candidate.stop(error)
            candidate.history.timings = timings  # Its latency is that of the samples.
            if own_watcher is not None:
                own_watcher.close()
                lines += coverage.unreached_line(own_watcher.unreached, "in the port")
            if self._is_on:
                lines[:0] = coverage.probes_line(probes.results)
            if probes.failure is not None:
                return
        ranges = self._size_ranges(candidate, axes)
        suggests_probes = not self._is_on and any(len(set(ranges[axis.name])) == 1 for axis in axes)
        self.coverage[candidate] = (*lines, *coverage.sizes_line(ranges, suggests_probes))

    def _size_ranges(self, candidate: Candidate, axes: list[Axis]) -> dict[str, tuple[int, int]]:
        """Give the sizes that a check has passed on, of its own free axes and the source's."""
        own_places = {place for axis in axes for place in axis.places}
        others = [
            axis for axis in free_axes(self._base, self._source, Declared({})) if own_places.isdisjoint(axis.places)
        ]
        passed = self.probes[candidate].sizes if candidate in self.probes else {}
        sizes = {axis.name: [*self.seen.range_of(axis), *passed.get(axis.name, ())] for axis in (*axes, *others)}
        return {name: (min(found), max(found)) for name, found in sizes.items()}

    def _can_probe(self, candidate: Candidate) -> bool:
        reference = self._model.reference
        has_other_draws = reference.has_shared_draws and (reference.is_stored or not candidate.shares_draws())
        # State shows in a second sample, so the user's data needs repeating only if it has none.
        needs_repeat = isinstance(candidate, PortCandidate) and self._judges[candidate].samples == 1
        is_wanted = self._is_on or (self._rules.probe is None and needs_repeat)
        judge = self._judges[candidate]
        has_failed = bool(judge.failed or candidate.history.info.fault)
        if isinstance(judge, QuantizedJudge):
            has_failed = has_failed or judge.has_bug or bool(judge.why_unexamined)
        return is_wanted and not (has_failed or reference.nondeterministic or has_other_draws)

    def _own_watcher(self, candidate: Candidate) -> Watcher | None:
        if not self._is_on or self._model.graph is None or not isinstance(candidate, PortCandidate):
            return None
        translation = candidate.translation(self._model, self._base.inputs)
        if translation is None:
            return None
        watcher = Watcher(self._model.pool, translation, True, candidate.pairing)
        watcher.watch(*self.seen.first)
        return watcher
