"""`repair`: search for a smallest plan under which a backend passes, and confirm it on the whole dataset."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from convcheck.build.backends import make_backend
from convcheck.build.spec import parse_spec
from convcheck.commands import options
from convcheck.commands.options import Judging, Location
from convcheck.commands.session import Session
from convcheck.engine import checks as lineup
from convcheck.engine.loop import Progress
from convcheck.errors import UsageError
from convcheck.files import make_folder, write_whole
from convcheck.graph.plan import Plan
from convcheck.locate import remedies
from convcheck.locate.builds import Suspect
from convcheck.locate.outcome import Outcome
from convcheck.results import Report
from convcheck.workers.pool import WorkerPool

PLAN_NAME = "plan.json"
_MOST_ROUNDS = 8
"""A plan that mends one sample's faults can leave others to show on the next."""


@dataclass(frozen=True)
class Repair:
    report: Report
    """Of the last run: with the plan, if there is one."""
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
    """`plan` among the arguments is a plan to go on from. With `out`, the plan and the report are written there."""
    spec, job = parse_spec(backend), options.job_of(model, data, arguments)
    if make_backend(spec).source_form:
        raise UsageError(
            f"'{backend}' is not built from the graph, so no plan can apply. Leave its importer option out."
        )
    folder, job = (
        None if out is None else make_folder(Path(out)),
        dataclasses.replace(job, wishes=dataclasses.replace(job.wishes, locate=True)),
    )
    with WorkerPool(job.timeout) as pool:
        session = Session(pool, job, lineup.line_up(job, [spec]), {}, progress)
        session.is_for_repair = True
        plan = job.plan or Plan(model=job.model.label, fingerprint=session.fingerprint(), backend=spec.text)

        def extend(suspect: Suspect, outcome: Outcome) -> None:
            nonlocal plan
            nodes = {node.name: node for node in suspect.cutter.graph.graph}
            for culprit, _ in outcome.culprits:
                if (
                    remedy := remedies.remedy_for(
                        suspect, [nodes[name] for name in culprit.nodes], culprit.message, plan
                    )
                ) is not None:
                    plan = plan.with_step(remedy)
            ranked = [nodes[name] for name in outcome.suspects if name not in plan.nodes("float32")]
            if not outcome.culprits and (remedy := remedies.fewest_in_float32(suspect, ranked, job.rules, plan)):
                plan = plan.with_step(remedy)

        session.inquiry.on_found = extend
        for _ in range(_MOST_ROUNDS):
            tried, report = plan, session.finish(None, resume=False)
            if report.passed or plan == tried:
                break
            session.line_up(lineup.line_up(dataclasses.replace(job, plan=plan), [spec]))
    # An accelerator that is not here has been simulated. Its plan is kept, though it cannot be called confirmed.
    is_mended = all(check.passed or check.status == "unavailable" for check in report.checks) and any(
        c.passed for c in report.checks[1:]
    )
    if folder is not None:
        report = dataclasses.replace(report, folder=str(folder))
        report.save(folder)
        if is_mended:
            write_whole(folder / PLAN_NAME, tried.model_dump_json(indent=1) + "\n")
    return Repair(report, tried if is_mended else None)
