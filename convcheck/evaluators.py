"""Plain evaluation of a graph, by whichever plug-ins fill the two evaluator roles."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from convcheck import registry
from convcheck.errors import Unsupported
from convcheck.graph.lower import lower
from convcheck.graph.model import Graph, notes_of
from convcheck.plugins import Backend, Build
from convcheck.tensors import Tensors


@functools.cache
def first() -> Backend:
    evaluator: Backend = registry.role("evaluator")()
    return evaluator


def build_second(graph: Graph) -> tuple[str, Build]:
    """Also gives the name of the backend that built it."""
    evaluator: Backend = registry.role("second-evaluator")()
    return registry.backend_in_role("second-evaluator"), evaluator.build(lower(graph, evaluator.lacks).whole())


def build_plain(graph: Graph) -> Build:
    try:
        return first().build(graph)
    except Unsupported as refusal:
        try:
            name, build = build_second(graph)
        except Unsupported as error:
            raise Unsupported(f"{refusal}; {error}") from error
        return Build(build.run, (f"evaluated by the {name} backend, because {refusal}",))


def evaluate_constants(graph: Graph) -> Tensors:
    try:
        return build_plain(graph).run({})
    except Exception as error:  # Whoever builds the unfolded node will report it.
        raise Unsupported(str(error)) from error


@dataclass(frozen=True)
class PlainEvaluation(Backend):
    """The `graph` check: the translation and the passes that all backends inherit, and nothing else."""

    needs_fixed_shapes: ClassVar[bool] = True

    def require(self) -> None:
        first().require()

    def build(self, graph: Graph) -> Build:
        build = build_plain(graph)
        return Build(build.run, (*notes_of(graph), *build.notes))
