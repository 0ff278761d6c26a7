"""`inspect`: list a model's inputs, outputs and operators, and what each backend lacks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from convcheck import registry
from convcheck.build.requests import Survey
from convcheck.commands.job import make_job, unique_specs
from convcheck.commands.options import Shared
from convcheck.engine.backends import BackendCandidate, make_candidate
from convcheck.errors import CheckStopped, Unsupported
from convcheck.graph.model import all_nodes, input_specs, output_specs, weight_bytes
from convcheck.sources.opening import OpenModel, open_model
from convcheck.tensors import TensorSpec, specs_of
from convcheck.workers.pool import WorkerPool


@dataclass(frozen=True)
class Inspection:
    model: str
    kind: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: dict[str, int]
    """The number of nodes of each operator, the commonest first. Empty if the model could not be translated."""
    weight_bytes: int
    backends: dict[str, Survey]
    notes: tuple[str, ...]


def inspect(
    model: Any, backends: str | Iterable[str] | None = None, *, data: Any = None, **shared: Unpack[Shared]
) -> Inspection:
    """Describe `model`, and ask `backends` (by default, all) what they lack."""
    job = make_job(model, data, shared, Shared)
    specs = unique_specs(registry.backend_names() if backends is None else backends)
    candidates = [make_candidate(spec).for_survey() for spec in specs]
    with WorkerPool(job.timeout) as pool:
        for candidate in candidates:
            candidate.start(pool)
        opened = open_model(pool, job.request)
        return _describe(opened, {candidate.name: _survey(candidate, opened) for candidate in candidates})


def _survey(candidate: BackendCandidate, model: OpenModel) -> Survey:
    try:
        return candidate.survey(model.pool, model.translations, model.first.inputs)
    except CheckStopped as error:
        return Survey(lacks=(str(error),))


def _describe(model: OpenModel, surveys: dict[str, Survey]) -> Inspection:
    """Take the shapes from the graph, which may leave some axes free, or else from the first sample."""
    label = model.source.label
    description = model.source.description
    notes = (*description.notes, *model.dataset.notes)
    outputs = specs_of(model.reference.first)
    try:
        graph = model.translations.graph_for(model.first.inputs).graph
    except Unsupported as error:
        inputs = specs_of(model.first.inputs)
        return Inspection(label, description.kind, inputs, outputs, {}, 0, surveys, (*notes, str(error)))
    declared = {spec.name: spec for spec in output_specs(graph) if spec.shape is not None}
    outputs = tuple(declared.get(spec.name, spec) for spec in outputs)
    operators = dict(Counter(node.op_type for node in all_nodes(graph)).most_common())
    return Inspection(
        label, description.kind, input_specs(graph), outputs, operators, weight_bytes(graph), surveys, notes
    )
