"""The verdict: turns a judge's results into a check's status, message and notes."""

import dataclasses
import math
from dataclasses import dataclass

from convcheck.errors import CheckStopped, Status, counted, listing
from convcheck.graph.narrowing import LOW_PRECISIONS
from convcheck.judge.allowance import LIMIT
from convcheck.judge.judge import Judge, OutputResult
from convcheck.results import GRAPH_CHECK, Check, Output

_MAX_NAMED = 3
"""The most outputs or nodes that one message names."""


@dataclass(frozen=True)
class CheckContext:
    """Everything apart from its outputs that affects a check's status."""

    stopped: CheckStopped | None = None
    """The error that ended the check early."""
    fault: str | None = None
    """The reason why the check fails whatever its outputs are."""
    proves_nothing: str | None = None
    """The reason why the check is inconclusive even if its outputs match."""
    nondeterministic: tuple[str, ...] = ()
    """The outputs in which two runs of the reference on one sample differ."""


def conclude(blank: Check, judge: Judge, context: CheckContext) -> Check:
    """Return `blank` with its status, message, notes and outputs filled in.

    A mismatch takes precedence over a later crash, and only a check that ran to its end can pass.
    """
    stopped = context.stopped
    failed = [
        name for name in judge.failed if name not in context.nondeterministic or judge.outputs[name].shape_mismatch
    ]
    faults = [*_whole_check_faults(judge, context), *_output_faults(judge, failed), *judge.accuracy.faults()]
    why_inconclusive = _why_inconclusive(judge, context)
    notes = _failure_notes(blank.name, judge, stopped) if failed else []
    notes += blank.notes
    notes += _judging_notes(judge)

    status: Status
    if faults:
        status = "fail"
        message = "; ".join(faults)
    elif stopped is not None:
        status = stopped.status
        message = str(stopped)
        if judge.samples:
            notes.append(f"the check matched on {counted(judge.samples, 'sample')} before it stopped")
    elif why_inconclusive:
        status = "inconclusive"
        message = why_inconclusive
    else:
        status = "pass"
        message = f"matches the reference on {counted(judge.samples, 'sample')}"
        if weakness := judge.error_model.stats.sensitivity.weakness():
            notes.append(f"under the given tolerance, {weakness}")

    # An output that matched shares the check's status, unless the check failed because of other outputs. It then
    # passes only if the check could have passed without those.
    status_if_matched: Status
    if not failed:
        status_if_matched = status
    elif stopped or why_inconclusive:
        status_if_matched = "inconclusive"
    else:
        status_if_matched = "pass"
    outputs = tuple(
        _report_output(name, judge, "fail" if name in failed else status_if_matched, blank.simulated)
        for name in judge.outputs
    )
    return dataclasses.replace(
        blank,
        status=status,
        message=f"simulated: {message}" if blank.simulated else message,
        samples=judge.samples,
        outputs=outputs,
        metrics=judge.accuracy.metrics,
        changed=tuple(judge.accuracy.changes),
        notes=tuple(notes),
        exhibits=tuple(judge.exhibits),
    )


def _why_inconclusive(judge: Judge, context: CheckContext) -> str | None:
    """Say why matching outputs would not make the check pass, or return None if they would."""
    if context.nondeterministic:
        names = listing(map(repr, context.nondeterministic))
        return (
            f"the reference differs between two runs on one sample, in {names}, so nothing can "
            "match it. Remove the randomness or state from the model, or make its noise an input"
        )
    if context.proves_nothing:
        return context.proves_nothing
    if not judge.samples:
        return "no sample ran"
    stats = judge.error_model.stats
    if stats.tolerances_only:  # The user's own tolerance decides, however loose it is.
        return None
    return stats.sensitivity.weakness()


def _whole_check_faults(judge: Judge, context: CheckContext) -> list[str]:
    """Describe what fails the check whatever its outputs are."""
    if context.fault:
        return [context.fault]
    precision = judge.error_model.precision
    overflows = judge.error_model.stats.overflows
    # The model must fit the precision that was asked for, even if this backend happens to compute in a wider type.
    if judge.samples and precision in LOW_PRECISIONS and overflows:
        return [f"overflow in {precision}: {listing(overflows, _MAX_NAMED)}, beyond the range of {precision}"]
    return []


def _output_faults(judge: Judge, failed: list[str]) -> list[str]:
    faults = []
    for name in failed[:_MAX_NAMED]:
        faults.append(f"output '{name}' {_describe_failure(judge.outputs[name], judge.samples)}")
    if len(failed) > _MAX_NAMED:
        faults.append(f"and {counted(len(failed) - _MAX_NAMED, 'more output')}")
    return faults


def _describe_failure(result: OutputResult, samples: int) -> str:
    """Say how an output failed, as a phrase that follows its name."""
    if result.shape_mismatch:
        return result.shape_mismatch
    assert result.differences is not None
    in_samples = f"in {result.failed_samples:,} of {counted(samples, 'sample')}"
    if result.differences.nonfinite_mismatches:
        return f"has NaN or infinity in different places from the reference, {in_samples}"
    differs = f"differs by up to {result.differences.max_abs:.3g} {in_samples}"
    if result.rules == {"exact"}:
        return f"{differs}, but must match exactly"
    if "tolerance" in result.rules:
        return f"{differs}, beyond the tolerance"
    return f"{differs}: z = {result.z:.3g}, and {LIMIT:g} is the limit"


def _failure_notes(check_name: str, judge: Judge, stopped: CheckStopped | None) -> list[str]:
    """Write the notes for a check whose outputs failed: the likely causes, and whether it also stopped early."""
    notes = []
    if judge.follows_graph and check_name != GRAPH_CHECK:
        notes.append("this check agrees with the graph, so it only inherits a wrong translation")
    overflows = judge.error_model.stats.overflows
    if overflows and judge.error_model.precision not in LOW_PRECISIONS:
        notes.append(f"overflow is a likely cause: {listing(overflows, _MAX_NAMED)}, beyond the range of its type")
    if stopped is not None:
        notes.append(f"after {counted(judge.samples, 'sample')}, the check stopped ({stopped.status}): {stopped}")
    return notes


def _judging_notes(judge: Judge) -> list[str]:
    """Write the notes on how the outputs were judged: fallbacks, resolution, ties and unusable labels."""
    if not judge.samples:
        return []
    stats = judge.error_model.stats
    precision = judge.error_model.precision
    notes = []
    outputs_by_reason: dict[str, list[str]] = {}
    for name, reason in stats.fallbacks.items():
        outputs_by_reason.setdefault(reason, []).append(f"'{name}'")
    for reason, names in outputs_by_reason.items():
        notes.append(f"no envelope for {listing(names)}, so the scale-relative default applies: {reason}")
    if precision in LOW_PRECISIONS and stats.resolutions:
        percent = 100 * max(stats.resolutions.values())
        notes.append(f"resolution in {precision}: a typical element could be {percent:.3g}% off and still pass")
    ties = [f"{counted(result.ties, 'element')} of '{name}'" for name, result in judge.outputs.items() if result.ties]
    if ties:
        notes.append(f"ties within the envelope were accepted: {listing(ties)}")
    resized_samples = max((result.resized_samples for result in judge.outputs.values()), default=0)
    if resized_samples:
        notes.append(f"in {counted(resized_samples, 'sample')}, a tie at a threshold changed the number of rows")
    if judge.accuracy.note:
        notes.append(judge.accuracy.note)
    return notes


def _report_output(name: str, judge: Judge, status: Status, simulated: bool) -> Output:
    """Build the report's entry for one output."""
    result = judge.outputs[name]
    stats = judge.error_model.stats
    message = _describe_failure(result, judge.samples) if result.failed_samples else ""
    if status == "pass" and name not in stats.sensitivity.rejects_zeros:
        message = "all zeros would have passed for this output"
    output = Output(
        name,
        status,
        message,
        simulated,
        result.shape,
        result.dtype,
        z=None if "tolerance" in result.rules or result.shape_mismatch else result.z,
        rule="scale-relative" if "scale-relative" in result.rules else min(result.rules, default=""),
        resolution=stats.resolutions.get(name),
        failed_samples=result.failed_samples,
        worst=result.worst,
    )
    differences = result.differences
    if differences is None:
        return output
    return dataclasses.replace(
        output,
        max_abs=differences.max_abs,
        mean_abs=differences.mean_abs,
        max_rel=differences.max_rel,
        rms=differences.rms,
        cosine=differences.cosine,
        snr_db=differences.snr_db,
        histogram=differences.histogram,
        min_atol=differences.max_abs,
        min_rtol=math.inf if differences.beyond_any_rtol else differences.max_rel,
    )
