"""A partitioned model as files: the host module, each region, and a manifest that ties them together."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import pydantic

from convcheck import evaluators, registry
from convcheck.errors import UsageError
from convcheck.files import inside, read_model, require_readable
from convcheck.graph import storage
from convcheck.graph.model import Graph, input_specs, name_of, output_specs
from convcheck.graph.partition import Partition
from convcheck.plugins import Accelerator, Host, RegionCall, Runner
from convcheck.tensors import TensorSpec

MANIFEST, REGIONS = "manifest.json", "regions"


class _Region(pydantic.BaseModel):
    graph: str
    engine: str | None
    nodes: list[str]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class _Manifest(pydantic.BaseModel):
    format: Literal["convcheck-bundle"] = "convcheck-bundle"
    version: Literal[1] = 1
    accelerator: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    regions: dict[str, _Region]
    on_the_host: Mapping[str, str]


def write_bundle(
    split: Partition,
    name: str,
    accelerator: Accelerator | None,
    host: Host,
    folder: Path,
    naming: Callable[[str], AbstractContextManager[None]],
) -> tuple[str, ...]:
    """Without `accelerator` the regions get no engines. Gives the host's notes."""
    (folder / REGIONS).mkdir()

    def region(name: str, part: Graph) -> _Region:
        storage.export(part, folder / (graph := f"{REGIONS}/{name}.onnx"))
        engine = f"{REGIONS}/{name}.engine"
        with naming(name):
            is_saved = accelerator is not None and accelerator.save_region(part, folder / engine)
        call = split.host.graph.node(name)
        specs = {spec.name: spec for spec in input_specs(part)}
        return _Region(
            graph=graph,
            engine=engine if is_saved else None,
            nodes=list(map(name_of, part.graph)),
            inputs=tuple(specs[name_of(value)] for value in call.inputs if value is not None),
            outputs=output_specs(part),
        )

    manifest = _Manifest(
        accelerator=name,
        inputs=input_specs(split.host),
        outputs=output_specs(split.host),
        regions={name: region(name, part) for name, part in split.regions.items()},
        on_the_host=split.declined,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n")
    return host.write_host(split.host, folder)


def load_bundle(folder: str | os.PathLike[str], *, simulate: bool = False) -> Runner:
    """What `convert` wrote for an accelerator, as a function from a dict of arrays to a dict of arrays.

    The folder holds a compiled library, so load only one that you trust. `simulate` runs the regions on the CPU.
    """
    require_readable(Path(folder, MANIFEST), "the manifest")
    name = read_model(Path(folder, MANIFEST), _Manifest).accelerator
    if not simulate and name not in registry.backend_names():
        raise UsageError(f"the accelerator '{name}' of {folder} is not installed. Install it, or pass simulate=True.")
    return open_bundle(Path(folder), None if simulate else registry.backend_class(name)())


def open_bundle(folder: Path, accelerator: Accelerator | None) -> Runner:
    manifest = read_model(folder / MANIFEST, _Manifest)
    if accelerator is not None:
        accelerator.require()

    def engine(region: _Region) -> Runner:
        if accelerator is not None and region.engine is not None:
            return accelerator.load_region(inside(folder, region.engine))
        part = storage.load(inside(folder, region.graph))
        return evaluators.build_plain(part).run if accelerator is None else accelerator.build_region(part)

    calls = {name: RegionCall(r.inputs, r.outputs, engine(r)) for name, r in manifest.regions.items()}
    host: Host = registry.role("host")()
    return host.load_host(folder, [s.name for s in manifest.inputs], [s.name for s in manifest.outputs], calls)
