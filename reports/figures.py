"""Figures, spelled the same in every report."""

import math

from convcheck.results import Output

COLUMNS = ("max abs", "max rel", "rms", "cosine", "z")


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:.3g}" if 0.01 <= abs(value) < 1000 else f"{value:.1e}"


def figures_of(output: Output) -> tuple[str, ...]:
    """One for each of `COLUMNS`."""
    cosine = "-" if output.cosine is None else f"{output.cosine:.6f}"
    return figure(output.max_abs), figure(output.max_rel), figure(output.rms), cosine, figure(output.z)


def status_of(status: str, simulated: bool) -> str:
    return f"{status} (simulated)" if simulated else status
