"""One comparison from start to end, as the commands that judge outputs share it."""

import dataclasses
import functools
from pathlib import Path

from convcheck import registry
from convcheck.cluster.shards import Shards
from convcheck.commands.options import Job
from convcheck.data.streams import only, spooled
from convcheck.engine import checks as lineup
from convcheck.engine.candidates import BackendCandidate, Candidate
from convcheck.engine.checkpoint import Checkpoint
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.loop import GRAPH_SAMPLES, Comparison, Progress
from convcheck.errors import Crashed, Failed, counted
from convcheck.graph.decisions import detection_outputs
from convcheck.graph.model import Graph, digest_of, weight_bytes
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.locate.locator import FailedCheck, Locator
from convcheck.results import GRAPH_CHECK, Check, Report
from convcheck.sources.client import SourceClient
from convcheck.sources.reference import Reference
from convcheck.sources.samples import choose_samples
from convcheck.sources.translations import Translation, Translations
from convcheck.tensors import Tensors, specs_of
from convcheck.timing.stopwatch import Stopwatch
from convcheck.workers import memory
from convcheck.workers.pool import WorkerPool

_LARGE_MODEL = 4 << 20


class Session:
    """Making one loads the model and finds its samples, while the backends import their frameworks."""

    def __init__(
        self,
        pool: WorkerPool,
        job: Job,
        candidates: list[Candidate],
        renamed: dict[str, str],
        progress: Progress | None,
        shards: Shards | None = None,
    ) -> None:
        rules, tell = job.rules, progress or (lambda _: None)
        self._pool, self._job, self._tell, self._stopwatch = pool, job, tell, Stopwatch()
        tell(f"loading {job.model.label}")
        self.source = SourceClient(job.model, pool)
        self._translations = Translations(self.source, pool.scratch, job.cache)
        self._shards = shards
        for candidate in () if shards else candidates[: memory.checks_at_once(0)]:
            candidate.start(pool)
        self._envelopes = Envelopes(pool, self._translations)
        with self._stopwatch.timing("load"):
            self.source.load()
        self._stand_ins = {} if shards else lineup.add_simulations(candidates, pool)
        tell("translating it")
        with self._stopwatch.timing("translate"):
            self.first, self._dataset = choose_samples(job.feeding, self.source, self._translations)
            self._reference = Reference(self.source, self.first, self._dataset, renamed)
            rules.check_names(self._reference.first)
            needs_graph = (
                rules.tolerance is None or job.wishes.dump or any(isinstance(c, BackendCandidate) for c in candidates)
            )
            made = self._translations.graph_for(self.first.inputs) if needs_graph else None
        if rules.tolerance is None and not self._translations.was_cached:  # Its envelopes are likely cached too.
            self._envelopes.start()
        lineup.check_map(renamed, [*self.first.inputs, *self._reference.first])
        self._graph: Graph | None = made.graph if isinstance(made, Translation) else None
        if not rules.any_order and self._graph is not None:
            rules = dataclasses.replace(rules, any_order=self._detections(self._graph))
        self._rules, self._renamed = rules, renamed
        job.wishes.check_names(list(self._graph.graph) if self._graph else [])
        if job.plan is not None:
            job.plan.require_model(self.fingerprint(), self._graph, job.model.label)
        self.inquiry = Locator(pool, self.source, self._translations, self._envelopes, job.wishes)
        self.is_for_repair = False
        """The data is then kept for further runs, and what a backend lacks is located too."""
        self.keeps_workers = False
        self._tally(candidates)

    def fingerprint(self) -> str:
        return self.source.fingerprint() or (digest_of(self._graph) if self._graph else "")

    def line_up(self, candidates: list[Candidate]) -> None:
        """Other checks, for another `finish`."""
        self._stand_ins = lineup.add_simulations(candidates, self._pool)
        self._tally(candidates)

    def _tally(self, candidates: list[Candidate]) -> None:
        """Only nodes that a plan keeps in float32 change the envelope."""
        keys = {c: (c.precision, c.plan if c.plan and c.plan.nodes("float32") else None) for c in candidates}
        error_models = {
            key: ErrorModel(
                functools.partial(self._envelopes.make, *key), self._rules, key[0], " planned" * bool(key[1])
            )
            for key in keys.values()
        }
        self._tallies = {candidate: Judge(error_models[key]) for candidate, key in keys.items()}

    def keep_to_one_build(self, needs_fixed_shapes: bool) -> None:
        """Leave out the samples that what is built for the first one cannot take."""
        made, shapes = self._translations.graph_for(self.first.inputs), specs_of(self.first.inputs)

        def fits(inputs: Tensors) -> bool:
            return specs_of(inputs) == shapes or (
                isinstance(made, Translation) and not needs_fixed_shapes and made.takes(inputs)
            )

        self._dataset = only(
            self._dataset,
            fits,
            f"the model is written for {' '.join(map(str, shapes))}, so samples that it cannot take were left out",
        )

    def finish(self, out: Path | None, resume: bool) -> Report:
        self._checkpoint = Checkpoint(out, self._identity() if out else {}, self._tallies)
        notes = [self._checkpoint.restore()] if resume else []
        turns = [list(self._tallies)] if self._shards else lineup.in_turns(list(self._tallies), self._graph)
        notes += [f"the samples ran on a Ray cluster of {counted(self._shards.nodes, 'node')}"] if self._shards else []
        if len(turns) > 1 or self.is_for_repair:
            self._dataset = spooled(self._dataset, self._pool.scratch / "samples")
        dataset = self._dataset
        comparison = Comparison(
            self._pool,
            self._reference,
            self._translations,
            self._tallies,
            self._checkpoint,
            self._stopwatch,
            self._tell,
            is_large=self._graph is not None and weight_bytes(self._graph) > _LARGE_MODEL,
            answers=self._shards.answers if self._shards else None,
        )
        for turn in turns:
            # The search for culprits can use the worker of a check that has failed.
            comparison.run(
                dataset,
                turn,
                lambda c: (
                    len(turns) == 1 and (self.keeps_workers or bool(self._tallies[c].failed or c.history.facts.regions))
                ),
            )
        self.inquiry.begin()
        with self._stopwatch.timing("locate"):
            checks = tuple(self._followed(candidate, self._check(candidate)) for candidate in self._tallies)
        source = self.source.description
        notes += [f"rows of {', '.join(self._rules.any_order)} are matched in any order"] * bool(self._rules.any_order)
        return Report(
            model=self._job.model.label,
            kind=source.kind,
            reference=self._reference.name,
            data=dataset.description,
            inputs=tuple(str(spec) for spec in specs_of(self.first.inputs)),
            checks=checks,
            notes=(*self._job.notes, *source.notes, *dataset.notes, *self._reference.notes, *notes),
            durations_s=self._stopwatch.seconds | {"total": self._stopwatch.elapsed},
            versions=registry.run_versions([*source.libraries, *(name for c in self._tallies for name in c.libraries)]),
            log=self._pool.log_tail(),
            files=self.inquiry.files,
            command=self._job.command or self._call(),
        )

    def tidy_up(self) -> None:
        """A check that crashed part of the way can still be resumed."""
        if any(isinstance(c.stopped, Crashed) and tally.samples for c, tally in self._tallies.items()):
            self._checkpoint.save(now=True)
        else:
            self._checkpoint.discard()

    def _followed(self, candidate: Candidate, check: Check) -> Check:
        tally, symptoms = self._tallies[candidate], ("crashed", "unsupported") if self.is_for_repair else ("crashed",)
        overflowed = tally.error_model.stats.overflowed_on if check.status == "fail" else None
        stopped = candidate.stopped_on if isinstance(candidate, BackendCandidate) else None
        if check.status == "fail":
            is_refused = isinstance(candidate.stopped, Failed) and not candidate.stopped.regions
            faulty = self.first if candidate.history.facts.fault else None
            sample = tally.worst[1] if tally.worst else overflowed or faulty or (stopped if is_refused else None)
        else:
            sample = stopped if check.status in symptoms and self._graph is not None else None
        if sample is not None and self._job.wishes.locate:
            self._tell(f"locating the fault of {candidate.name}")
        inherits = tally.follows_graph and tally.worst is not None and overflowed is None
        check = self.inquiry.follow(FailedCheck(candidate, check, sample or self.first, sample is not None, inherits))
        if not self.keeps_workers:
            candidate.close()
        return check

    def _call(self) -> str:
        """The library's call, with a word in the place of what it cannot spell."""
        model, (data, *arguments) = self._job.model, self._job.arguments
        backends = [c.name for c in self._tallies if isinstance(c, BackendCandidate) and c.name != GRAPH_CHECK]
        words = ["model" if model.is_live else repr(model.label), data, f"backends={backends}"]
        words += ["against=ports"] * any(not isinstance(c, BackendCandidate) for c in self._tallies)
        return f"convcheck.compare({', '.join([*words, *arguments])})"

    def _detections(self, graph: Graph) -> tuple[str, ...]:
        """Not a count of them, which has no rows to move."""
        outputs = {name: y for name, y in self._reference.first.items() if name in detection_outputs(graph) and y.ndim}
        is_batched = all(y.shape[0] == 1 for y in outputs.values()) and any(y.ndim > 2 for y in outputs.values())
        return tuple(name for name, y in outputs.items() if y.ndim > is_batched)

    def _identity(self) -> dict[str, str]:
        return {
            "library versions": str(registry.run_versions(name for c in self._tallies for name in c.libraries)),
            "model weights": str(self.source.fingerprint()),
            "checks": str([candidate.identity() for candidate in self._tallies]),
            "rules": str((self._rules, self._renamed)),
        }

    def _check(self, candidate: Candidate) -> Check:
        facts, doubt = candidate.history.facts, None
        stand_in = None if self._reference.is_stored else self.source.description.stand_in
        if isinstance(candidate, BackendCandidate) and candidate.spec.name == stand_in:
            doubt = "this backend computed the reference too, so it was compared with itself"
        known = CheckContext(
            candidate.stopped, facts.fault, doubt or facts.proves_nothing, self._reference.nondeterministic
        )
        check = conclude(candidate.blank_check(), self._tallies[candidate], known)
        if candidate.stopped is None and check.samples < candidate.history.place:
            rested = f"beyond the first {GRAPH_SAMPLES} samples, it ran only on those in which a backend looked wrong"
            check = dataclasses.replace(check, notes=(*check.notes, rested))
        return lineup.point_to_stand_in(check, self._stand_ins.get(candidate.name))
