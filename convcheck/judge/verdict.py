"""From what was tallied to a check's status and its words."""

import dataclasses
import math
from dataclasses import dataclass

from convcheck.errors import CheckStopped, Status, counted, listing
from convcheck.graph.narrowing import LOW_PRECISIONS
from convcheck.judge.allowance import LIMIT
from convcheck.judge.judge import Judge, OutputResult
from convcheck.results import GRAPH_CHECK, Check, Output

_FAULTS_NAMED = 3


@dataclass(frozen=True)
class CheckContext:
    """What bears on a check's status, apart from its outputs."""

    stopped: CheckStopped | None = None
    fault: str | None = None
    """Why it fails whatever its outputs are."""
    proves_nothing: str | None = None
    nondeterministic: tuple[str, ...] = ()
    """The outputs in which the reference differs from itself."""


def conclude(blank: Check, judge: Judge, known: CheckContext) -> Check:
    """A mismatch that was seen outweighs a later crash, and only a check that ran to its end can pass."""
    stats, stopped = judge.error_model.stats, known.stopped
    failed = [name for name in judge.failed if name not in known.nondeterministic or judge.outputs[name].shape_mismatch]
    weakness = stats.sensitivity.weakness() if judge.samples else "no sample ran"
    doubt = _unsteadiness(known.nondeterministic) or known.proves_nothing or (None if stats.all_given else weakness)
    faults = [*_range_faults(judge, known.fault), *_output_faults(judge, failed), *judge.accuracy.faults()]
    notes = [*(_causes(blank.name, judge, stopped) if failed else []), *blank.notes, *_remarks(judge)]
    status: Status
    if faults:
        status, message = "fail", "; ".join(faults)
    elif stopped is not None:
        status, message = stopped.status, str(stopped)
        notes += [f"it had matched on {counted(judge.samples, 'sample')} before that"] * bool(judge.samples)
    elif doubt or not judge.samples:
        status, message = "inconclusive", doubt or "no sample ran"
    else:
        status, message = "pass", f"matches the reference on {counted(judge.samples, 'sample')}"
        notes += [f"under the given tolerance, {weakness}"] * bool(weakness)
    # An output that matched has passed only if its check could have, and fails with a fault of the whole check.
    rest: Status = status if status != "fail" or not failed else "inconclusive" if stopped or doubt else "pass"
    return dataclasses.replace(
        blank,
        status=status,
        message=f"simulated: {message}" if blank.simulated else message,
        samples=judge.samples,
        outputs=tuple(_output(n, judge, "fail" if n in failed else rest, blank.simulated) for n in judge.outputs),
        metrics=judge.accuracy.metrics,
        changed=tuple(judge.accuracy.changes),
        notes=tuple(notes),
        exhibits=tuple(judge.exhibits),
    )


def _unsteadiness(outputs: tuple[str, ...]) -> str | None:
    if not outputs:
        return None
    return (
        f"the reference differs between two runs on one sample, in {listing(map(repr, outputs))}, so nothing can "
        "match it. Remove the randomness or state from the model, or make its noise an input"
    )


def _range_faults(judge: Judge, constants: str | None) -> list[str]:
    """A precision that was asked for must hold the model, even if this backend happens to compute wider."""
    error_model = judge.error_model
    if constants or not judge.samples or error_model.precision not in LOW_PRECISIONS or not error_model.stats.overflows:
        return [constants] if constants else []
    return [
        f"overflow in {error_model.precision}: {listing(error_model.stats.overflows, _FAULTS_NAMED)}, beyond its range"
    ]


def _output_faults(judge: Judge, failed: list[str]) -> list[str]:
    faults = [f"output '{name}' {_fault(judge.outputs[name], judge.samples)}" for name in failed[:_FAULTS_NAMED]]
    return faults + [f"and {counted(len(failed) - len(faults), 'more output')}"] * (len(failed) > len(faults))


def _causes(name: str, judge: Judge, stopped: CheckStopped | None) -> list[str]:
    causes, overflows = [], judge.error_model.stats.overflows
    if judge.follows_graph and name != GRAPH_CHECK:
        causes.append("it agrees with the graph, so it only inherits a wrong translation")
    if overflows and judge.error_model.precision not in LOW_PRECISIONS:
        causes.append(f"overflow is a likely cause: {listing(overflows, 3)}, beyond the range of its type")
    if stopped is not None:
        causes.append(f"after {counted(judge.samples, 'sample')}, it stopped ({stopped.status}): {stopped}")
    return causes


def _remarks(judge: Judge) -> list[str]:
    if not judge.samples:
        return []
    stats, precision, remarks = judge.error_model.stats, judge.error_model.precision, []
    for why in dict.fromkeys(stats.fallbacks.values()):
        names = listing(f"'{name}'" for name, reason in stats.fallbacks.items() if reason == why)
        remarks.append(f"no envelope for {names}, so the scale-relative default applies: {why}")
    if precision in LOW_PRECISIONS and stats.resolutions:
        share = 100 * max(stats.resolutions.values())
        remarks.append(f"resolution in {precision}: a typical element could be {share:.3g}% off and still pass")
    if tied := [f"{counted(o.ties, 'element')} of '{name}'" for name, o in judge.outputs.items() if o.ties]:
        remarks.append(f"ties within the envelope were accepted: {listing(tied)}")
    if resized := max((output.resized_samples for output in judge.outputs.values()), default=0):
        remarks.append(f"in {counted(resized, 'sample')}, a tie at a threshold changed the number of rows")
    return remarks + [judge.accuracy.trouble] * bool(judge.accuracy.trouble)


def _fault(output: OutputResult, samples: int) -> str:
    if output.shape_mismatch:
        return output.shape_mismatch
    assert output.differences is not None
    where = f"in {output.failed_samples:,} of {counted(samples, 'sample')}"
    if output.differences.misplaced:
        return f"has NaN or infinity in other places than the reference, {where}"
    size = f"differs by up to {output.differences.max_abs:.3g} {where}"
    if output.rules == {"exact"}:
        return f"{size}, where it must match exactly"
    if "tolerance" in output.rules:
        return f"{size}, beyond the tolerance"
    return f"{size}: z = {output.z:.3g}, and {LIMIT:g} is the limit"


def _output(name: str, judge: Judge, status: Status, simulated: bool) -> Output:
    output, stats = judge.outputs[name], judge.error_model.stats
    message = _fault(output, judge.samples) if output.failed_samples else ""
    if status == "pass" and name not in stats.sensitivity.rejects_zeros:
        message = "all zeros would have passed for this output"
    judged = Output(
        name,
        status,
        message,
        simulated,
        output.shape,
        output.dtype,
        z=None if "tolerance" in output.rules or output.shape_mismatch else output.z,
        rule="scale-relative" if "scale-relative" in output.rules else min(output.rules, default=""),
        resolution=stats.resolutions.get(name),
        failed_samples=output.failed_samples,
        worst=output.worst,
    )
    if (differences := output.differences) is None:
        return judged
    return dataclasses.replace(
        judged,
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
