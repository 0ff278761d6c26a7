"""Timing a model inside its worker."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TimingOptions:
    warmup: int = 5
    repeats: int = 20
    min_seconds: float = 1.0
    end_to_end: bool = False


def timings(run: Callable[[], object], protocol: TimingOptions) -> list[float]:
    """Seconds for each run: at least `repeats` of them, and for at least `min_seconds` in all."""
    for _ in range(protocol.warmup):
        run()
    seconds: list[float] = []
    end = time.perf_counter() + protocol.min_seconds
    gc.collect()
    while len(seconds) < protocol.repeats or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds


def summary(seconds: list[float]) -> dict[str, float]:
    """In milliseconds."""
    times = sorted(1000 * taken for taken in seconds)
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1] if len(times) > 1 else times[0]
    return {
        "median": statistics.median(times),
        "mean": statistics.fmean(times),
        "std": statistics.pstdev(times),
        "p95": p95,
        "runs": len(times),
    }
