"""Locating the faults of a backend that imports the source's own export."""

from convcheck.build.client import BuilderClient
from convcheck.build.requests import BuildRequest
from convcheck.engine.backends import ImporterCandidate
from convcheck.errors import CheckStopped
from convcheck.locate import reproducers
from convcheck.locate.locator import Locator
from convcheck.locate.outcome import named_culprit
from convcheck.locate.runner import Finding
from convcheck.locate.search import Search
from convcheck.plugins import Step
from convcheck.sources.loaded import Excerpt
from convcheck.tensors import specs_of


class ImporterLocator(Locator[ImporterCandidate]):
    """The backend never sees the graph, so the source's framework cuts the parts and exports them."""

    def builder(self) -> BuilderClient:
        return self.candidate.builder

    def examine(self) -> None:
        if not self.subject.needs_search:
            return
        tried: dict[tuple[Step, ...], tuple[Excerpt, Finding]] = {}

        def fails(steps: tuple[Step, ...]) -> bool:
            excerpt = self._export(steps)
            if excerpt is None:
                return False
            self.runner.builds.append(len(steps))
            finding = self._probe(excerpt)
            tried[steps] = excerpt, finding
            return finding.status == self.subject.check.status

        search = Search(fails)
        try:
            for steps in search.culprits(self.model.source.steps(self.candidate.form, self.subject.sample.inputs)):
                self._blame(steps, *tried[steps])
        finally:
            self.outcome.suspects = [step.name for step in search.suspects]
        if not self.outcome.culprits:
            self.outcome.message = (
                "the fault did not recur when the model was exported in parts, so no operator is blamed"
            )

    def _export(self, steps: tuple[Step, ...]) -> Excerpt | None:
        """Export these steps alone. Return None if the source's framework cannot."""
        source = self.model.source
        names = [step.name for step in steps]
        try:
            return source.excerpt(
                self.candidate.form, self.subject.sample.inputs, names, self.runner.new_path(".export")
            )
        except CheckStopped:
            source.restart_if_dead()
            return None

    def _probe(self, excerpt: Excerpt) -> Finding:
        request = BuildRequest(excerpt.path, specs_of(excerpt.inputs), tuple(excerpt.expected))
        try:
            got, _ = self.runner.run(self.candidate.spec, request, excerpt.inputs)
        except CheckStopped as error:
            return Finding(error.status, str(error))
        return self.runner.judge(excerpt.graph, excerpt.inputs, excerpt.expected, got, self.candidate.precision)

    def _blame(self, steps: tuple[Step, ...], excerpt: Excerpt, finding: Finding) -> None:
        origins = [step.origin for step in steps]
        name = ", ".join(f"{step.origin.operator} '{step.name}'" for step in steps)
        if place := origins[-1].place:
            name += f" ({place})"
        ids = [step.name for step in steps]
        culprit = named_culprit(name, ids, [origin.operator for origin in origins], origins, "backend", finding)
        script = self.candidate.backend.reproducer()
        files = reproducers.of_excerpt(excerpt, finding, culprit.message, script) if script else {}
        self.outcome.culprits.append((culprit, files))
