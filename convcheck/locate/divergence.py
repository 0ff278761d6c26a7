"""Finding where the graph diverges from another model: the source for the `graph` check, or the user's port.

The tensors that the two share cut the graph into segments. Each segment runs on the other model's values, so an error
upstream does not reach it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from convcheck import evaluators
from convcheck.build.backends import GRAPH_SPEC
from convcheck.graph.model import Node, Value, name_of, reads
from convcheck.graph.narrowing import Precision
from convcheck.locate import reproducers
from convcheck.locate.alignment import Pair, align
from convcheck.locate.outcome import Files
from convcheck.locate.parts import Cutter, Part, name_in_part, results_of, side_by_side
from convcheck.locate.runner import Finding, SubgraphRunner, in_batches
from convcheck.sources.loaded import Intermediates
from convcheck.sources.tensor_store import TensorStore
from convcheck.tensors import Tensors


@dataclass(frozen=True)
class OtherModel:
    """What the other model has computed on the sample."""

    outputs: Tensors
    intermediates: Intermediates
    precision: Precision


@dataclass(frozen=True)
class Segment:
    """The nodes that compute one shared tensor from the shared tensors before it, and do not match the other model."""

    nodes: list[Node]
    end: Value
    """The shared tensor."""
    pair: Pair | None
    """How `end` was paired. None if it is one of the model's outputs."""
    part: Part
    """The nodes, with the other model's values as inputs and as expected output."""
    finding: Finding

    @property
    def is_certain(self) -> bool:
        """Whether `end` surely is the same tensor in both models."""
        return self.pair is None or self.pair.by == "name"

    def reproducer(self, title: str) -> Files:
        return reproducers.of_graph(self.part, self.finding, title, evaluators.first().reproducer(), GRAPH_SPEC)


class Divergence:
    """Constructing one pairs the graph's tensors, `ours`, with the other model's."""

    def __init__(self, runner: SubgraphRunner, cutter: Cutter, ours: TensorStore, other: OtherModel) -> None:
        self._runner = runner
        self._cutter = cutter
        self._ours = ours
        self._precision = other.precision
        self._outputs = [value for value in cutter.graph.graph.outputs if value.name in other.outputs]
        inner = [value for value in results_of(cutter.live_nodes()) if not value.is_graph_output()]
        self.pairs = align(inner, ours, other.intermediates)
        self.theirs = TensorStore(runner.new_path(".tensors"))
        """The other model's shared tensors, under the graph's names and in its layout."""
        for value, pair in self.pairs.items():
            self.theirs.add(name_of(value), pair.converted(other.intermediates.tensors, ours[name_of(value)]))
        for name, array in other.outputs.items():
            self.theirs.add(name, array)

    def segments(self) -> list[Segment]:
        """List the segments that differ, in execution order.

        A segment may fail only because its tensor was paired wrongly. So the failing tensors are then ignored, and
        the longer segments that run through them are tried. A failure counts only if such a segment fails too.
        """
        shared = [*self.pairs, *self._outputs]
        failing = self._failing_segments(shared, shared)
        doubtful = {segment.end for segment in failing if segment.pair is not None}
        if not doubtful:
            return failing
        trusted = [value for value in shared if value not in doubtful]
        to_retry = [end for end in trusted if _computes_any(self._nodes_before(end, set(trusted)), doubtful)]
        confirmed = {node for segment in self._failing_segments(trusted, to_retry) for node in segment.nodes}

        def counts(segment: Segment) -> bool:
            if segment.end.producer() in confirmed:
                return True
            return segment.pair is None and not _reads_any(segment.nodes, doubtful)

        return list(filter(counts, failing))

    def _nodes_before(self, end: Value, shared: set[Value]) -> list[Node]:
        """List the nodes that compute `end` from the shared tensors."""
        found = set()
        pending = [end]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found:
                found.add(node)
                pending += [value for value in reads(node) if value not in shared and self._cutter.is_live(value)]
        return [node for node in self._cutter.graph.graph if node in found]

    def _failing_segments(self, shared: Sequence[Value], ends: Sequence[Value]) -> list[Segment]:
        """Cut the graph at the `shared` tensors, and judge the segment of each of `ends`."""
        names = map(name_of, shared)
        same_shape = {name for name in names if self.theirs[name].shape == self._ours[name].shape}
        values = self._ours.overlaid(self.theirs, same_shape)
        cuts = set(shared)
        failing = []
        for batch in in_batches([(self._nodes_before(end, cuts), end) for end in ends]):
            parts = [self._cutter.part(nodes, values, [end]) for nodes, end in batch]
            findings = self._judge(parts, [end for _, end in batch])
            for (nodes, end), finding in zip(batch, findings, strict=True):
                if finding.status == "fail":
                    expected = {name_of(end): self.theirs[name_of(end)]}
                    part = dataclasses.replace(self._cutter.part(nodes, values, [end]), expected=expected)
                    failing.append(Segment(nodes, end, self.pairs.get(end), part, finding))
        return sorted(failing, key=lambda segment: self._cutter.graph.graph.index(segment.nodes[-1]))

    def _judge(self, parts: Sequence[Part], ends: Sequence[Value]) -> list[Finding]:
        """Run the parts in one build, and judge the other model's tensors with the results as the reference."""
        merged = side_by_side(parts)
        request = self._runner.request_for(merged)
        reference, _ = self._runner.run(GRAPH_SPEC, request, merged.inputs)
        got = {name_in_part(number, end.name): self.theirs[name_of(end)] for number, end in enumerate(ends)}
        finding = self._runner.judge(request.path, merged.inputs, reference, got, self._precision)
        return [finding.of_part(number) for number in range(len(parts))]


def _computes_any(nodes: Sequence[Node], values: set[Value]) -> bool:
    return any(value in values for node in nodes for value in node.outputs)


def _reads_any(nodes: Sequence[Node], values: set[Value]) -> bool:
    return any(value in values for node in nodes for value in reads(node))
