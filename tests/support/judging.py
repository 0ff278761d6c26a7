"""The judge with real envelopes, in this process."""

from convcheck.backends.torch.envelope import NoisyEvaluator
from convcheck.data.sample import Sample
from convcheck.graph.narrowing import with_precision
from convcheck.judge.case import Case
from convcheck.judge.envelope import EnvelopeMaker
from convcheck.judge.gauge import Gauge
from convcheck.judge.rules import Rules
from convcheck.judge.tally import Tally
from convcheck.judge.verdict import Circumstances, conclude
from convcheck.results import Check
from convcheck.run import evaluators


def judge(graph, port, samples, reference=None, envelope=None, witness=None, precision="fp32", **rules):
    """The check of `port`, a function from inputs to outputs, against plain evaluation of `graph`."""
    reference = reference or evaluators.first().build(graph).run
    envelope = envelope or EnvelopeMaker(NoisyEvaluator, with_precision(graph, precision).graph).make
    tally = Tally(Gauge(envelope, Rules(**rules), precision))
    for number, inputs in enumerate(samples):
        tally.take(Case(Sample(inputs, str(number)), reference(inputs), witness and witness(inputs)), port(inputs))
    tally.settle()
    return conclude(Check("port", "inconclusive"), tally, Circumstances())
