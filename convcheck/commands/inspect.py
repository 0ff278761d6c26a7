"""`inspect`: a model's inputs, outputs and operators, and what each backend lacks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from convcheck import registry
from convcheck.build.backends import make_backend
from convcheck.build.builder import Survey
from convcheck.build.offload import Offload
from convcheck.build.spec import Spec
from convcheck.commands import options
from convcheck.commands.options import Shared
from convcheck.engine.candidates import BackendCandidate
from convcheck.errors import CheckStopped
from convcheck.graph.model import all_nodes, input_specs, output_specs, weight_bytes
from convcheck.sources.client import SourceClient
from convcheck.sources.reference import Reference
from convcheck.sources.samples import choose_samples
from convcheck.sources.translations import Translation, Translations
from convcheck.tensors import Tensors, TensorSpec, specs_of
from convcheck.workers.pool import WorkerPool


@dataclass(frozen=True)
class Inspection:
    model: str
    kind: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: dict[str, int]
    """The number of nodes of each, the commonest first. Empty if the model could not be translated."""
    weight_bytes: int
    backends: dict[str, Survey]
    notes: tuple[str, ...]


def inspect(
    model: Any, backends: str | Iterable[str] | None = None, *, data: Any = None, **shared: Unpack[Shared]
) -> Inspection:
    """Describe `model`, and ask `backends` (by default, all) what they lack."""
    job = options.job_of(model, data, shared, Shared)
    specs = options.specs_of_backends(registry.backend_names() if backends is None else backends)
    candidates = [_surveyor(spec) for spec in specs]
    with WorkerPool(job.timeout) as pool:
        source = SourceClient(job.model, pool)
        translations = Translations(source, pool.scratch, job.cache)
        for candidate in candidates:
            candidate.start(pool)
        description = source.load()
        first, dataset = choose_samples(job.feeding, source, translations)
        results = specs_of(Reference(source, first, dataset, {}).first)
        made = translations.graph_for(first.inputs)
        graph = made.graph if isinstance(made, Translation) else None
        declared = {spec.name: spec for spec in (output_specs(graph) if graph else ()) if spec.shape is not None}
        return Inspection(
            model=job.model.label,
            kind=description.kind,
            inputs=input_specs(graph) if graph else specs_of(first.inputs),
            outputs=tuple(declared.get(spec.name, spec) for spec in results),
            operators=dict(Counter(node.op_type for node in (all_nodes(graph) if graph else ())).most_common()),
            weight_bytes=weight_bytes(graph) if graph else 0,
            backends={candidate.name: _survey(candidate, first.inputs, translations) for candidate in candidates},
            notes=(*description.notes, *dataset.notes, *(() if graph else (str(made),))),
        )


def _surveyor(spec: Spec) -> BackendCandidate:
    """An accelerator's table can be read without the accelerator."""
    if isinstance(make_backend(spec), Offload):
        spec = Spec(spec.text, spec.name, spec.options | {"simulate": True})
    return BackendCandidate(spec, make_backend(spec))


def _survey(candidate: BackendCandidate, inputs: Tensors, translations: Translations) -> Survey:
    try:
        return candidate.survey(inputs, translations)
    except CheckStopped as error:
        return Survey(lacks=(str(error),))
