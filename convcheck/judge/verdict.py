"""From what was tallied to a check's status and its words."""

import dataclasses

from convcheck.errors import CheckStopped, Status, counted, listing
from convcheck.judge.allowance import LIMIT
from convcheck.judge.measure import Differences
from convcheck.judge.tally import OutputTally, Tally
from convcheck.results import GRAPH_CHECK, Check, Output

_FAULTS_NAMED = 3


def conclude(blank: Check, tally: Tally, stopped: CheckStopped | None, proves_nothing: str | None) -> Check:
    """A mismatch that was seen outweighs a later crash, and only a check that ran to its end can pass."""
    gauge, notes = tally.gauge, list(blank.notes)
    weakness = gauge.power.weakness() if tally.samples else None
    status: Status
    if tally.failed:
        faults = [f"'{name}' {_fault(tally.outputs[name], tally.samples)}" for name in tally.failed]
        more = f" (and {counted(len(faults) - _FAULTS_NAMED, 'more output')})" if faults[_FAULTS_NAMED:] else ""
        status, message = "fail", f"output {'; '.join(faults[:_FAULTS_NAMED])}{more}"
        notes[:0] = _causes(blank.name, tally, stopped)
    elif stopped is not None:
        status, message = stopped.status, str(stopped)
        notes += [f"it had matched on {counted(tally.samples, 'sample')} before that"] * bool(tally.samples)
    elif proves_nothing or not tally.samples or (weakness and not gauge.is_given):
        status, message = "inconclusive", proves_nothing or weakness or "no sample ran"
    else:
        status, message = "pass", f"matches the reference on {counted(tally.samples, 'sample')}"
        notes += [f"under the given tolerance, {weakness}"] * bool(weakness)
    for why in dict.fromkeys(gauge.fallbacks.values() if tally.samples else ()):
        names = listing(f"'{name}'" for name, reason in gauge.fallbacks.items() if reason == why)
        notes.append(f"no envelope for {names}, so the scale-relative default applies: {why}")
    # Outputs that matched so far have not passed unless their check could have.
    rest = "pass" if status == "fail" and tally.failed and stopped is None and not weakness else status
    rest = "inconclusive" if rest == "fail" else rest
    outputs = tuple(_output(name, tally, rest, blank.simulated) for name in tally.outputs)
    return dataclasses.replace(
        blank,
        status=status,
        message=f"simulated: {message}" if blank.simulated else message,
        samples=tally.samples,
        outputs=outputs,
        notes=tuple(notes),
    )


def _causes(name: str, tally: Tally, stopped: CheckStopped | None) -> list[str]:
    causes = []
    if tally.follows_graph and name != GRAPH_CHECK:
        causes.append("it agrees with the graph, so it only inherits a wrong translation")
    if tally.gauge.overflows:
        causes.append(f"overflow is a likely cause: {listing(tally.gauge.overflows, 3)}, beyond the range of its type")
    if stopped is not None:
        causes.append(f"after {counted(tally.samples, 'sample')}, it stopped ({stopped.status}): {stopped}")
    return causes


def _fault(output: OutputTally, samples: int) -> str:
    if output.misfit:
        return output.misfit
    assert output.differences is not None
    where = f"in {output.failed_samples:,} of {counted(samples, 'sample')}"
    if output.differences.misplaced:
        return f"has NaN or infinity in other places than the reference, {where}"
    size = f"differs by up to {output.differences.max_abs:.3g} {where}"
    if output.rules == {"exact"}:
        return f"{size}, and must match exactly"
    return (
        f"{size}, beyond the tolerance"
        if "tolerance" in output.rules
        else f"{size}: z = {output.z:.3g}, and {LIMIT:g} is the limit"
    )


def _output(name: str, tally: Tally, unless_failed: Status, simulated: bool) -> Output:
    output = tally.outputs[name]
    message = _fault(output, tally.samples) if output.failed_samples else ""
    if not message and unless_failed == "pass" and name not in tally.gauge.power.rejects_zeros:
        message = "all zeros would have passed for this output"
    differences = output.differences or Differences()
    measured = output.differences is not None
    return Output(
        name,
        "fail" if output.failed_samples else unless_failed,
        message,
        simulated,
        output.shape,
        output.dtype,
        max_abs=differences.max_abs if measured else None,
        mean_abs=differences.mean_abs,
        max_rel=differences.max_rel if measured else None,
        rms=differences.rms,
        cosine=differences.cosine,
        z=None if "tolerance" in output.rules or output.misfit else output.z,
        rule="scale-relative" if "scale-relative" in output.rules else next(iter(output.rules), ""),
        failed_samples=output.failed_samples,
        worst=output.worst,
    )
