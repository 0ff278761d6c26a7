"""One hand port with seeded mistakes, and the score of what convcheck says about it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convcheck.results import Culprit
from hand_written import writers
from hand_written.networks import NETWORKS, Layer
from hand_written.slips import Slip, choose, with_slips

DIRECTIONS = (("keras", "torch"), ("torch", "keras"), ("torch", "torch"))
_WRITERS = {"keras": writers.in_keras, "torch": writers.in_torch}


@dataclass(frozen=True)
class Trial:
    network: str
    direction: tuple[str, str]
    slips: list[Slip]
    lines: dict[str, str]
    """The port's `file:line` for each layer."""

    def missed(self, culprits: Sequence[Culprit]) -> list[Slip]:
        """List the mistakes that no culprit names with both the right line and the right hint."""

        def is_named(slip: Slip, culprit: Culprit) -> bool:
            return bool(re.search(slip.hint, culprit.hint)) and not self._lines_of(slip).isdisjoint(_lines_in(culprit))

        return [slip for slip in self.slips if not any(is_named(slip, culprit) for culprit in culprits)]

    def innocent(self, culprits: Sequence[Culprit]) -> set[str]:
        """List the lines that are blamed, and have no mistake."""
        guilty = {line for slip in self.slips for line in self._lines_of(slip)}
        return {line for culprit in culprits for line in _lines_in(culprit)} - guilty

    def _lines_of(self, slip: Slip) -> set[str]:
        return {self.lines[name] for name in slip.lines if name in self.lines}


def write_trial(seed: int, folder: Path) -> Trial:
    """Write `source.py`, `port.py` and their weights. The seeds go through each network in each direction."""
    random = np.random.default_rng(seed)
    make = NETWORKS[seed % len(NETWORKS)]
    direction = DIRECTIONS[seed // len(NETWORKS) % len(DIRECTIONS)]
    network = make()
    chosen = choose(network, int(random.integers(1, 5)), direction[1] == "torch", random)
    np.savez(folder / "weights.npz", allow_pickle=False, **network.random_weights(random))
    models = {"source.py": network.layers, "port.py": with_slips(network.layers, chosen)}
    for (file, layers), framework in zip(models.items(), direction, strict=True):
        (folder / file).write_text(_WRITERS[framework](network, layers, _unrelated_names(layers, random)))
    text = (folder / "port.py").read_text().splitlines()
    lines = {line.rpartition("# ")[2]: f"port.py:{number}" for number, line in enumerate(text, 1) if "  # " in line}
    return Trial(make.__name__, direction, chosen, lines)


def _unrelated_names(layers: Sequence[Layer], random: np.random.Generator) -> dict[str, str]:
    return {layer.name: "".join(random.choice(list("bcdfghklmnpqrstvwz"), 6)) for layer in layers}


def _lines_in(culprit: Culprit) -> set[str]:
    """A culprit that has no line blames something that cannot be right."""
    return {place.rpartition(", ")[2] for place in culprit.port_places} or {culprit.port_source or "no line"}
