"""What a diagnosis has found, in a form that can leave its worker."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from convcheck.graph.origin import Origin

Proof = Literal["port", "source", "ends", ""]
"""Where a hint was applied, after which the two models agreed: in either graph, or to the inputs and outputs."""
NEVER_LOADED = "{} never loaded: the source has other values"


@dataclass(frozen=True)
class Mistake:
    hint: str
    proof: Proof
    places: tuple[Origin, ...]
    """Where it is in the port. One cause may be in many layers."""
    nodes: tuple[str, ...] = ()
    """The ids of the source's nodes that the port gets wrong. An extra operation has none."""
    operators: tuple[str, ...] = ()
    origin: Origin = Origin()  # noqa: RUF009  (it is frozen)
    """That of the first such layer in the source."""
    side_by_side: tuple[tuple[str, str, str], ...] = ()
    max_abs: float | None = None


def by_cause(mistakes: Sequence[Mistake]) -> list[Mistake]:
    """Join the mistakes that have one hint, and all weights that were never loaded."""
    joined: dict[str, Mistake] = {}
    for mistake in mistakes:
        cause = NEVER_LOADED if mistake.hint.endswith(NEVER_LOADED.format("")) else mistake.hint
        first = joined.setdefault(cause, mistake)
        nodes = dict(zip(first.nodes + mistake.nodes, first.operators + mistake.operators, strict=True))
        joined[cause] = dataclasses.replace(
            first,
            hint=first.hint if first.hint == mistake.hint else cause.format("its weights were"),
            proof=first.proof if first.proof == mistake.proof else "",
            places=tuple(dict.fromkeys(first.places + mistake.places)),
            nodes=tuple(nodes),
            operators=tuple(nodes.values()),
        )
    return list(joined.values())
