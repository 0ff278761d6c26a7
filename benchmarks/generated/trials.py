"""Judging right and wrong ports of one generated model, each as a graph and as an opaque callable."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from mutations import GENERAL_MUTATIONS, MUTATIONS, mutated
from study import Study, envelopes_of

from convcheck import evaluators
from convcheck.envelopes.envelope import Envelope, EnvelopeRequest
from convcheck.errors import Unsupported
from convcheck.graph.model import Graph
from convcheck.graph.narrowing import Precision
from convcheck.plugins import Runner
from convcheck.results import Check
from convcheck.tensors import Tensors

from .models import draw_model
from .writer import Random, pick

Arithmetic = Literal["fp32", "fp16", "bf16", "int8"]
ARITHMETICS: tuple[Arithmetic, ...] = ("fp32", "fp16", "bf16", "int8")
MUST_BE_CAUGHT = 1e-4
"""The share of an output's spread from which a float32 fault must be caught."""

_RUNTIMES = ("onnxruntime", "torch")
_LEAST_EFFECT = 1e-6
"""A mutation that moves no output by this share of its spread does not change the function, and is drawn again."""


@dataclass(frozen=True)
class Trial:
    seed: int
    arithmetic: Arithmetic
    description: str
    effect: float
    """The most that its fault moves an element in float64, as a share of the output's spread. 0 for a right port."""
    as_graph: Check
    as_callable: Check


def trials(seed: int, arithmetic: Arithmetic, ports: int) -> Iterator[Trial]:
    """Draw a model, and judge so many right ports of it and as many wrong ones."""
    random = np.random.default_rng([seed, ARITHMETICS.index(arithmetic)])
    model = draw_model(random, in_int8=arithmetic == "int8")
    source = model.source()
    study = Study(source, model.samples, evaluators.first().build(source).run)
    precision: Precision = "fp32" if arithmetic == "int8" else arithmetic

    def judged(graph: Graph, description: str, effect: float) -> Trial:
        runtime, port = _built(study, graph, precision, random)
        checks = study.check(port, precision, graph), study.check(port, precision)
        return Trial(seed, arithmetic, f"{description} on {runtime}", effect, *checks)

    for _ in range(ports):
        right, description = model.port(random)
        yield judged(right, description, 0.0)
        wrong, fault, effect = _with_a_fault(study, right, random)
        yield judged(wrong, f"{fault} in {description}", effect)


def _built(study: Study, graph: Graph, precision: Precision, random: Random) -> tuple[str, Runner]:
    """Build a port on a random runtime, or on the other if that one refuses it."""
    first, second = random.permutation(_RUNTIMES)
    try:
        port = study.build(first, graph, precision)
        port(study.samples[0])
    except (Unsupported, RuntimeError):
        return second, study.build(second, graph, precision)
    return first, port


def _with_a_fault(study: Study, right: Graph, random: Random) -> tuple[Graph, str, float]:
    """Mutate a port until its function changes. Return it with the kind of fault, and its effect."""
    correct = _in_float64(study, right)
    assert correct, "the port cannot be evaluated in float64"
    while True:
        size = 10 ** random.uniform(-5, -0.5)
        general = {name: functools.partial(mutation, size=size) for name, mutation in GENERAL_MUTATIONS.items()}
        kind, mutation = pick(random, *MUTATIONS.items(), *general.items(), *general.items())
        wrong = mutated(right, mutation, random)
        outputs = [] if wrong is None else _in_float64(study, wrong)
        # A mutation can leave shapes that do not fit together.
        fits = [sample["y"].shape for sample in outputs] == [sample["y"].shape for sample in correct]
        if wrong is not None and fits and (effect := study.effect(outputs, correct)) > _LEAST_EFFECT:
            return wrong, kind, effect


def _in_float64(study: Study, graph: Graph) -> list[Tensors]:
    """Evaluate a graph in float64, with quantizers that do not round."""
    make = envelopes_of(graph)
    runs = [make(inputs, EnvelopeRequest("plain", "constants")) for inputs in study.samples]
    return [run.centre for run in runs if isinstance(run, Envelope)]
