"""The judge with real envelopes, in this process."""

from convcheck import evaluators
from convcheck.backends.torch.envelope import NoisyEvaluator
from convcheck.data.sample import Sample
from convcheck.envelopes.envelope import EnvelopeMaker
from convcheck.graph.narrowing import with_precision
from convcheck.judge.case import Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.judge.widening import widenings_for
from convcheck.results import Check


def judge(graph, port, samples, reference=None, envelope=None, graph_outputs=None, precision="fp32", **rules):
    """Check `port`, a function from inputs to outputs, against plain evaluation of `graph`."""
    reference = reference or evaluators.first().build(graph).run
    envelope = envelope or EnvelopeMaker(NoisyEvaluator, with_precision(graph, precision).graph).make
    fitted = Rules(**rules).for_model(graph, samples[0], reference(samples[0]))
    error_model = ErrorModel(envelope, fitted, precision)
    port_judge = Judge(error_model, widenings_for(error_model, lambda inputs, _: port(inputs)))
    for number, inputs in enumerate(samples):
        case = Case(Sample(inputs, str(number)), reference(inputs), graph_outputs and graph_outputs(inputs))
        port_judge.add_sample(case, port(inputs))
    port_judge.finish()
    return conclude(Check("port", "inconclusive"), port_judge, CheckContext())
