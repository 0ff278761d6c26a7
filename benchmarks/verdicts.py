"""False alarms and missed faults, for the envelope and for allclose on the same cases.

python benchmarks/verdicts.py [healthy] [faulty] [resolution] [--match REGEX] [--verbose]
"""

import argparse
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from mutations import MUTATIONS, inexact_int8_weights, inexact_weights, mutated
from studied import EDGE_CASES, TRAINED, Subject, in_int8
from study import Study

from convcheck import evaluators
from convcheck.graph.narrowing import Precision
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
_LIKELY = {"fp32": 3e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 0.03}
_SHARES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)


def study_of(subject: Subject) -> Study:
    source = subject.source()
    return Study(source.translate(subject.samples[0]), subject.samples, source.run)


def _alarms(study: Study, outputs: list[Tensors], check: Check) -> list[str]:
    """Name the judges that fail these outputs. `check` is convcheck's result for them."""
    alarms = ["convcheck"] if check.status == "fail" else []
    for tolerance in TOLERANCES:
        pairs = [(got[name], ours[name]) for got, ours in zip(outputs, study.references, strict=True) for name in ours]
        if not all(np.allclose(got, reference, rtol=tolerance, atol=tolerance) for got, reference in pairs):
            alarms.append(f"allclose {tolerance:g}")
    return alarms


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
            port = study.build(backend, study.graph, precision)
            outputs = list(map(port, study.samples))
            check = study.check(port, precision, outputs=outputs)
            yield precision, backend, check, _alarms(study, outputs, check)


def faulty(study: Study) -> Iterator[tuple[str, float, Check, list[str]]]:
    """Check mutants of the model. Yield each fault's kind and effect, with its check and the judges that failed it."""
    right_port = evaluators.first().build(study.graph).run
    correct = list(map(right_port, study.samples))
    random = np.random.default_rng(0)
    for kind in [*MUTATIONS, "one output element"] * _MUTANTS_OF_EACH_KIND:
        if kind in MUTATIONS:
            graph = mutated(study.graph, MUTATIONS[kind], random)
            if graph is None:
                continue
            port = evaluators.first().build(graph).run
            outputs = list(map(port, study.samples))
        else:
            port = right_port
            outputs = _with_one_wrong_element(study, correct, random)
        effect = study.effect(outputs, correct)
        if effect:
            check = study.check(port, "fp32", outputs=outputs)
            yield kind, effect, check, _alarms(study, outputs, check)


def _with_one_wrong_element(study: Study, correct: list[Tensors], random: np.random.Generator) -> list[Tensors]:
    """Copy the outputs, and move one element of the first output of one sample."""
    outputs = [{name: array.copy() for name, array in sample.items()} for sample in correct]
    sample = outputs[random.integers(len(outputs))]
    name, array = next(iter(sample.items()))
    position = random.integers(array.size)
    array.flat[position] += study.spread(name) * 10 ** random.uniform(-4, -1.5)
    return outputs


def resolution(
    study: Study, precision: Precision, mutation: Callable[..., bool], likely: float, with_graph: bool
) -> str:
    """Find the smallest error in one layer's weights from which on it is caught."""

    def is_caught(share: float) -> bool:
        graph = mutated(study.graph, functools.partial(mutation, share=share), np.random.default_rng(0))
        assert graph is not None
        port = study.build("torch", graph, precision)
        return study.check(port, precision, graph if with_graph else None).status == "fail"

    # A fault that is only just caught takes every noisy run, so the search starts near its likely end.
    position = _SHARES.index(likely)
    if is_caught(likely):
        while position and is_caught(_SHARES[position - 1]):
            position -= 1
        return f"{100 * _SHARES[position]:g}%"
    return next((f"{100 * share:g}%" for share in _SHARES[position + 1 :] if is_caught(share)), "none")


def _resolution_rows(name: str, study: Study) -> Iterator[str]:
    quantized = in_int8(study.graph, study.samples)
    int8_study = Study(quantized, study.samples, evaluators.first().build(quantized).run)
    for form, with_graph in (("graph", True), ("callable", False)):
        cells = [
            resolution(study, precision, inexact_weights, _LIKELY[precision], with_graph) for precision in _PRECISIONS
        ]
        cells.append(resolution(int8_study, "fp32", inexact_int8_weights, 0.03, with_graph))
        yield f"| {name}, {form} | {' | '.join(cells)} |"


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
    resolution_rows: list[str] = []
    models = (TRAINED | EDGE_CASES) if "healthy" in arguments.parts else TRAINED
    for name, make in models.items():
        if not re.search(arguments.match, name):
            continue
        study = study_of(make())
        if "healthy" in arguments.parts:
            _count_false_alarms(name, study, false_alarms, arguments.verbose)
        if "faulty" in arguments.parts and name in TRAINED:
            _count_caught_faults(name, study, faults_caught, arguments.verbose)
        if "resolution" in arguments.parts and name in TRAINED:
            resolution_rows += _resolution_rows(name, study)
    false_alarms.show("inconclusive")
    faults_caught.show()
    print(f"\n| Smallest caught | {' | '.join(_PRECISIONS)} | int8 |\n|---|{'--:|' * (len(_PRECISIONS) + 1)}")
    for row in resolution_rows:
        print(row)


if __name__ == "__main__":
    main()
