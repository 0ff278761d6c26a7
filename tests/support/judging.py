"""The judge with real envelopes, in this process."""

from convcheck.backends.torch.envelope import NoisyEvaluator
from convcheck.data.sample import Sample
from convcheck.judge.case import Case
from convcheck.judge.envelope import EnvelopeMaker
from convcheck.judge.gauge import Gauge
from convcheck.judge.tally import Tally
from convcheck.judge.verdict import conclude
from convcheck.results import Check
from convcheck.run import evaluators


def judge(graph, port, samples, reference=None, tolerance=None, envelope=None, witness=None):
    """The check of `port`, a function from inputs to outputs, against plain evaluation of `graph`."""
    reference = reference or evaluators.first().build(graph).run
    tally = Tally(Gauge(envelope or EnvelopeMaker(NoisyEvaluator(graph), graph).make, tolerance))
    for number, inputs in enumerate(samples):
        tally.take(Case(Sample(inputs, str(number)), reference(inputs), witness and witness(inputs)), port(inputs))
    tally.settle()
    return conclude(Check("port", "inconclusive"), tally, None, None)
