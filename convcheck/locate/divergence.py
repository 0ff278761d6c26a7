"""Where the graph and another model part ways: the source itself for the `graph` check, or the user's port.

The tensors that the two share cut the graph into stretches. Each stretch runs on the other model's values, so an
error upstream does not reach it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convcheck.build.backends import GRAPH_SPEC
from convcheck.build.builder import BuildRequest
from convcheck.build.spec import Spec
from convcheck.graph.model import Node, Value, name_of, reads
from convcheck.graph.origin import Origin
from convcheck.locate.alignment import Pair, align
from convcheck.locate.parts import Cutter, Part, results_of, side_by_side
from convcheck.locate.runner import Finding, SubgraphRunner, in_batches
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors, specs_of


@dataclass(frozen=True)
class Stretch:
    nodes: list[Node]
    end: Value
    pair: Pair | None
    """None for one of the model's outputs."""
    part: Part
    """It expects the other model's value."""
    finding: Finding


@dataclass(frozen=True)
class Other:
    outputs: Tensors
    tensors: TensorStore
    origins: Mapping[str, Origin]
    precision: Spec
    """A SPEC that has the precision which it computes in."""


class Divergence:
    def __init__(self, lab: SubgraphRunner, cutter: Cutter, ours: TensorStore, other: Other) -> None:
        self._lab, self._cutter, self._ours, self._other = lab, cutter, ours, other
        inner = [value for value in results_of(cutter.live_nodes()) if not value.is_graph_output()]
        self.pairs = align(inner, ours, other.tensors, other.origins)
        self.theirs = TensorStore(lab.path(".tensors"))
        for value, pair in self.pairs.items():
            self.theirs.add(name_of(value), pair.arranged(other.tensors, ours[name_of(value)]))
        for name, array in other.outputs.items():
            self.theirs.add(name, array)
        self._outputs = [value for value in cutter.graph.graph.outputs if value.name in other.outputs]

    def stretches(self) -> list[Stretch]:
        """Those that differ, in order. A pair that fails only because it is no true pair is dropped: the longer
        stretch that runs through it then passes.
        """
        ends = [*self.pairs, *self._outputs]
        failing = self._failing(ends, ends)
        doubted = {stretch.end for stretch in failing if stretch.pair is not None}
        if not doubted:
            return failing
        sound = [end for end in ends if end not in doubted]
        longer = self._failing(
            sound, [end for end in sound if doubted & {v for n in self._behind(end, set(sound)) for v in n.outputs}]
        )
        guilty = {node for stretch in longer for node in stretch.nodes}
        return [
            stretch
            for stretch in failing
            if stretch.end.producer() in guilty or (stretch.pair is None and not self._follows(stretch, doubted))
        ]

    def _follows(self, stretch: Stretch, doubted: set[Value]) -> bool:
        return any(value in doubted for node in stretch.nodes for value in reads(node))

    def _behind(self, end: Value, ends: set[Value]) -> list[Node]:
        found: dict[Node, None] = {}
        pending = [end]
        while pending:
            if (node := pending.pop().producer()) is not None and node not in found:
                found[node] = None
                pending += (value for value in reads(node) if value not in ends and self._cutter.is_live(value))
        return [node for node in self._cutter.graph.graph if node in found]

    def _failing(self, ends: Sequence[Value], tried: Sequence[Value]) -> list[Stretch]:
        fits = {name_of(v) for v in ends if self.theirs[name_of(v)].shape == self._ours[name_of(v)].shape}
        values = self._ours.overlaid(self.theirs, fits)
        stretches = [(self._behind(end, set(ends)), end) for end in tried]
        failing = []
        for batch in in_batches(stretches):
            merged = side_by_side([self._cutter.part(nodes, values, [end]) for nodes, end in batch])
            path = self._lab.saved(merged)
            # The graph's own results are the reference, since the envelope is the graph's.
            own, _ = self._lab.run(GRAPH_SPEC, BuildRequest(path, specs_of(merged.inputs), ()), merged.inputs)
            got = {f"{number}:{end.name}": self.theirs[name_of(end)] for number, (_, end) in enumerate(batch)}
            finding = self._lab.judge(path, merged.inputs, own, got, self._other.precision)
            for number, (nodes, end) in enumerate(batch):
                if (found := finding.of_part(number)).status == "fail":
                    part = dataclasses.replace(
                        self._cutter.part(nodes, values, [end]), expected={name_of(end): self.theirs[name_of(end)]}
                    )
                    failing.append(Stretch(nodes, end, self.pairs.get(end), part, found))
        return sorted(failing, key=lambda stretch: self._cutter.graph.graph.index(stretch.nodes[-1]))
