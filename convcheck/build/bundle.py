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
from convcheck.graph.model import input_specs, name_of, output_specs
from convcheck.graph.partition import Partition
from convcheck.plugins import Accelerator, Host, RegionCall, Runner
from convcheck.tensors import TensorSpec

MANIFEST = "manifest.json"
REGIONS = "regions"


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
    accelerator_name: str,
    accelerator: Accelerator | None,
    host: Host,
    folder: Path,
    naming_region: Callable[[str], AbstractContextManager[None]],
) -> tuple[str, ...]:
    """Write a bundle, and return the host's notes. Without `accelerator` the regions get no engines.

    Each engine is built inside `naming_region(name)`, which can add that name to an error.
    """
    (folder / REGIONS).mkdir()
    regions = {}
    for name, region in split.regions.items():
        graph_file = f"{REGIONS}/{name}.onnx"
        engine_file = f"{REGIONS}/{name}.engine"
        storage.export(region, folder / graph_file)
        with naming_region(name):
            has_engine = accelerator is not None and accelerator.save_region(region, folder / engine_file)
        call = split.host.graph.node(name)
        inputs = {spec.name: spec for spec in input_specs(region)}
        regions[name] = _Region(
            graph=graph_file,
            engine=engine_file if has_engine else None,
            nodes=list(map(name_of, region.graph)),
            inputs=tuple(inputs[name_of(value)] for value in call.inputs if value is not None),
            outputs=output_specs(region),
        )
    manifest = _Manifest(
        accelerator=accelerator_name,
        inputs=input_specs(split.host),
        outputs=output_specs(split.host),
        regions=regions,
        on_the_host=split.declined,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n")
    return host.write_host(split.host, folder)


def load_bundle(folder: str | os.PathLike[str], *, simulate: bool = False) -> Runner:
    """Load what `convert` wrote for an accelerator, as a function from a dict of arrays to a dict of arrays.

    The folder holds a compiled library, so load only one that you trust. `simulate` runs the regions on the CPU.
    """
    require_readable(Path(folder, MANIFEST), "the manifest")
    if simulate:
        return open_bundle(Path(folder), None)
    name = read_model(Path(folder, MANIFEST), _Manifest).accelerator
    if name not in registry.backend_names():
        raise UsageError(f"the accelerator '{name}' of {folder} is not installed. Install it, or pass simulate=True.")
    return open_bundle(Path(folder), registry.backend_class(name)())


def open_bundle(folder: Path, accelerator: Accelerator | None) -> Runner:
    """Load a bundle with its regions on `accelerator`, or without one on the plain evaluator."""
    manifest = read_model(folder / MANIFEST, _Manifest)
    if accelerator is not None:
        accelerator.require()
    calls = {
        name: RegionCall(region.inputs, region.outputs, _load_region(folder, region, accelerator))
        for name, region in manifest.regions.items()
    }
    host: Host = registry.role("host")()
    inputs = [spec.name for spec in manifest.inputs]
    outputs = [spec.name for spec in manifest.outputs]
    return host.load_host(folder, inputs, outputs, calls)


def _load_region(folder: Path, region: _Region, accelerator: Accelerator | None) -> Runner:
    if accelerator is not None and region.engine is not None:
        return accelerator.load_region(inside(folder, region.engine))
    graph = storage.load(inside(folder, region.graph))
    return evaluators.build_plain(graph).run if accelerator is None else accelerator.build_region(graph)
