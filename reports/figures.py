"""Figures, spelled the same in every report."""

import math

from convcheck.results import Output, Report

COLUMNS = ("max abs", "max rel", "rms", "cosine", "z")
ACCURACY_COLUMNS = ("accuracy", "top-1", "top-5", "changed")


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


def accuracy_rows(report: Report) -> list[tuple[str, ...]]:
    """One for the reference and one for each check, under `ACCURACY_COLUMNS`. None without labels."""

    def row(name: str, metrics: dict[str, float]) -> tuple[str, ...]:
        shares = (f"{metrics[key]:.2%}" if key in metrics else "-" for key in ("top1", "top5"))
        return name, *shares, f"{metrics['changed']:,} of {metrics['labelled']:,}" if "changed" in metrics else ""

    rows = [row(status_of(check.name, check.simulated), check.metrics) for check in report.checks if check.metrics]
    return [row("reference", report.reference_metrics), *rows] if rows else []
