"""The notes on a check: the likely causes of a failure, and how far a pass reaches."""

import shlex

from convcheck.errors import CheckStopped, counted, listing
from convcheck.graph.narrowing import LOW_PRECISIONS
from convcheck.judge.judge import Judge
from convcheck.results import GRAPH_CHECK

MAX_NAMED = 3
"""The most outputs or nodes that one message names."""
_COARSE_RESOLUTION = 1e-3
"""The resolution from which a note gives it."""


def failure_notes(check_name: str, judge: Judge, stopped: CheckStopped | None) -> list[str]:
    """Write the notes for a check whose outputs failed: the likely causes, and whether it also stopped early."""
    notes = []
    if judge.follows_graph and check_name != GRAPH_CHECK:
        notes.append("this check agrees with the graph, so it only inherits a wrong translation")
    if judge.overflows and not judge.overflow_fails:
        notes.append(f"overflow is a likely cause: {listing(judge.overflows, MAX_NAMED)}, beyond the range of its type")
    results = [judge.outputs[name] for name in judge.failed]
    if masks := set.intersection(*(result.covering_masks or set() for result in results)):
        notes.append(
            f"all the errors lie on padding, where '{min(masks)}' is 0. If nothing reads those positions, "
            f"pass --mask-by {shlex.quote(min(masks))}"
        )
    missing = [name for name in judge.failed if judge.outputs[name].shape_mismatch == "is missing"]
    if 0 < len(missing) < len(judge.outputs):
        notes.append(f"if it is meant to lack outputs, pass --ignore {shlex.quote(','.join(missing))}")
    if stopped is not None:
        notes.append(f"after {counted(judge.samples, 'sample')}, the check stopped ({stopped.status}): {stopped}")
    return notes


def judging_notes(judge: Judge) -> list[str]:
    """Write the notes on how the outputs were judged."""
    if not judge.samples:
        return []
    notes = [*_reference_notes(judge), *_resolution_notes(judge), *judge.notes(), *_tie_notes(judge)]
    if judge.screened_samples:
        notes.append(f"{counted(judge.screened_samples, 'sample')} passed against an estimate of the envelope")
    if judge.accuracy.note:
        notes.append(judge.accuracy.note)
    return notes


def _reference_notes(judge: Judge) -> list[str]:
    stats = judge.error_model.stats
    notes = []
    if stats.overruled:
        notes.append(
            f"the reference's runtime computes {listing(map(repr, sorted(stats.overruled)))} wrongly: a third runtime "
            "agrees with the graph in float64, so that result is the reference"
        )
    outputs_by_reason: dict[str, list[str]] = {}
    for name, reason in stats.fallbacks.items():
        outputs_by_reason.setdefault(reason, []).append(f"'{name}'")
    for reason, names in outputs_by_reason.items():
        notes.append(f"no envelope for {listing(names)}, so the scale-relative default applies: {reason}")
    return notes


def _resolution_notes(judge: Judge) -> list[str]:
    notes = []
    if widened := [name for name in judge.refiner.widened if name not in judge.failed]:
        notes.append(f"it rounds more than most runtimes do in {listing(map(repr, widened))}, which was allowed for")
    precision = judge.error_model.precision
    resolutions = {name: result.resolution for name, result in judge.outputs.items() if result.resolution}
    coarsest = max(resolutions, key=lambda name: resolutions[name], default=None)
    if coarsest is not None and (precision in LOW_PRECISIONS or resolutions[coarsest] > _COARSE_RESOLUTION):
        title = f"resolution in {precision}" if precision in LOW_PRECISIONS else "resolution"
        element = f"a typical element of '{coarsest}'" if len(judge.outputs) > 1 else "a typical element"
        share = resolutions[coarsest]
        error = f"{100 * share:.3g}% off" if share < 1 else "off by more than its own size"
        notes.append(f"{title}: {element} could be {error} and still pass")
    return notes


def _tie_notes(judge: Judge) -> list[str]:
    notes = []
    ties = [f"{counted(result.ties, 'element')} of '{name}'" for name, result in judge.outputs.items() if result.ties]
    if ties:
        notes.append(f"ties within the envelope were accepted: {listing(ties)}")
    resized_samples = max((result.resized_samples for result in judge.outputs.values()), default=0)
    if resized_samples:
        notes.append(f"in {counted(resized_samples, 'sample')}, a tie at a threshold changed the number of rows")
    return notes
