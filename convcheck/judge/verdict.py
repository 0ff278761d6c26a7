"""The verdict: turns a judge's results into a check's status, message and notes."""

import dataclasses
import math
from dataclasses import dataclass

from convcheck.envelopes.allowance import LIMIT
from convcheck.errors import CheckStopped, Status, counted, listing
from convcheck.judge.judge import Judge
from convcheck.judge.notes import MAX_NAMED, failure_notes, judging_notes
from convcheck.judge.outputs import OutputResult
from convcheck.results import Check, Output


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
    resizing: tuple[str, ...] = ()
    """Those of them whose shapes may differ too."""
    unshared_draws: bool = False
    """Whether the source has random operators, and the check has not used the same draws."""


def conclude(blank: Check, judge: Judge, context: CheckContext) -> Check:
    """Return `blank` with its status, message, notes and outputs filled in.

    A mismatch takes precedence over a later crash, and only a check that ran to its end can pass.
    """
    stopped = context.stopped
    failed = [name for name in judge.failed if _is_at_fault(name, judge.outputs[name], context)]
    faults = [*_whole_check_faults(judge, context), *_output_faults(judge, failed), *judge.faults()]
    why_inconclusive = _why_inconclusive(judge, context)
    doubt = next(
        (f"output '{name}' {_doubt_of(result)}" for name, result in judge.outputs.items() if result.doubt), None
    )
    notes = failure_notes(blank.name, judge, stopped) if failed else []
    notes += blank.notes
    notes += judging_notes(judge)

    status: Status
    if faults:
        status = "fail"
        message = "; ".join(faults)
    elif stopped is not None:
        status = stopped.status
        message = str(stopped)
        if judge.samples:
            notes.append(f"the check matched on {counted(judge.samples, 'sample')} before it stopped")
    elif why_inconclusive or doubt:
        status = "inconclusive"
        message = why_inconclusive or str(doubt)
    else:
        status = "pass"
        message = judge.success()
        if weakness := judge.error_model.stats.sensitivity.weakness():
            notes.append(f"under the given tolerance, {weakness}")

    # An output that matched shares the check's status, unless that is because of other outputs. It then passes only
    # if the check could have passed without those.
    status_if_matched: Status
    if not failed and (status != "inconclusive" or not doubt):
        status_if_matched = status
    elif stopped or why_inconclusive:
        status_if_matched = "inconclusive"
    else:
        status_if_matched = "pass"
    statuses: dict[str, Status] = {name: "inconclusive" for name, result in judge.outputs.items() if result.doubt}
    statuses |= dict.fromkeys(failed, "fail")
    outputs = tuple(
        _report_output(name, judge, statuses.get(name, status_if_matched), blank.simulated) for name in judge.outputs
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
        traceback="" if stopped is None else stopped.traceback,
        exhibits=tuple(judge.exhibits),
        loss=judge.loss,
    )


def _is_at_fault(name: str, result: OutputResult, context: CheckContext) -> bool:
    """Tell whether an output that differs is the check's fault, and not that of a reference which nothing can match."""
    if name in context.resizing:
        return bool(result.shape_mismatch) and not result.shape_mismatch.startswith("has shape")
    return bool(result.shape_mismatch) or not (name in context.nondeterministic or context.unshared_draws)


def _doubt_of(result: OutputResult) -> str:
    return f"could not be judged: {result.doubt}"


def _why_inconclusive(judge: Judge, context: CheckContext) -> str | None:
    """Say why matching outputs would not make the check pass, or return None if they would."""
    if context.nondeterministic:
        names = listing(map(repr, context.nondeterministic))
        return (
            f"the reference differs between two runs on one sample, in {names}, so nothing can "
            "match it. Remove the randomness or state from the model, or make its noise an input"
        )
    if context.unshared_draws and judge.failed:
        return (
            "the model is random, and this check draws its own noise, so the two cannot match. "
            "Give the port as a torch module or an ONNX file, or make the noise an input"
        )
    if judge.accident:
        return f"it could not be judged in full: {judge.accident}. Run it again with enough RAM, time and TMPDIR space"
    if context.proves_nothing:
        return context.proves_nothing
    if not judge.samples:
        return "no sample ran"
    if judge.is_all_masked:
        return "the input of --mask-by is 0 everywhere, so no position was judged"
    return judge.why_inconclusive()


def _whole_check_faults(judge: Judge, context: CheckContext) -> list[str]:
    """Describe what fails the check whatever its outputs are."""
    if context.fault:
        return [context.fault]
    precision = judge.error_model.precision
    if judge.samples and judge.overflow_fails:
        return [f"overflow in {precision}: {listing(judge.overflows, MAX_NAMED)}, beyond the range of {precision}"]
    return []


def _output_faults(judge: Judge, failed: list[str]) -> list[str]:
    faults = []
    for name in failed[:MAX_NAMED]:
        faults.append(f"output '{name}' {_describe_failure(judge.outputs[name], judge.samples)}")
    if len(failed) > MAX_NAMED:
        faults.append(f"and {counted(len(failed) - MAX_NAMED, 'more output')}")
    return faults


def _describe_failure(result: OutputResult, samples: int) -> str:
    """Say how an output failed, as a phrase that follows its name."""
    if result.only_dtype_differs:
        return f"{result.shape_mismatch}: the values match, and only the type differs"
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
    if result.cause:
        return f"{differs}: {result.cause}"
    return f"{differs}: z = {result.z:.3g}, and {LIMIT:g} is the limit"


def _report_output(name: str, judge: Judge, status: Status, simulated: bool) -> Output:
    """Build the report's entry for one output."""
    result = judge.outputs[name]
    stats = judge.error_model.stats
    message = _describe_failure(result, judge.samples) if result.failed_samples else ""
    if result.doubt and not message:
        message = _doubt_of(result)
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
        resolution=result.resolution,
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
