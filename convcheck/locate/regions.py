"""Judging each of an accelerator's regions alone, because later nodes can hide what a region gets wrong."""

import dataclasses
from collections.abc import Iterator, Sequence

from convcheck.locate.suspect import Suspect
from convcheck.results import Check, Region


def need_own_runs(check: Check) -> bool:
    """Tell whether the check has regions that its own verdict does not cover."""
    return bool(check.regions) and not _is_one_region(check)


def with_whole_region_judged(check: Check) -> Check:
    """Give the check's own verdict to a region that is the whole model."""
    if not _is_one_region(check) or not check.samples:
        return check
    z = max((output.z for output in check.outputs if output.z is not None), default=None)
    return dataclasses.replace(check, regions=(dataclasses.replace(check.regions[0], status=check.status, z=z),))


def run_each_alone(suspect: Suspect, check: Check) -> Iterator[Region]:
    """Run each region that needs it on the graph's values, and yield it with its status."""
    if not need_own_runs(check):
        return
    for number, region in enumerate(check.regions):
        if nodes := suspect.nodes_in_region(number):
            finding = suspect.probe(nodes)
            region = dataclasses.replace(region, status=finding.status, z=finding.z if finding.scores else None)
        yield region


def first_wrong(regions: Sequence[Region]) -> int | None:
    return next((number for number, region in enumerate(regions) if region.status == "fail"), None)


def with_regions_judged(check: Check, judged: Sequence[Region]) -> Check:
    """Replace the check's first regions with `judged`, and fail the check if one of them is wrong."""
    check = dataclasses.replace(check, regions=(*judged, *check.regions[len(judged) :]))
    wrong = first_wrong(judged)
    if wrong is None or check.status == "fail":
        return check
    message = f"region {wrong} is wrong on its own, though the outputs do not show it"
    return dataclasses.replace(check, status="fail", message=f"simulated: {message}" if check.simulated else message)


def _is_one_region(check: Check) -> bool:
    return len(check.regions) == 1 and check.partition is not None and not check.partition.host
