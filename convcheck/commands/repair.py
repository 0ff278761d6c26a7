"""`repair`: search for a smallest plan under which a backend passes, and confirm it on the whole dataset."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from convcheck.build.backends import make_backend, precision_of
from convcheck.build.spec import Spec, parse_spec
from convcheck.commands.job import Job, make_job
from convcheck.commands.options import Judging, Location
from convcheck.engine.checks import Checks
from convcheck.engine.running import run_checks
from convcheck.errors import UsageError
from convcheck.files import make_folder, write_whole
from convcheck.graph.plan import Plan
from convcheck.locate.int8_remedies import Int8Planner
from convcheck.locate.locating import locate
from convcheck.locate.remedies import Planner
from convcheck.progress import Progress
from convcheck.results import GRAPH_CHECK, Check, Report
from convcheck.workers.pool import WorkerPool

PLAN_NAME = "plan.json"
_MAX_ROUNDS = 8
"""A plan that fixes the faults of one sample can leave others to show on the next."""


@dataclass(frozen=True)
class Repair:
    report: Report
    """The report of the last run, which used the plan if there is one."""
    plan: Plan | None
    """None if no plan helps. It has no steps if the backend passes as it is."""

    @property
    def passed(self) -> bool:
        return self.plan is not None


def repair(
    model: Any,
    backend: str,
    data: Any = None,
    *,
    out: Location | None = None,
    progress: Progress | None = None,
    **arguments: Unpack[Judging],
) -> Repair:
    """Search for a plan under which `backend` passes. With `out`, write the plan and the report there.

    The argument `plan` is an earlier plan to extend.
    """
    spec = parse_spec(backend)
    job = make_job(model, data, arguments).with_load_options(shares_draws=True)
    if make_backend(spec).source_form:
        raise UsageError(
            f"'{backend}' is not built from the graph, so no plan can apply. Leave its importer option out."
        )
    folder = None if out is None else make_folder(Path(out))
    with WorkerPool(job.timeout) as pool:
        report, plan = _search(pool, job, spec, progress)
    result = Repair(report, plan if _is_repaired(report) else None)
    if folder is not None:
        result = dataclasses.replace(result, report=dataclasses.replace(report, folder=str(folder)))
        result.report.save(folder)
        if result.plan is not None:
            write_whole(folder / PLAN_NAME, result.plan.model_dump_json(indent=1) + "\n")
    return result


def _search(pool: WorkerPool, job: Job, spec: Spec, progress: Progress | None) -> tuple[Report, Plan]:
    """Compare and extend the plan in turn, until it passes or stops growing. Return the last report and its plan."""
    checks = job.checks_for([spec])
    model = job.open_model(pool, checks, progress).replayable()
    empty_plan = Plan(model=model.source.label, fingerprint=model.fingerprint(), backend=spec.text)
    is_int8 = precision_of(spec) == "int8"
    planner = (Int8Planner if is_int8 else Planner)(job.plan or empty_plan, job.rules)
    on_found = planner.extend if isinstance(planner, Planner) else None
    job = job.with_locating(search=True, stop_statuses=("crashed", "unsupported"), on_found=on_found)
    envelopes = None
    entries: dict[str, Check] = {}
    for _ in range(_MAX_ROUNDS):
        tried = planner.plan
        run = run_checks(model, checks, job.rules, progress, envelopes=envelopes)
        report = job.annotated(locate(run, job.locating, progress), run.checks)
        if isinstance(planner, Int8Planner):
            entries |= {check.name: check for check in report.checks}
            report = dataclasses.replace(report, checks=tuple(entries.values()))
            planner.extend(run, report)
            tried = tried.model_copy(update={"ranges": planner.plan.ranges})
        if report.passed or planner.plan == tried:
            break
        checks = dataclasses.replace(job, plan=planner.plan).checks_for([spec])
        if is_int8:  # The plan changes nothing in the float checks, so their first results stand.
            checks = Checks(backends=tuple(candidate for candidate in checks.backends if candidate.quantizes))
        envelopes = run.envelopes
    return report, tried


def _is_repaired(report: Report) -> bool:
    """Tell whether the plan is worth keeping. For an accelerator that is not here, its simulation decides."""
    has_no_fault = all(check.passed or check.status == "unavailable" for check in report.checks)
    return has_no_fault and any(check.passed for check in report.checks if check.name != GRAPH_CHECK)
