"""Judging ports of one graph in this process, as `compare` would, with each envelope computed only once."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convcheck import registry
from convcheck.build.backends import make_backend
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.data.sample import Sample
from convcheck.envelopes.envelope import Envelope, EnvelopeMaker, EnvelopeRequest, MakeEnvelope, NoEnvelope
from convcheck.errors import Unsupported
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import Graph, constant
from convcheck.graph.narrowing import HALVES, Precision, with_precision
from convcheck.judge.case import Case
from convcheck.judge.equivalence import PortJudge
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.judge.widening import widenings_for
from convcheck.plugins import Runner
from convcheck.results import Check
from convcheck.tensors import Tensors, digest_of_tensors

_EVALUATOR = registry.role("envelope")
_backend = functools.cache(lambda spec: make_backend(parse_spec(spec)))


class Study:
    """A source's graph with its samples and their references."""

    def __init__(self, graph: Graph, samples: Sequence[Tensors], reference: Runner) -> None:
        self.graph = graph
        self.samples = samples
        self.references = [reference(inputs) for inputs in samples]
        self._envelopes = functools.cache(lambda precision: envelopes_of(with_precision(graph, precision).graph))

    def build(self, backend: str, graph: Graph, precision: Precision) -> Runner:
        shapes = {name: array.shape for name, array in self.samples[0].items()}
        return build(_backend(backend), graph, shapes, precision).run

    def check(
        self, port: Runner, precision: Precision, graph: Graph | None = None, outputs: Sequence[Tensors] = ()
    ) -> Check:
        """Judge a port: as an opaque callable, or with its `graph`. `outputs` replace those that it gives."""
        error_model = ErrorModel(self._envelopes(precision), Rules(), precision)
        widenings = widenings_for(error_model, lambda inputs, _: port(inputs))
        if graph is None:
            judge = Judge(error_model, widenings)
        else:
            judge = PortJudge(error_model, widenings, envelopes_of(as_stored(graph, precision)), lambda: True)
        for number, (inputs, reference) in enumerate(zip(self.samples, self.references, strict=True)):
            judge.add_sample(Case(Sample(inputs, str(number)), reference), outputs[number] if outputs else port(inputs))
        judge.finish()
        return conclude(Check("port", "inconclusive"), judge, CheckContext())

    def spread(self, name: str) -> float:
        """Compute each element's standard deviation over the samples, and return their root mean square."""
        references = np.stack([reference[name] for reference in self.references])
        return float(np.sqrt(references.var(0, np.float64).mean()))

    def effect(self, outputs: Sequence[Tensors], correct: Sequence[Tensors]) -> float:
        """Return the largest change of any element from `correct`, as a share of its output's spread."""
        shares = []
        for got, expected in zip(outputs, correct, strict=True):
            for name, array in expected.items():
                shares.append(float(np.nan_to_num(np.abs(got[name] - array), nan=np.inf).max()) / self.spread(name))
        return max(shares)


def envelopes_of(graph: Graph) -> MakeEnvelope:
    maker = functools.cache(lambda: EnvelopeMaker(_EVALUATOR, graph))
    made: dict[object, Envelope | NoEnvelope] = {}

    def make(inputs: Tensors, request: EnvelopeRequest) -> Envelope | NoEnvelope:
        key = (digest_of_tensors(inputs), request)
        if key not in made:
            try:
                made[key] = maker().make(inputs, request)
            except Unsupported as error:
                made[key] = NoEnvelope(str(error))
        return made[key]

    return make


def as_stored(graph: Graph, precision: Precision) -> Graph:
    """Convert a graph as a converter would, which stores its weights in the new precision."""
    if precision not in HALVES:
        return graph
    narrowed = with_precision(graph, precision).graph
    for node in list(narrowed.graph):
        result = node.outputs[0]
        is_narrowing = node.op_type == "Cast" and result.dtype == HALVES[precision]
        if is_narrowing and (weight := constant(node.inputs[0])) is not None:
            tensor = ir.tensor(weight.astype(HALVES[precision].numpy()))
            stored = ir.val(f"{result.name}/stored", tensor.dtype, weight.shape, const_value=tensor)
            narrowed.graph.register_initializer(stored)
            result.replace_all_uses_with(stored)
    remove_dead_nodes(narrowed)
    return narrowed
