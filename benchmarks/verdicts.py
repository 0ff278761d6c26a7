"""False alarms and missed faults, for the envelope and for allclose on the same cases.

python benchmarks/verdicts.py [healthy] [faulty] [resolution] [--match REGEX] [--verbose]
"""

import argparse
import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from mutations import MUTATIONS, inexact_weights, mutated
from studied import AWKWARD, TRAINED, Subject

from convcheck import evaluators, registry
from convcheck.build.backends import make_backend
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.data.sample import Sample
from convcheck.graph.model import Graph
from convcheck.graph.narrowing import Precision, with_precision
from convcheck.judge.case import Case
from convcheck.judge.envelope import EnvelopeMaker
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.results import Check
from convcheck.tensors import Tensors

TOLERANCES = (1e-5, 1e-3, 1e-2)
JUDGES = ("convcheck", *(f"allclose {tolerance:g}" for tolerance in TOLERANCES))
MUST_BE_CAUGHT = 1e-3
"""Of an output's spread."""

_BACKENDS = ("relax", "torch", "onnxruntime", "tensorrt:simulate")
_PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")
# float16 cannot hold these, and a failure there is no false alarm.
_BEYOND_FLOAT16 = ("outputs near 1e8", "outputs near 1e-12")
_MUTANTS_OF_EACH_KIND = 6


class Study:
    """One model, whose envelopes serve every case."""

    def __init__(self, subject: Subject) -> None:
        source = subject.source()
        self.graph = source.translate(subject.samples[0])
        self.cases = [Case(Sample(inputs, str(n)), source.run(inputs)) for n, inputs in enumerate(subject.samples)]
        self._error_models: dict[Precision, ErrorModel] = {}

    def outputs(self, backend: str, graph: Graph, precision: Precision) -> list[Tensors]:
        shapes = {name: array.shape for name, array in self.cases[0].sample.inputs.items()}
        run = build(make_backend(parse_spec(backend)), graph, shapes, precision).run
        return [run(case.sample.inputs) for case in self.cases]

    def check(self, outputs: list[Tensors], precision: Precision) -> Check:
        if precision not in self._error_models:
            maker = EnvelopeMaker(registry.role("envelope"), with_precision(self.graph, precision).graph)
            self._error_models[precision] = ErrorModel(maker.make, Rules(), precision)
        judge = Judge(self._error_models[precision])
        for case, got in zip(self.cases, outputs, strict=True):
            judge.take(case, got)
        judge.settle()
        return conclude(Check("case", "inconclusive"), judge, CheckContext())

    def alarms(self, outputs: list[Tensors], check: Check) -> list[str]:
        """The judges that fail these outputs."""
        pairs = [
            (got[name], y) for case, got in zip(self.cases, outputs, strict=True) for name, y in case.reference.items()
        ]
        fails = [not all(np.allclose(a, b, t, t) for a, b in pairs) for t in TOLERANCES]
        return [judge for judge, fail in zip(JUDGES, [check.status == "fail", *fails], strict=True) if fail]

    def spread(self, name: str) -> float:
        """The standard deviation of an element over the samples, as a root mean square over the elements."""
        return float(np.sqrt(np.stack([case.reference[name] for case in self.cases]).var(0, np.float64).mean()))

    def effect(self, outputs: list[Tensors], sound: list[Tensors]) -> float:
        """The most that an element has moved, as a share of its output's spread."""
        pairs = zip(outputs, sound, strict=True)
        return max(
            float(np.abs(got[name] - y).max()) / self.spread(name) for got, own in pairs for name, y in own.items()
        )


@dataclass
class Table:
    first: str
    rows: dict[str, Counter[str]]

    def add(self, row: str, marks: list[str]) -> None:
        self.rows.setdefault(row, Counter()).update(["cases", *marks])

    def show(self, *more: str) -> None:
        columns = ("cases", *JUDGES, *more)
        print(f"\n| {self.first} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for name, counts in self.rows.items():
            print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")


def healthy(name: str, study: Study) -> Iterator[tuple[Precision, str, Check, list[str]]]:
    for precision in _PRECISIONS[:1] if "quantized" in name else _PRECISIONS:
        for backend in () if precision == "fp16" and name in _BEYOND_FLOAT16 else _BACKENDS:
            outputs = study.outputs(backend, study.graph, precision)
            check = study.check(outputs, precision)
            yield precision, backend, check, study.alarms(outputs, check)


def faulty(study: Study) -> Iterator[tuple[str, float, Check, list[str]]]:
    def plain(graph: Graph) -> list[Tensors]:
        run = evaluators.first().build(graph).run
        return [run(case.sample.inputs) for case in study.cases]

    sound, random = plain(study.graph), np.random.default_rng(0)
    for kind in [*MUTATIONS, "one output element"] * _MUTANTS_OF_EACH_KIND:
        if kind not in MUTATIONS:
            outputs = [{name: y.copy() for name, y in own.items()} for own in sound]
            name, y = next(iter(outputs[random.integers(len(outputs))].items()))
            y.flat[random.integers(y.size)] += study.spread(name) * 10 ** random.uniform(-4, -1.5)
        elif (graph := mutated(study.graph, MUTATIONS[kind], random)) is not None:
            outputs = plain(graph)
        else:
            continue
        if effect := study.effect(outputs, sound):
            check = study.check(outputs, "fp32")
            yield kind, effect, check, study.alarms(outputs, check)


def resolution(study: Study, precision: Precision) -> str:
    """The smallest error in one layer's weights that is caught, and how far that moves the output."""
    sound = [case.reference for case in study.cases]
    for share in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0):
        graph = mutated(study.graph, functools.partial(inexact_weights, share=share), np.random.default_rng(0))
        assert graph is not None
        if study.check(study.outputs("torch", graph, precision), precision).status == "fail":
            return f"{100 * share:g}% ({100 * study.effect(study.outputs('torch', graph, 'fp32'), sound):.2g}%)"
    return "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["healthy", "faulty", "resolution"])
    parser.add_argument("--match", default="", help="only the models whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each case")
    arguments = parser.parse_args()
    sound, wrong, smallest = Table("False alarms in", {}), Table("Faults caught", {}), []
    tell = print if arguments.verbose else lambda *_: None
    for name, make in (TRAINED | AWKWARD if "healthy" in arguments.parts else TRAINED).items():
        if not re.search(arguments.match, name):
            continue
        study = Study(make())
        for precision, backend, check, alarms in healthy(name, study) if "healthy" in arguments.parts else ():
            tell(name, backend, precision, check.status, [(o.rule, o.z) for o in check.outputs])
            sound.add(precision, alarms + ["inconclusive"] * (check.status == "inconclusive"))
        for kind, effect, check, alarms in faulty(study) if name in TRAINED and "faulty" in arguments.parts else ():
            tell(name, kind, f"{effect:.2e}", check.status, [o.z for o in check.outputs])
            wrong.add("0.1% of the spread or more" if effect >= MUST_BE_CAUGHT else "smaller", alarms)
        if name in TRAINED and "resolution" in arguments.parts:
            found = (resolution(study, precision) for precision in _PRECISIONS)
            smallest.append(f"| {name} | {' | '.join(found)} |")
    sound.show("inconclusive")
    wrong.show()
    print(f"\n| Smallest caught | {' | '.join(_PRECISIONS)} |\n|---|{'--:|' * len(_PRECISIONS)}", *smallest, sep="\n")


if __name__ == "__main__":
    main()
