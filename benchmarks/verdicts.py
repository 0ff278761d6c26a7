"""False alarms and missed faults, for the envelope and for allclose on the same cases.

python benchmarks/verdicts.py [healthy] [faulty] [resolution] [--match REGEX] [--verbose]
"""

import argparse
import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from mutations import MUTATIONS, inexact_weights, mutated
from studied import EDGE_CASES, TRAINED, Subject

from convcheck import evaluators, registry
from convcheck.build.backends import make_backend
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.data.sample import Sample
from convcheck.envelopes.envelope import EnvelopeMaker
from convcheck.graph.model import Graph
from convcheck.graph.narrowing import Precision, with_precision
from convcheck.judge.case import Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.verdict import CheckContext, conclude
from convcheck.results import Check
from convcheck.tensors import Tensors

TOLERANCES = (1e-5, 1e-3, 1e-2)
JUDGES = ("convcheck", *(f"allclose {tolerance:g}" for tolerance in TOLERANCES))
MUST_BE_CAUGHT = 1e-3
"""The share of an output's spread from which a fault must be caught."""

_BACKENDS = ("relax", "torch", "onnxruntime", "tensorrt:simulate")
_PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")
# float16 cannot hold these, and a failure there is no false alarm.
_BEYOND_FLOAT16 = ("outputs near 1e8", "outputs near 1e-12")
_MUTANTS_OF_EACH_KIND = 6


class Study:
    """One model with its samples. Its envelopes are computed once, and reused for every backend and fault."""

    def __init__(self, subject: Subject) -> None:
        source = subject.source()
        self.graph = source.translate(subject.samples[0])
        self.cases = [Case(Sample(inputs, str(n)), source.run(inputs)) for n, inputs in enumerate(subject.samples)]
        self._error_models: dict[Precision, ErrorModel] = {}

    def outputs(self, backend: str, graph: Graph, precision: Precision) -> list[Tensors]:
        """Build `graph` on a backend, and run it on every sample."""
        shapes = {name: array.shape for name, array in self.cases[0].sample.inputs.items()}
        run = build(make_backend(parse_spec(backend)), graph, shapes, precision).run
        return [run(case.sample.inputs) for case in self.cases]

    def check(self, outputs: list[Tensors], precision: Precision) -> Check:
        """Judge one set of outputs for each sample, as convcheck would."""
        if precision not in self._error_models:
            maker = EnvelopeMaker(registry.role("envelope"), with_precision(self.graph, precision).graph)
            self._error_models[precision] = ErrorModel(maker.make, Rules(), precision)
        judge = Judge(self._error_models[precision])
        for case, got in zip(self.cases, outputs, strict=True):
            judge.add_sample(case, got)
        judge.finish()
        return conclude(Check("case", "inconclusive"), judge, CheckContext())

    def alarms(self, outputs: list[Tensors], check: Check) -> list[str]:
        """Name the judges that fail these outputs. `check` is convcheck's result for them."""
        alarms = ["convcheck"] if check.status == "fail" else []
        for tolerance in TOLERANCES:
            if not self._allclose(outputs, tolerance):
                alarms.append(f"allclose {tolerance:g}")
        return alarms

    def _allclose(self, outputs: list[Tensors], tolerance: float) -> bool:
        for case, got in zip(self.cases, outputs, strict=True):
            for name, reference in case.reference.items():
                if not np.allclose(got[name], reference, rtol=tolerance, atol=tolerance):
                    return False
        return True

    def spread(self, name: str) -> float:
        """Compute each element's standard deviation over the samples, and return their root mean square."""
        references = np.stack([case.reference[name] for case in self.cases])
        return float(np.sqrt(references.var(0, np.float64).mean()))

    def effect(self, outputs: list[Tensors], correct: list[Tensors]) -> float:
        """Return the largest change of any element from `correct`, as a share of its output's spread."""
        shares = []
        for got, expected in zip(outputs, correct, strict=True):
            for name, array in expected.items():
                shares.append(float(np.abs(got[name] - array).max()) / self.spread(name))
        return max(shares)


@dataclass
class Table:
    """A Markdown table that counts, in each row, the cases and how many of them each judge failed."""

    title: str
    rows: dict[str, Counter[str]] = field(default_factory=dict)

    def add(self, row: str, columns: list[str]) -> None:
        """Count one case in `row`, under each of `columns`."""
        self.rows.setdefault(row, Counter()).update(["cases", *columns])

    def show(self, *extra_columns: str) -> None:
        columns = ("cases", *JUDGES, *extra_columns)
        print(f"\n| {self.title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for name, counts in self.rows.items():
            print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")


def healthy(name: str, study: Study) -> Iterator[tuple[Precision, str, Check, list[str]]]:
    """Check the correct model. Yield each precision and backend, with its check and the judges that failed it."""
    for precision in _PRECISIONS:
        if "quantized" in name and precision != "fp32":
            continue
        if name in _BEYOND_FLOAT16 and precision == "fp16":
            continue
        for backend in _BACKENDS:
            outputs = study.outputs(backend, study.graph, precision)
            check = study.check(outputs, precision)
            yield precision, backend, check, study.alarms(outputs, check)


def faulty(study: Study) -> Iterator[tuple[str, float, Check, list[str]]]:
    """Check mutants of the model. Yield each fault's kind and effect, with its check and the judges that failed it."""

    def evaluate(graph: Graph) -> list[Tensors]:
        run = evaluators.first().build(graph).run
        return [run(case.sample.inputs) for case in study.cases]

    correct = evaluate(study.graph)
    random = np.random.default_rng(0)
    for kind in [*MUTATIONS, "one output element"] * _MUTANTS_OF_EACH_KIND:
        if kind in MUTATIONS:
            graph = mutated(study.graph, MUTATIONS[kind], random)
            if graph is None:
                continue
            outputs = evaluate(graph)
        else:
            outputs = _with_one_wrong_element(study, correct, random)
        effect = study.effect(outputs, correct)
        if effect:
            check = study.check(outputs, "fp32")
            yield kind, effect, check, study.alarms(outputs, check)


def _with_one_wrong_element(study: Study, correct: list[Tensors], random: np.random.Generator) -> list[Tensors]:
    """Copy the outputs, and move one element of the first output of one sample."""
    outputs = [{name: array.copy() for name, array in sample.items()} for sample in correct]
    sample = outputs[random.integers(len(outputs))]
    name, array = next(iter(sample.items()))
    position = random.integers(array.size)
    array.flat[position] += study.spread(name) * 10 ** random.uniform(-4, -1.5)
    return outputs


def resolution(study: Study, precision: Precision) -> str:
    """Find the smallest error in one layer's weights that is caught. Format it with its effect on the output."""
    correct = [case.reference for case in study.cases]
    for share in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0):
        graph = mutated(study.graph, functools.partial(inexact_weights, share=share), np.random.default_rng(0))
        assert graph is not None
        check = study.check(study.outputs("torch", graph, precision), precision)
        if check.status == "fail":
            effect = study.effect(study.outputs("torch", graph, "fp32"), correct)
            return f"{100 * share:g}% ({100 * effect:.2g}%)"
    return "none"


def _count_false_alarms(name: str, study: Study, table: Table, verbose: bool) -> None:
    for precision, backend, check, alarms in healthy(name, study):
        if verbose:
            print(name, backend, precision, check.status, [(output.rule, output.z) for output in check.outputs])
        if check.status == "inconclusive":
            alarms.append("inconclusive")
        table.add(precision, alarms)


def _count_caught_faults(name: str, study: Study, table: Table, verbose: bool) -> None:
    for kind, effect, check, alarms in faulty(study):
        if verbose:
            print(name, kind, f"{effect:.2e}", check.status, [output.z for output in check.outputs])
        table.add("0.1% of the spread or more" if effect >= MUST_BE_CAUGHT else "smaller", alarms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["healthy", "faulty", "resolution"])
    parser.add_argument("--match", default="", help="only the models whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each case")
    arguments = parser.parse_args()
    false_alarms = Table("False alarms in")
    faults_caught = Table("Faults caught")
    resolution_rows = []
    models = (TRAINED | EDGE_CASES) if "healthy" in arguments.parts else TRAINED
    for name, make in models.items():
        if not re.search(arguments.match, name):
            continue
        study = Study(make())
        if "healthy" in arguments.parts:
            _count_false_alarms(name, study, false_alarms, arguments.verbose)
        if "faulty" in arguments.parts and name in TRAINED:
            _count_caught_faults(name, study, faults_caught, arguments.verbose)
        if "resolution" in arguments.parts and name in TRAINED:
            cells = [resolution(study, precision) for precision in _PRECISIONS]
            resolution_rows.append(f"| {name} | {' | '.join(cells)} |")
    false_alarms.show("inconclusive")
    faults_caught.show()
    print(f"\n| Smallest caught | {' | '.join(_PRECISIONS)} |\n|---|{'--:|' * len(_PRECISIONS)}")
    for row in resolution_rows:
        print(row)


if __name__ == "__main__":
    main()
