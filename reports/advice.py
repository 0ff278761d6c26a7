"""The sentences that the reports share: what is at fault, and what to do next."""

import shlex
from pathlib import Path

from convcheck.errors import counted, listing
from convcheck.results import GRAPH_CHECK, Check, Culprit, Report

_CULPRITS_SHOWN = 8
_STAGE_SENTENCES = {
    "translation": "The translation is at fault.",
    "passes": "convcheck's graph passes are at fault.",
    "lowering": "convcheck's lowering is at fault.",
    "schedules": "convcheck's own kernels are at fault: the result is correct with pipeline=stock.",
    "region": "It runs in region {region}.",
    "host": "It runs in the host module.",
}
_STATUSES_WORST_FIRST = ("fail", "crashed", "unsupported", "inconclusive", "unavailable", "pass")


def describe_culprit(culprit: Culprit) -> str:
    """Give a culprit's message and the stage that is at fault. For some stages the message already says that."""
    if culprit.stage not in _STAGE_SENTENCES:
        return f"{culprit.message}."
    return f"{culprit.message}. {_STAGE_SENTENCES[culprit.stage].format(region=culprit.region)}"


def findings(check: Check, folder: str | None = "") -> list[str]:
    """List a check's culprits, and then the search's message.

    Each reproducer's path starts with `folder`, which is None if they have not been written.
    """
    lines = []
    for culprit in check.culprits[:_CULPRITS_SHOWN]:
        line = describe_culprit(culprit)
        if culprit.reproducer and folder is not None:
            line += f" Reproducer: {Path(folder, culprit.reproducer)}"
        lines.append(line.strip())
    if hidden := check.culprits[_CULPRITS_SHOWN:]:
        lines.append(f"and {counted(len(hidden), 'more culprit')} in the report")
    if check.search and check.search.message:
        lines.append(check.search.message)
    return lines


def next_step(report: Report) -> str:
    """Advise the user on the check with the worst status. Among equals, one with culprits comes first."""
    check = min(report.checks, key=lambda check: (_STATUSES_WORST_FIRST.index(check.status), not check.culprits))
    if check.passed:
        return _next_step_after_pass(report)
    stages = {culprit.stage for culprit in check.culprits}
    if "translation" in stages:
        return "Write that operator in another way in the model, or send its reproducer to the exporter's authors."
    if "calibration" in stages and "port" not in stages:
        return f"Calibrate {check.name} again, on data like this, or set the scales that are given below."
    if stages == {"precision"} and check.name in report.ports:
        return f"Keep the first of these layers of {check.name} in float, or give them finer scales."
    if stages == {"backend"} and check.name in report.ports:
        return f"The graph of {check.name} is right. Change how it is run, or quantize it in another form."
    if hinted := [culprit for culprit in check.culprits if culprit.hint]:
        return _next_step_for_mistakes(check, hinted)
    if "port" in stages:
        return "Fix the port where it first diverges, and compare again."
    if check.name != GRAPH_CHECK and (stages or check.status == "unsupported"):
        command = f"convcheck repair {shlex.quote(report.model)} --backend {shlex.quote(check.name)}"
        return f"Search for a plan that avoids it: {command}, with the same data."
    if check.status == "fail":
        return "Look at the worst samples below, and run again with --layers to see where the error starts."
    if check.status == "crashed":
        return f"{check.name}: {check.message}. See convcheck.log for what the framework printed."
    return f"{check.name}: {check.message}."


def subject_of(report: Report) -> str:
    """Name what the verdict is about: the model, or else the ports that were checked against it."""
    return f"{listing(report.ports, 3)} against {report.model}" if report.ports else report.model


def _next_step_for_mistakes(check: Check, culprits: list[Culprit]) -> str:
    first, *others = culprits
    place = first.port_source or first.port_module
    where = f"{check.name} at {place}" if place else check.name
    rest = f" Then mend the {counted(len(others), 'other mistake')} below." if others else ""
    return f"Mend {where}: {first.hint}.{rest}"


def _next_step_after_pass(report: Report) -> str:
    advice = "Nothing needs fixing."
    if _has_generated_inputs(report):
        advice = "The inputs were generated, so check it on your own data too, with --data."
    if any(check.simulated for check in report.checks):
        advice += " The simulated regions still need a run on the real accelerator."
    return advice


def _has_generated_inputs(report: Report) -> bool:
    # A stored report records where its inputs came from only in `data`: a path, or `generated with seed 0`.
    return report.data.startswith("generated")
