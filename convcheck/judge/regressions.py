"""Regressions: what is worse in a report than in its baseline."""

from collections.abc import Iterator

from convcheck.results import Check, Output, Report

# An error or a latency has regressed if it has grown by more than its factor.
_ERROR_FACTOR = 2.0
_SMALL_ERROR_FACTOR = 10
_BENCH_LATENCY_FACTOR = 1.15
_ROUGH_LATENCY_FACTOR = 2.0
_ROUGH_LATENCY_NOISE_MS = 2.0
_ACCURACY_NOISE = 1e-9
_MAX_OFFLOAD_DROP = 0.01


def regressions(old: Report, new: Report) -> list[str]:
    """Describe each regression from `old` to `new`, one to a line."""
    old_names = {check.name for check in old.checks}
    new_checks = {check.name: check for check in new.checks}
    lines = []
    for check in new.checks:
        if not check.passed and check.name not in old_names:
            lines.append(f"{check.name}: it is new, with the status {check.status}")
    for before in old.checks:
        after = new_checks.get(before.name)
        if after is None:
            lines.append(f"{before.name}: it is no longer checked")
        else:
            lines.extend(f"{before.name}: {line}" for line in _check_regressions(before, after))
    return lines


def _check_regressions(old: Check, new: Check) -> Iterator[str]:
    yield from _status_regressions(old, new)
    if new.outputs:
        new_outputs = {output.name: output for output in new.outputs}
        for output in old.outputs:
            yield from _output_regressions(output, new_outputs.get(output.name))
    yield from _accuracy_regressions(old, new)
    yield from _offload_regressions(old, new)
    yield from _latency_regressions(old, new)


def _status_regressions(old: Check, new: Check) -> Iterator[str]:
    stopped_passing = old.passed and not new.passed
    started_failing = old.status != "fail" and new.status == "fail"
    if stopped_passing or started_failing:
        yield f"status went from {old.status} to {new.status}"
    elif old.samples and not new.samples:
        yield f"it no longer runs ({new.status})"


def _output_regressions(old: Output, new: Output | None) -> Iterator[str]:
    if new is None:
        yield f"output '{old.name}' is no longer compared"
    elif old.status == "pass" and new.status == "fail":
        yield f"output '{old.name}' now fails"
    elif old.max_abs is not None and new.max_abs is not None:
        # An error that rounding alone explains may come and go, so it must grow further to count.
        exceeds_rounding = new.z is None or new.z > 1
        grew_sharply = old.max_abs > 0 and new.max_abs > _SMALL_ERROR_FACTOR * old.max_abs
        if (exceeds_rounding or grew_sharply) and new.max_abs > _ERROR_FACTOR * old.max_abs:
            yield f"the error of '{old.name}' rose from {old.max_abs:.2g} to {new.max_abs:.2g}"


def _accuracy_regressions(old: Check, new: Check) -> Iterator[str]:
    for top in (1, 5):
        before = old.metrics.get(f"top{top}")
        after = new.metrics.get(f"top{top}")
        if before is not None and after is not None and after < before - _ACCURACY_NOISE:
            yield f"top-{top} accuracy fell from {before:.2%} to {after:.2%}"


def _offload_regressions(old: Check, new: Check) -> Iterator[str]:
    before = old.partition
    after = new.partition
    if before and after and max(before.flops - after.flops, before.nodes - after.nodes) > _MAX_OFFLOAD_DROP:
        yield (
            f"offload fell from {before.flops:.1%} of the FLOPs and {before.nodes:.1%} of the nodes "
            f"to {after.flops:.1%} and {after.nodes:.1%}"
        )


def _latency_regressions(old: Check, new: Check) -> Iterator[str]:
    before = old.latency_ms.get("median")
    after = new.latency_ms.get("median")
    if not before or not after:
        return
    # Only `bench` records "runs", and only `bench` times a check while nothing else runs.
    if "runs" in old.latency_ms and "runs" in new.latency_ms:
        limit = before * _BENCH_LATENCY_FACTOR
    else:
        limit = before * _ROUGH_LATENCY_FACTOR + _ROUGH_LATENCY_NOISE_MS
    if after > limit:
        yield f"latency rose from {before:.3g} ms to {after:.3g} ms"
