"""Figures, spelled the same in every report."""

import math
import shlex
from pathlib import Path

from convcheck.errors import counted
from convcheck.results import GRAPH_CHECK, Check, Culprit, Layer, Output, Report

COLUMNS = ("max abs", "max rel", "rms", "cosine", "z")
ACCURACY_COLUMNS = ("accuracy", "top-1", "top-5", "changed")
LAYER_COLUMNS = ("node", "operator", "origin", "local max abs", "local z", "max abs", "relative")
_CULPRITS_SHOWN = 8
_STAGES = {
    "translation": "The translation is at fault. ",
    "passes": "convcheck's graph passes are at fault. ",
    "lowering": "convcheck's lowering is at fault. ",
    "schedules": "convcheck's own kernels are at fault: pipeline=stock gets it right. ",
    "region": "It runs in region {region}. ",
    "host": "It runs in the host module. ",
}


def figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value) or digits > 3:
        return f"{value:.{digits}g}"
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
        return (
            name,
            *shares,
            f"{metrics['changed']:,} of {metrics.get('labelled', 0):,}" if "changed" in metrics else "",
        )

    rows = [row(status_of(check.name, check.simulated), check.metrics) for check in report.checks if check.metrics]
    return [row("reference", report.reference_metrics), *rows] if rows else []


def layer_row(layer: Layer) -> tuple[str, ...]:
    """One cell for each of `LAYER_COLUMNS`."""
    figures = map(figure, (layer.local_max_abs, layer.local_z, layer.max_abs, layer.relative))
    return layer.node, layer.op, ", ".join(filter(None, [layer.module, layer.source, layer.pairing])), *figures


def stage_of(culprit: Culprit) -> str:
    """A sentence with a space behind it, unless the culprit's own words say where the fault is."""
    return _STAGES.get(culprit.stage, "").format(region=culprit.region)


def findings(check: Check, report: Report | None = None) -> list[str]:
    """Its culprits, and what else the search has to say. With `report`, a reproducer's path starts at its folder."""
    lines = []
    for culprit in check.culprits[:_CULPRITS_SHOWN]:
        where = f"Reproducer: {Path(report.folder if report else '', culprit.reproducer)}" if culprit.reproducer else ""
        lines.append(f"{culprit.message}. {stage_of(culprit)}{where}".strip())
    lines += [f"and {counted(len(check.culprits) - len(lines), 'more culprit')} in the report"] * (
        len(check.culprits) > len(lines)
    )
    return lines + ([check.search.message] if check.search and check.search.message else [])


def next_step(report: Report) -> str:
    """For the check that matters most."""
    order = ("fail", "crashed", "unsupported", "inconclusive", "unavailable", "pass")
    check = min(report.checks, key=lambda check: (order.index(check.status), not check.culprits))
    stages = {culprit.stage for culprit in check.culprits}
    repair = f"convcheck repair {shlex.quote(report.model)} --backend {shlex.quote(check.name)}, with the same data"
    if check.passed:
        is_generated = report.data.startswith("generated")
        simulated = " The simulated regions still need a run on the real accelerator." * any(
            c.simulated for c in report.checks
        )
        return (
            "The inputs were generated, so check it on your own data too, with --data."
            if is_generated
            else "Nothing needs mending."
        ) + simulated
    if "translation" in stages:
        return "Write that operator in another way in the model, or send its reproducer to the exporter's authors."
    if "port" in stages:
        return "Mend the port where it first diverges, and compare again."
    if check.name != GRAPH_CHECK and (stages or check.status == "unsupported"):
        return f"Search for a plan that avoids it: {repair}."
    if check.status == "fail":
        return "Look at the worst samples below, and run again with --layers to see where the error comes in."
    return f"{check.name}: {check.message}." + " convcheck.log has what its framework printed." * (
        check.status == "crashed"
    )
