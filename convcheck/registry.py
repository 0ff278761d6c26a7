"""Finding plug-ins. Ours are found through entry points, exactly as a third party's are."""

import functools
import importlib.util
import platform
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from convcheck.errors import ConvcheckError

_CORE_LIBRARIES = ("convcheck", "numpy", "onnx", "onnx-ir", "onnxruntime", "torch")


def backend_names() -> list[str]:
    return sorted(_group("backends").names)


def backend_class(name: str) -> Any:
    return _load("backends", name)


def frontend_classes() -> list[Any]:
    return [entry.load() for entry in sorted(_group("frontends"), key=lambda entry: entry.name)]


def own_frontend_modules() -> list[str]:
    """These import no framework."""
    return [entry.module for entry in _group("frontends") if entry.module.startswith("convcheck.")]


def role(name: str) -> Any:
    """Load what does a job for the core: `evaluator`, `second-evaluator`, `envelope`, `host` or `torch-data`."""
    return _load("roles", name)


def module_in_role(name: str) -> str:
    return _group("roles")[name].module


def backend_in_role(name: str) -> str:
    """Find the name of the backend whose package fills a role."""
    module = module_in_role(name)
    return next((entry.name for entry in _group("backends") if entry.module == module), module)


def plug_in_files() -> set[Path]:
    """List the Python files and native libraries of each frontend, backend and role, without importing any."""
    files: set[Path] = set()
    for entry in (*_group("frontends"), *_group("backends"), *_group("roles")):
        # A third party's plug-in may use all of its package. Ours use only their own folder and the core.
        parts = entry.module.split(".")
        found = importlib.util.find_spec(".".join(parts[:3] if parts[0] == "convcheck" else parts[:1]))
        for folder in (found and found.submodule_search_locations) or ():
            files.update(Path(folder).rglob("*.py"), Path(folder).rglob("*.so"))
        if found and found.has_location and found.origin:
            files.add(Path(found.origin))
    return files


def renderer(name: str) -> Callable[[Any], str]:
    render: Callable[[Any], str] = _load("reports", name)
    return render


def versions(distributions: Iterable[str]) -> dict[str, str]:
    """Look up the versions of those distributions that are installed."""
    found: dict[str, str] = {}
    for name in distributions:
        for distribution in metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def run_versions(distributions: Iterable[str]) -> dict[str, str]:
    """Look up the versions of Python, of the libraries that every run uses, and of `distributions`."""
    return {"python": platform.python_version(), **versions([*_CORE_LIBRARIES, *distributions])}


def _load(group: str, name: str) -> Any:
    if name not in _group(group).names:
        raise ConvcheckError(f"the entry point convcheck.{group}:{name} is missing. Install convcheck again.")
    return _group(group)[name].load()


def _group(name: str) -> metadata.EntryPoints:
    stamps = tuple(stamp for entry in sys.path for stamp in _installed(Path(entry).absolute(), _change_time(entry)))
    return _entry_points(stamps).select(group=f"convcheck.{name}")


@functools.lru_cache(64)
def _installed(folder: Path, _changed: int) -> list[tuple[Path, int]]:
    """List the distributions in a folder, with their times. Installing one changes the time of the folder."""
    return [(path, _change_time(path)) for path in sorted(folder.glob("*-info"))]


@functools.lru_cache(1)
def _entry_points(_stamps: object) -> metadata.EntryPoints:
    """Reading them from every distribution takes longer than checking a small model."""
    groups = ("frontends", "backends", "roles", "reports")
    every = metadata.entry_points()
    return metadata.EntryPoints(entry for group in groups for entry in every.select(group=f"convcheck.{group}"))


def _change_time(folder: str | Path) -> int:
    try:
        return Path(folder).stat().st_mtime_ns
    except OSError:
        return 0
