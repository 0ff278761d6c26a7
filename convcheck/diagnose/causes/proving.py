"""Finding the fewest differences whose edits make two layers give the same values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convcheck.diagnose.causes.loading import weight_differences, weight_guesses
from convcheck.diagnose.causes.order import order_differences, order_guesses
from convcheck.diagnose.causes.settings import setting_differences, setting_guesses
from convcheck.diagnose.differences import Difference
from convcheck.diagnose.region import Region
from convcheck.diagnose.walk import Match, Walk
from convcheck.layouts import distance, find_layout

_MAX_SUBSETS = 64


@dataclass(frozen=True)
class Proof:
    differences: tuple[Difference, ...]
    match: Match | None
    """How the mended layer's result equals the source's. None if the source's graph was edited."""


def stated_differences(walk: Walk, port: Region, source: Region) -> list[Difference]:
    return [
        *setting_differences(port, source),
        *weight_differences(port, source, walk.weights),
        *order_differences(walk, port, source),
    ]


def prove(walk: Walk, port: Region, source: Region, stated: Sequence[Difference]) -> Proof | None:
    for differences in _attempts(walk, port, source, stated):
        walk.check_time()
        got = port.run([edit for difference in differences for edit in difference.port_edits])
        source_edits = [edit for difference in differences for edit in difference.source_edits]
        if got is None:
            continue
        if source.end in source.network.sinks and distance(got, walk.source[source.end]) > walk.tolerance:
            continue
        if not source_edits:
            if match := walk.source.find(source.end, got, walk.tolerance):
                return Proof(differences, match)
        elif (expected := source.run(source_edits)) is not None and find_layout(expected, got, walk.tolerance):
            return Proof(differences, None)
    return None


def _attempts(
    walk: Walk, port: Region, source: Region, stated: Sequence[Difference]
) -> Iterator[tuple[Difference, ...]]:
    editable = [difference for difference in stated if difference.port_edits or difference.source_edits]
    subsets = (subset for size in range(1, len(editable)) for subset in itertools.combinations(editable, size))
    yield from itertools.islice(subsets, _MAX_SUBSETS)
    if editable:
        yield tuple(editable)
    evident = tuple(difference for difference in editable if difference.is_evident)
    for guess in itertools.chain(setting_guesses(port, source), weight_guesses(port, source)):
        yield (guess,)
        if evident:
            yield (*evident, guess)
    for guess in order_guesses(walk, port, source):
        yield (guess,)
