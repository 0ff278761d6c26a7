"""What has got worse from one run to another."""

from collections.abc import Iterator

from convcheck.results import Check, Output, Report

_ERROR_GROWTH = 2.0
_SLOWER_WHEN_TIMED, _SLOWER_WHEN_ROUGH, _ROUGH_NOISE_MS = 1.15, 2.0, 2.0
_SHARE_NOISE = 1e-9


def regressions(old: Report, new: Report) -> list[str]:
    checks = {check.name: check for check in new.checks}
    lines = [
        f"{check.name}: it is new, with the status {check.status}"
        for check in new.checks
        if not check.passed and check.name not in {c.name for c in old.checks}
    ]
    for before in old.checks:
        after = checks.get(before.name)
        lines += (
            f"{before.name}: {line}" for line in (_of_check(before, after) if after else ["it is no longer checked"])
        )
    return lines


def _of_check(old: Check, new: Check) -> Iterator[str]:
    if not new.passed and new.status != old.status and (old.passed or new.status == "fail"):
        yield f"status went from {old.status} to {new.status}"
    elif old.samples and not new.samples:
        yield f"it no longer runs ({new.status})"
    outputs = {output.name: output for output in new.outputs}
    for output in old.outputs if new.outputs else ():
        yield from _of_output(output, outputs.get(output.name))
    for key in ("top1", "top5"):
        if key in old.metrics and key in new.metrics and new.metrics[key] < old.metrics[key] - _SHARE_NOISE:
            yield f"top-{key[-1]} accuracy fell from {old.metrics[key]:.2%} to {new.metrics[key]:.2%}"
    if (
        old.partition
        and new.partition
        and min(new.partition.flops - old.partition.flops, new.partition.nodes - old.partition.nodes) < -0.01
    ):
        yield (
            f"offload fell from {old.partition.flops:.1%} of the FLOPs and {old.partition.nodes:.1%} of the nodes "
            f"to {new.partition.flops:.1%} and {new.partition.nodes:.1%}"
        )
    if (before := old.latency_ms.get("median")) and (after := new.latency_ms.get("median")):
        # Only `bench` times a check while nothing else runs.
        is_timed = "runs" in old.latency_ms and "runs" in new.latency_ms
        if after > (before * _SLOWER_WHEN_TIMED if is_timed else before * _SLOWER_WHEN_ROUGH + _ROUGH_NOISE_MS):
            yield f"latency rose from {before:.3g} ms to {after:.3g} ms"


def _of_output(old: Output, new: Output | None) -> Iterator[str]:
    """An error that rounding alone explains may come and go."""
    if new is None:
        yield f"output '{old.name}' is no longer compared"
    elif old.status == "pass" and new.status == "fail":
        yield f"output '{old.name}' now fails"
    elif old.max_abs is not None and new.max_abs is not None:
        is_notable = new.z is None or new.z > 1 or new.max_abs > 10 * old.max_abs > 0
        if is_notable and new.max_abs > _ERROR_GROWTH * old.max_abs:
            yield f"the error of '{old.name}' rose from {old.max_abs:.2g} to {new.max_abs:.2g}"
