"""Measuring a model's latency, inside the process that runs it."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from convcheck.defaults import MIN_TIME, REPEATS, WARMUP


@dataclass(frozen=True)
class TimingOptions:
    warmup: int = WARMUP
    repeats: int = REPEATS
    min_seconds: float = MIN_TIME
    end_to_end: bool = False
    """Whether to include the transfer of inputs and outputs."""


def timings(run: Callable[[], object], options: TimingOptions) -> list[float]:
    """Time `run` at least `repeats` times, and for at least `min_seconds` in all. Return the seconds of each run."""
    for _ in range(options.warmup):
        run()
    seconds: list[float] = []
    end = time.perf_counter() + options.min_seconds
    gc.collect()
    while len(seconds) < options.repeats or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds


def summary(seconds: list[float]) -> dict[str, float]:
    """Summarize the runs' times, in milliseconds."""
    times = sorted(1000 * taken for taken in seconds)
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1] if len(times) > 1 else times[0]
    return {
        "median": statistics.median(times),
        "mean": statistics.fmean(times),
        "std": statistics.pstdev(times),
        "p95": p95,
        "runs": len(times),
    }
