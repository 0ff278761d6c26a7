"""`inspect`: a model's inputs, outputs and operators, and what each backend lacks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from convcheck.commands import options
from convcheck.commands.options import Shared
from convcheck.errors import CheckStopped
from convcheck.graph.model import all_nodes, input_specs, output_specs, weight_bytes
from convcheck.run import registry
from convcheck.run.backends import make_backend
from convcheck.run.building import Survey
from convcheck.run.contenders import BackendContender
from convcheck.run.crew import Crew
from convcheck.run.feeding import choose_samples
from convcheck.run.offload import Offload
from convcheck.run.reference import Reference
from convcheck.run.sources import OpenSource
from convcheck.run.spec import Spec
from convcheck.run.translations import Translation, Translations
from convcheck.tensors import Tensors, TensorSpec, specs_of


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
    contenders = [_surveyor(spec) for spec in specs]
    with Crew(job.timeout) as crew:
        source = OpenSource(job.model, crew)
        translations = Translations(source, crew.scratch, job.cache)
        for contender in contenders:
            contender.start(crew)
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
            backends={contender.name: _survey(contender, first.inputs, translations) for contender in contenders},
            notes=(*description.notes, *dataset.notes, *(() if graph else (str(made),))),
        )


def _surveyor(spec: Spec) -> BackendContender:
    """An accelerator's table can be read without the accelerator."""
    if isinstance(make_backend(spec), Offload):
        spec = Spec(spec.text, spec.name, spec.options | {"simulate": True})
    return BackendContender(spec, make_backend(spec))


def _survey(contender: BackendContender, inputs: Tensors, translations: Translations) -> Survey:
    try:
        return contender.survey(inputs, translations)
    except CheckStopped as error:
        return Survey(lacks=(str(error),))
