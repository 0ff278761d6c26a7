"""What a search has found so far, and the words for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from convcheck.errors import counted, listing
from convcheck.graph.model import Node, name_of
from convcheck.graph.origin import Origin, describe, origin_of
from convcheck.locate.runner import Finding
from convcheck.results import Culprit, Layer, Region, Stage

Files = dict[str, bytes]


@dataclass
class Outcome:
    """It is filled as the search goes, so that all is kept if the time runs out."""

    culprits: list[tuple[Culprit, Files]] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    dumps: Files = field(default_factory=dict)
    reproducers: list[Files] = field(default_factory=list)
    """Those that were asked for by name."""
    regions: list[Region] = field(default_factory=list)
    message: str = ""
    suspects: Sequence[str] = ()
    is_complete: bool = True


def culprit_of(nodes: Sequence[Node], stage: Stage, finding: Finding, how: str = "") -> Culprit:
    """`how` replaces the usual words for what is wrong."""
    kinds = tuple(node.op_type for node in nodes)
    name = (
        describe(nodes[0])
        if len(nodes) == 1
        else _group(list(map(name_of, nodes)), kinds, _shared(list(map(origin_of, nodes))))
    )
    return named_culprit(name, list(map(name_of, nodes)), kinds, list(map(origin_of, nodes)), stage, finding, how)


def named_culprit(
    name: str,
    ids: Sequence[str],
    kinds: Sequence[str],
    origins: Sequence[Origin],
    stage: Stage,
    finding: Finding,
    how: str = "",
) -> Culprit:
    origin, is_one = _shared(origins), len(ids) == 1
    verbs = {"crashed": ("crashes", "crash"), "unsupported": ("cannot be built",) * 2}.get(
        finding.status, ("is wrong", "are wrong")
    )
    size = (
        ""
        if finding.max_abs is None
        else f"max error {finding.max_abs:.2g}"
        if finding.max_abs < float("inf")
        else "NaN or infinity"
    )
    how = how or f"{verbs[not is_one]} {'on its own' if is_one else 'only together'}"
    message = ": ".join(filter(None, [f"{name} {how}", finding.message or size]))
    z = finding.z if finding.scores else None
    return Culprit(tuple(ids), tuple(kinds), origin.module, origin.source, None, stage, message, finding.max_abs, z)


def _shared(origins: Sequence[Origin]) -> Origin:
    """The last one's, where the error shows, unless it has none."""
    return next((origin for origin in reversed(origins) if origin.place), Origin())


def _group(ids: Sequence[str], kinds: Sequence[str], origin: Origin) -> str:
    members = listing((f"{kind} '{name}'" for kind, name in zip(kinds, ids, strict=True)), 4)
    return f"{counted(len(ids), 'node')} ({members}{f'; {origin.place}' if origin.place else ''})"
