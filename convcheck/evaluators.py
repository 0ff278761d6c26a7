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
    """Get the backend in the role `evaluator`."""
    evaluator: Backend = registry.role("evaluator")()
    return evaluator


def build_second(graph: Graph) -> tuple[str, Build]:
    """Build a graph on the backend in the role `second-evaluator`. Return that backend's name too."""
    evaluator: Backend = registry.role("second-evaluator")()
    return registry.backend_in_role("second-evaluator"), evaluator.build(lower(graph, evaluator.lacks).whole())


def build_plain(graph: Graph) -> Build:
    """Build a graph on the first evaluator, or on the second if the first refuses it."""
    try:
        return first().build(graph)
    except Unsupported as refusal:
        try:
            name, build = build_second(graph)
        except Unsupported as error:
            raise Unsupported(f"{refusal}; {error}") from error
        return Build(build.run, (f"evaluated by the {name} backend, because {refusal}",))


def evaluate_constants(graph: Graph) -> Tensors:
    """Run a graph that has no inputs, for constant folding."""
    try:
        return build_plain(graph).run({})
    except Exception as error:  # The node then stays unfolded, and the backend reports the error.
        raise Unsupported(str(error)) from error


@dataclass(frozen=True)
class PlainEvaluation(Backend):
    """The backend of the `graph` check, which tests only the translation and the passes that all backends share."""

    needs_fixed_shapes: ClassVar[bool] = True

    def require(self) -> None:
        first().require()

    def build(self, graph: Graph) -> Build:
        build = build_plain(graph)
        return Build(build.run, (*notes_of(graph), *build.notes))
