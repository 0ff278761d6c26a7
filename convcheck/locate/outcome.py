"""What a search has found so far, and the message for each culprit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from convcheck.errors import counted, listing
from convcheck.graph.model import Node, name_of
from convcheck.graph.origin import Origin, describe, origin_of
from convcheck.locate.runner import Finding
from convcheck.results import Culprit, Layer, Region, Stage

Files = dict[str, bytes]
"""The contents of files, by their relative paths."""


@dataclass
class Outcome:
    """The results of examining one check. They are added as they come, so none is lost if the time runs out."""

    culprits: list[tuple[Culprit, Files]] = field(default_factory=list)
    """Each culprit with its reproducer."""
    layers: list[Layer] = field(default_factory=list)
    dumps: Files = field(default_factory=dict)
    requested_reproducer: Files = field(default_factory=dict)
    """The one that `--reproduce` asks for."""
    regions: list[Region] = field(default_factory=list)
    """The check's first regions, or all of them, each with its own status."""
    message: str = ""
    suspects: Sequence[str] = ()
    """The ids of the nodes that an unfinished search had left, or of those that add the most error."""
    is_complete: bool = True


def culprit_of(nodes: Sequence[Node], stage: Stage, finding: Finding, fault: str = "") -> Culprit:
    """Make a culprit of the graph's nodes. `fault` is a phrase to use in the place of `is wrong on its own`."""
    ids = [name_of(node) for node in nodes]
    operators = [node.op_type for node in nodes]
    origins = [origin_of(node) for node in nodes]
    name = describe(nodes[0]) if len(nodes) == 1 else _describe_group(ids, operators, _last_known(origins))
    return named_culprit(name, ids, operators, origins, stage, finding, fault)


def named_culprit(
    name: str,
    ids: Sequence[str],
    operators: Sequence[str],
    origins: Sequence[Origin],
    stage: Stage,
    finding: Finding,
    fault: str = "",
) -> Culprit:
    """Make a culprit whose message begins with `name`."""
    message = f"{name} {fault or _describe_fault(ids, finding)}"
    if detail := finding.message or _describe_error(finding):
        message += f": {detail}"
    origin = _last_known(origins)
    return Culprit(
        nodes=tuple(ids),
        ops=tuple(operators),
        module=origin.module,
        source=origin.source,
        reproducer=None,
        stage=stage,
        message=message,
        max_abs=finding.max_abs,
        z=finding.z if finding.scores else None,
    )


def is_or_are(subjects: Sequence[object]) -> str:
    return "is" if len(subjects) == 1 else "are"


def _describe_fault(ids: Sequence[str], finding: Finding) -> str:
    is_single = len(ids) == 1
    if finding.status == "crashed":
        verb = "crashes" if is_single else "crash"
    elif finding.status == "unsupported":
        verb = "cannot be built"
    else:
        verb = f"{is_or_are(ids)} wrong"
    return f"{verb} on its own" if is_single else f"{verb} only together"


def _describe_error(finding: Finding) -> str:
    if finding.max_abs is None:
        return ""
    return f"max error {finding.max_abs:.2g}" if math.isfinite(finding.max_abs) else "NaN or infinity"


def _last_known(origins: Sequence[Origin]) -> Origin:
    """Pick the last origin that has a place, since that is where the error shows."""
    return next((origin for origin in reversed(origins) if origin.place), Origin())


def _describe_group(ids: Sequence[str], operators: Sequence[str], origin: Origin) -> str:
    members = listing((f"{operator} '{name}'" for operator, name in zip(operators, ids, strict=True)), 4)
    if origin.place:
        members += f"; {origin.place}"
    return f"{counted(len(ids), 'node')} ({members})"
