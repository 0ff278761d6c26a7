"""Locating the faults of a backend that reads the source's own export. The parts are cut in that form, too."""

from convcheck.build.backends import make_backend
from convcheck.build.builder import BuildRequest
from convcheck.build.spec import Spec
from convcheck.errors import CheckStopped, Status
from convcheck.locate import reproducers
from convcheck.locate.outcome import Outcome, named_culprit
from convcheck.locate.runner import Finding, SubgraphRunner
from convcheck.locate.search import Search
from convcheck.plugins import Step
from convcheck.sources.client import SourceClient
from convcheck.sources.loaded import Excerpt
from convcheck.tensors import Tensors, specs_of


def locate_in_importer(
    lab: SubgraphRunner, spec: Spec, source: SourceClient, inputs: Tensors, symptom: Status, outcome: Outcome
) -> None:
    backend = make_backend(spec)
    form, tried = str(backend.source_form), dict[tuple[Step, ...], tuple[Excerpt, Finding]]()

    def fails(steps: tuple[Step, ...]) -> bool:
        try:
            excerpt = source.excerpt(form, inputs, [step.name for step in steps], lab.path(".export"))
        except CheckStopped:  # The source's framework cannot export these alone.
            source.revive()
            return False
        lab.builds.append(len(steps))
        try:
            got, _ = lab.run(
                spec, BuildRequest(excerpt.path, specs_of(excerpt.inputs), tuple(excerpt.expected)), excerpt.inputs
            )
            finding = lab.judge(excerpt.graph, excerpt.inputs, excerpt.expected, got, spec)
        except CheckStopped as error:
            finding = Finding(error.status, str(error))
        tried[steps] = excerpt, finding
        return finding.status == symptom

    search = Search(fails)
    try:
        for steps in search.culprits(source.steps(form, inputs)):
            (excerpt, finding), origins = tried[steps], [step.origin for step in steps]
            place = origins[-1].place
            name = ", ".join(f"{step.origin.operator} '{step.name}'" for step in steps) + f" ({place})" * bool(place)
            ids, kinds = [step.name for step in steps], [origin.operator for origin in origins]
            culprit, runner = named_culprit(name, ids, kinds, origins, "backend", finding), backend.reproducer()
            files = (
                reproducers.of_code(excerpt.code, excerpt.inputs, excerpt.expected, finding, culprit.message, runner)
                if runner
                else {}
            )
            outcome.culprits.append((culprit, files))
    finally:
        outcome.suspects = [step.name for step in search.suspects]
    if not outcome.culprits:
        outcome.message = "it did not happen again when the model was exported in parts, so no operator is blamed"
