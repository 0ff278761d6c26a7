"""Each of an accelerator's regions alone, on the reference's values. Later nodes can hide what a region gets wrong."""

import dataclasses
from collections.abc import Iterator, Sequence

from convcheck.locate.builds import Suspect, holds
from convcheck.results import Check, Region


def is_whole(check: Check) -> bool:
    return len(check.regions) == 1 and check.partition is not None and not check.partition.host


def checked_alone(suspect: Suspect, check: Check) -> Iterator[Region]:
    nodes = suspect.cutter.live_nodes()
    for region in check.regions:
        if own := [node for node in nodes if holds(region, [node])]:
            finding = suspect.probe(own)
            region = dataclasses.replace(region, status=finding.status, z=finding.z if finding.scores else None)
        yield region


def judged(check: Check, tried: Sequence[Region]) -> Check:
    """`tried` is the first of its regions, or all."""
    check = dataclasses.replace(check, regions=(*tried, *check.regions[len(tried) :]))
    wrong = next((number for number, region in enumerate(tried) if region.status == "fail"), None)
    if wrong is None or check.status == "fail":
        return check
    message = f"{'simulated: ' * check.simulated}region {wrong} is wrong on its own, though the outputs do not show it"
    return dataclasses.replace(check, status="fail", message=message)
