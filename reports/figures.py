"""Figures, spelled the same in every report."""

import math

from convcheck.results import Culprit, Layer, Output, Report

COLUMNS = ("max abs", "max rel", "rms", "cosine", "z")
ACCURACY_COLUMNS = ("accuracy", "top-1", "top-5", "changed")
LAYER_COLUMNS = ("node", "operator", "origin", "local max abs", "local z", "max abs", "relative")
_STAGES = {
    "translation": "The translation is at fault. ",
    "passes": "convcheck's graph passes are at fault. ",
    "lowering": "convcheck's lowering is at fault. ",
    "schedules": "convcheck's own kernels are at fault: pipeline=stock gets it right. ",
    "region": "It runs in region {region}. ",
    "host": "It runs in the host module. ",
}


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


def layer_row(layer: Layer) -> tuple[str, ...]:
    """One cell for each of `LAYER_COLUMNS`."""
    figures = map(figure, (layer.local_max_abs, layer.local_z, layer.max_abs, layer.relative))
    return layer.node, layer.op, ", ".join(filter(None, [layer.module, layer.source, layer.pairing])), *figures


def stage_of(culprit: Culprit) -> str:
    """A sentence with a space behind it, unless the culprit's own words say where the fault is."""
    return _STAGES.get(culprit.stage, "").format(region=culprit.region)
