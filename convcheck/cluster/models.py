"""A suite's models on the cluster, each as one task."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from convcheck.cluster.joining import MOST_RETRIES, joined
from convcheck.cluster.transfer import ShippedFiles
from convcheck.errors import brief
from convcheck.results import Entry, Report

_Attempt = Callable[[dict[str, Any]], Report | str]


def run_models(
    address: str, jobs: Mapping[Entry, tuple[dict[str, Any], Sequence[Path]]], attempt: _Attempt
) -> Iterator[tuple[Entry, Report | str]]:
    """`jobs` has the arguments of each, and the files that they name. A comparison keeps a whole node busy."""
    with joined(address) as ray:
        cores = min(
            (node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")),
            default=1,
        )
        task = ray.remote(num_cpus=cores, max_retries=MOST_RETRIES)(_on_a_node)
        waiting, running = list(jobs), dict[Any, Entry]()
        while waiting or running:
            while waiting and len(running) * cores <= ray.cluster_resources().get("CPU", 0):
                arguments, paths = jobs[entry := waiting.pop(0)]
                running[task.remote(arguments, list(paths), ShippedFiles.of(ray, paths), attempt)] = entry
            (done,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = f"the cluster could not run it: {brief(error)}"
            yield running.pop(done), outcome


def _on_a_node(arguments: dict[str, Any], paths: list[Path], parcel: ShippedFiles, attempt: _Attempt) -> Report | str:
    """The report speaks of the user's paths, not of the copies."""
    import ray

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        is_named = isinstance(value, str) and any(value.lstrip('"').startswith(str(path)) for path in paths)
        return value.replace("/", f"{root}/", 1) if is_named else value

    with tempfile.TemporaryDirectory(prefix="convcheck-") as root:
        parcel.unpack(ray, Path(root))
        outcome = attempt({key: moved(value) for key, value in arguments.items()})
    if isinstance(outcome, str):
        return outcome.replace(root, "")
    text = json.dumps(dataclasses.asdict(dataclasses.replace(outcome, files={})))
    report: Report = pydantic.TypeAdapter(Report).validate_python(json.loads(text.replace(root, "")))
    return dataclasses.replace(
        report,
        files={n: data.replace(root.encode(), b"") if n.endswith(".py") else data for n, data in outcome.files.items()},
    )
