"""How far a run reaches: the sizes that it saw, and the inputs and edges that it did not."""

from collections.abc import Iterator, Sequence

from convcheck.data.domains import Domain
from convcheck.data.generator import is_mask
from convcheck.data.probes.probe import Axis
from convcheck.errors import counted, listing
from convcheck.graph.edges import Edge
from convcheck.results import ProbeResult
from convcheck.tensors import Tensors

_SAMPLES_KEPT = 8
_MAX_NAMED = 3


class Seen:
    """The range of each input's sizes over the samples so far."""

    def __init__(self) -> None:
        self.first: list[Tensors] = []
        """The inputs of the first few samples."""
        self.is_all_kept = True
        self._sizes: dict[str, list[tuple[int, int]]] = {}
        self._dtypes: dict[str, str] = {}
        self._constant_masks: dict[str, bool] = {}

    def add(self, number: int, inputs: Tensors) -> None:
        """Add the sample with this position in the dataset, which a later pass may add again."""
        if number >= _SAMPLES_KEPT:
            self.is_all_kept = False
        elif number == len(self.first):
            self.first.append(inputs)
        for name, array in inputs.items():
            self._dtypes.setdefault(name, array.dtype.name)
            known = self._sizes.setdefault(name, [(size, size) for size in array.shape])
            for position, ((low, high), size) in enumerate(zip(known, array.shape, strict=False)):
                known[position] = (min(low, size), max(high, size))
            if is_mask(name, array.shape, Domain()) and array.size and self._constant_masks.get(name, True):
                self._constant_masks[name] = bool((array == array.flat[0]).all())

    def specs(self) -> tuple[str, ...]:
        """Write each input as `--input` takes it, with a range for each size that has varied."""
        shapes = {name: "x".join(map(_spelt, sizes)) or "scalar" for name, sizes in self._sizes.items()}
        return tuple(f"{name}:{shape}:{self._dtypes[name]}" for name, shape in shapes.items())

    def range_of(self, axis: Axis) -> tuple[int, int]:
        name, position = axis.places[0]
        return self._sizes[name][position] if name in self._sizes else (axis.size, axis.size)

    def constant_masks(self) -> list[str]:
        return [name for name, is_constant in self._constant_masks.items() if is_constant]


def probes_line(results: Sequence[ProbeResult]) -> Iterator[str]:
    """Say how many probes passed, and which were skipped."""
    skipped: dict[str, list[str]] = {}
    for result in results:
        if result.status == "skipped":
            skipped.setdefault(result.message.partition(": ")[0], []).append(result.name)
    passed = sum(result.status == "pass" for result in results)
    parts = [f"{counted(passed, 'probe')} passed"]
    parts += [f"skipped {listing(names, _MAX_NAMED)}, as {reason}" for reason, names in skipped.items()]
    if results:
        yield "; ".join(parts)


def sizes_line(ranges: dict[str, tuple[int, int]], suggests_probes: bool) -> Iterator[str]:
    parts = [
        f"{name} was always {low}" if low == high else f"{name} went from {low} to {high}"
        for name, (low, high) in ranges.items()
    ]
    if parts:
        yield ", ".join(parts) + ("; --probe tries other sizes" if suggests_probes else "")


def unreached_line(edges: Sequence[Edge], where: str) -> Iterator[str]:
    if edges:
        yield f"never reached {where}: {listing(map(str, edges), _MAX_NAMED)}"


def _spelt(sizes: tuple[int, int]) -> str:
    low, high = sizes
    return str(low) if low == high else f"{low}..{high}"
