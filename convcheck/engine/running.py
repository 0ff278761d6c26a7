"""`run_checks`: set up the judges, run the loop, and give each check its verdict."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convcheck import registry
from convcheck.engine.candidate import Candidate
from convcheck.engine.checkpoint import Checkpoint
from convcheck.engine.checks import Checks
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.loop import GRAPH_SAMPLES, SampleLoop
from convcheck.engine.remote import Remote
from convcheck.errors import UsageError, listing
from convcheck.graph.decisions import detection_outputs
from convcheck.graph.narrowing import Precision
from convcheck.graph.plan import Plan
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.progress import Progress
from convcheck.results import Check, Report
from convcheck.sources.opening import OpenModel
from convcheck.tensors import specs_of


@dataclass(frozen=True)
class Run:
    """The checks after their last sample."""

    model: OpenModel
    checks: Checks
    judges: Mapping[Candidate, Judge]
    envelopes: Envelopes
    checkpoint: Checkpoint
    keeps_workers: bool
    """Whether the caller has further use for the candidates' workers."""
    notes: tuple[str, ...]

    def verdict(self, candidate: Candidate) -> Check:
        """Make a check's entry for the report, which has no culprits yet."""
        info = candidate.history.info
        proves_nothing = info.proves_nothing
        if self._computed_the_reference(candidate):
            proves_nothing = "this backend computed the reference too, so it was compared with itself"
        context = CheckContext(candidate.stopped, info.fault, proves_nothing, self.model.reference.nondeterministic)
        check = conclude(candidate.blank_check(), self.judges[candidate], context)
        if candidate.stopped is None and check.samples < candidate.history.position:
            rested = f"after the first {GRAPH_SAMPLES} samples, this check ran only where a backend looked wrong"
            check = dataclasses.replace(check, notes=(*check.notes, rested))
        if substitute := self.checks.substitutes.get(candidate.name):
            instead = "the partition and the host module, with the regions simulated on the CPU"
            check = dataclasses.replace(
                check, message=f"{check.message}. Checked instead, as '{substitute}': {instead}"
            )
        return check

    def report(self, checks: tuple[Check, ...], files: dict[str, bytes]) -> Report:
        """Make the report around the checks' final entries."""
        model = self.model
        description = model.source.description
        return Report(
            model=model.source.label,
            kind=description.kind,
            reference=model.reference.name,
            data=model.dataset.description,
            inputs=tuple(map(str, specs_of(model.first.inputs))),
            checks=checks,
            notes=(*model.notes, *self.notes),
            durations_s=model.stopwatch.seconds | {"total": model.stopwatch.elapsed},
            versions=registry.run_versions([*description.libraries, *_libraries(self.checks)]),
            log=model.pool.log_tail(),
            files=files,
        )

    def _computed_the_reference(self, candidate: Candidate) -> bool:
        if self.model.reference.is_stored:
            return False
        stand_in = self.model.source.description.stand_in
        return any(backend is candidate and backend.spec.name == stand_in for backend in self.checks.backends)


def run_checks(
    model: OpenModel,
    checks: Checks,
    rules: Rules,
    progress: Progress | None = None,
    *,
    checkpoint_folder: Path | None = None,
    resume: bool = False,
    remote: Remote | None = None,
    envelopes: Envelopes | None = None,
    keep_workers: bool = False,
) -> Run:
    """Run every check on every sample. Raise `UsageError` if a rule, a mapped name or a plan does not fit the model.

    `envelopes` may be that of an earlier run of this model, whose worker is then used again.
    """
    _check_fit(model, checks, rules)
    envelopes = envelopes or Envelopes(model.pool, model.translations)
    if rules.tolerance is None and not model.translations.was_cached:  # A cached graph likely has cached envelopes.
        envelopes.start()
    if remote is None:
        checks = checks.with_substitutes(model.pool)
    if not rules.any_order:
        rules = dataclasses.replace(rules, any_order=_detections(model))
    judges = _make_judges(checks, rules, envelopes)
    identity = _identity(model, checks, rules) if checkpoint_folder else {}
    checkpoint = Checkpoint(checkpoint_folder, identity, judges)

    notes = []
    if resume:
        notes.append(checkpoint.restore())
    if remote is not None:
        notes.append(remote.note)
    if rules.any_order:
        notes.append(f"rows of {', '.join(rules.any_order)} are matched in any order")

    turns = [checks] if remote else checks.in_turns(model.weight_bytes)
    if len(turns) > 1:
        model = model.replayable()
    loop = SampleLoop(model, judges, checkpoint, remote, progress)
    for turn in turns:
        loop.run(turn)
        for candidate in turn:
            # Locating uses the worker of a check that failed or has regions. Another turn needs the RAM more.
            is_needed = keep_workers or judges[candidate].failed or candidate.history.info.regions
            if len(turns) > 1 or not is_needed:
                candidate.close()
    return Run(model, checks, judges, envelopes, checkpoint, keep_workers, tuple(notes))


def _check_fit(model: OpenModel, checks: Checks, rules: Rules) -> None:
    rules.check_names(model.reference.first)
    names = [*model.first.inputs, *model.reference.first]
    for name in model.name_map:
        if name not in names:
            raise UsageError(
                f"--map names '{name}', which the model lacks. Left of the = goes one of: {listing(names, 20)}."
            )
    for plan in {candidate.plan for candidate in checks if candidate.plan}:
        plan.require_model(model.fingerprint(), model.graph, model.source.label)


def _detections(model: OpenModel) -> tuple[str, ...]:
    """Name the outputs that list detections, whose rows may come in any order. A count of them has no rows."""
    if model.graph is None:
        return ()
    detected = detection_outputs(model.graph)
    outputs = {name: array for name, array in model.reference.first.items() if name in detected and array.ndim}
    arrays = outputs.values()
    has_batch_axis = all(array.shape[0] == 1 for array in arrays) and any(array.ndim > 2 for array in arrays)
    row_axis = 1 if has_batch_axis else 0
    return tuple(name for name, array in outputs.items() if array.ndim > row_axis)


def _make_judges(checks: Checks, rules: Rules, envelopes: Envelopes) -> dict[Candidate, Judge]:
    """Give each check a judge. Checks with the same envelope share an error model, so that it is computed once."""
    error_models: dict[tuple[Precision, Plan | None], ErrorModel] = {}
    judges = {}
    for candidate in checks:
        precision = candidate.precision
        # A plan changes the envelope only through the nodes that it keeps in float32.
        plan = candidate.plan if candidate.plan and candidate.plan.nodes("float32") else None
        if (precision, plan) not in error_models:
            make_envelope = functools.partial(envelopes.of_model, precision, plan)
            error_models[precision, plan] = ErrorModel(make_envelope, rules, precision, " planned" if plan else "")
        judges[candidate] = Judge(error_models[precision, plan])
    return judges


def _identity(model: OpenModel, checks: Checks, rules: Rules) -> dict[str, str]:
    """Describe all that must be the same for a run to be resumed. The versions include convcheck's own."""
    return {
        "library versions": str(registry.run_versions(_libraries(checks))),
        "model weights": str(model.source.fingerprint()),
        "checks": str([candidate.identity() for candidate in checks]),
        "rules": str((rules, dict(model.name_map))),
    }


def _libraries(checks: Checks) -> list[str]:
    return [name for candidate in checks for name in candidate.libraries]
