"""`suite`: many models from one TOML file, into one index page."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from convcheck import registry
from convcheck.build.spec import parse_specs
from convcheck.cache import digest_of_files, key_of
from convcheck.cluster.models import run_models
from convcheck.cluster.transfer import companions
from convcheck.codegen.spelling import Names
from convcheck.commands.compare import compare
from convcheck.commands.options import Location
from convcheck.config import line_of
from convcheck.defaults import OUT
from convcheck.engine.loop import Progress
from convcheck.errors import CheckStopped, UsageError, brief, listing, suggestion
from convcheck.files import make_folder, read_text, require_readable, save_files
from convcheck.results import Entry, Report, Suite
from convcheck.stored import read_report
from convcheck.user_code import split_reference

_DONE = "suite-entry.json"
_PATHS = ("model", "data", "weights", "labels", "expected", "config", "plan", "against")


class _Settings(pydantic.BaseModel):
    """Each is the argument of `compare` of the same name."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    name: str | None = None
    model: str | None = None
    data: str | None = None
    backends: str | list[str] | None = None
    against: str | list[str] | None = None
    inputs: str | list[str] | None = None
    outputs: str | list[str] | None = None
    any_order: str | list[str] | None = None
    map: dict[str, str] | None = None
    preprocess: str | dict[str, Any] | None = None
    max_accuracy_drop: float | str | None = None
    samples: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    atol: float | None = None
    rtol: float | None = None
    timeout: float | None = None
    locate_time: float | None = None
    locate: bool | None = None
    layers: bool | None = None
    training: bool | None = None
    precision: str | None = None
    signature: str | None = None
    weights: str | None = None
    labels: str | None = None
    expected: str | None = None
    config: str | None = None
    plan: str | None = None


class _File(_Settings):
    models: list[_Settings] = pydantic.Field(min_length=1)


def suite(
    path: Location,
    *,
    out: Location = OUT,
    resume: bool = False,
    cluster: str | None = None,
    trust_code: bool = False,
    cache: bool = True,
    progress: Progress | None = None,
) -> Suite:
    """Each model's report goes into a folder of its own in `out`. A model that cannot be checked stops no other."""
    tell, folder, stems = progress or (lambda _: None), make_folder(Path(out)), Names()
    jobs = {}
    for arguments in _read(Path(path)):
        name = arguments.pop("name")
        jobs[Entry(name, stems.fresh(name.lower()))] = arguments | {"trust_code": trust_code, "cache": cache}
    stamps = {entry: _stamp(arguments) for entry, arguments in jobs.items()}
    done = {entry: report for entry in jobs if resume and (report := _finished(folder / entry.folder, stamps[entry]))}
    entries = {entry: dataclasses.replace(entry, report=done.get(entry)) for entry in jobs}
    left = {entry: arguments for entry, arguments in jobs.items() if entry not in done}

    def save() -> Suite:
        result = Suite(str(path), tuple(entries.values()))
        pages = {
            name: registry.renderer(kind)(result)
            for name, kind in (("index.html", "html-index"), ("junit.xml", "junit"))
        }
        save_files(folder, pages | {"suite.json": result.to_json()})
        return result

    save()
    for entry in left:
        (folder / entry.folder / _DONE).unlink(missing_ok=True)
    for entry, outcome in _on_cluster(cluster, left, tell) if cluster else _here(left, folder, resume, tell):
        if isinstance(outcome, str):
            entries[entry] = dataclasses.replace(entry, error=outcome)
        else:
            outcome.save(folder / entry.folder)
            save_files(folder / entry.folder, {_DONE: json.dumps(stamps[entry])})
            entries[entry] = dataclasses.replace(entry, report=outcome)
        save()
    return save()


def attempt(arguments: dict[str, Any]) -> Report | str:
    """The report, or why there is none."""
    try:
        return compare(**arguments)
    except (UsageError, CheckStopped) as error:
        return str(error)
    except Exception as error:
        return f"a fault in convcheck itself: {brief(error)}"


def _here(
    jobs: dict[Entry, dict[str, Any]], out: Path, resume: bool, tell: Progress
) -> Iterator[tuple[Entry, Report | str]]:
    for number, (entry, arguments) in enumerate(jobs.items(), start=1):
        tell(f"checking {entry.name}, {number} of {len(jobs)}")
        outcome = attempt(arguments | {"out": out / entry.folder, "resume": resume})
        if isinstance(outcome, str) and "without --resume" in outcome:  # Its settings have changed since.
            outcome = attempt(arguments | {"out": out / entry.folder})
        yield entry, outcome


def _on_cluster(
    address: str, jobs: dict[Entry, dict[str, Any]], tell: Progress
) -> Iterator[tuple[Entry, Report | str]]:
    tell(f"checking {len(jobs)} models on the cluster")
    return run_models(
        address, {entry: (arguments, list(_named_files(arguments))) for entry, arguments in jobs.items()}, attempt
    )


def _read(path: Path) -> Iterator[dict[str, Any]]:
    """Each model's arguments, with the file's own settings where it has none, and paths that hold from anywhere."""
    require_readable(path, "suite")
    text = read_text(path, "suite")
    try:
        file = _File.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}{f' (line {len(text.splitlines())})' * ('line' not in str(error))}."
        ) from error
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        keys = [part for part in fault["loc"] if part in _File.model_fields or fault["type"] == "extra_forbidden"]
        key, number = (
            str(keys[-1]),
            next((part for part in fault["loc"] if isinstance(part, int)), 0) if fault["loc"][0] == "models" else 0,
        )
        known = f"{suggestion(key, _File.model_fields)} These are: {listing(_Settings.model_fields, 30)}"
        rule = {
            "extra_forbidden": f"is not a setting.{known}",
            "missing": "is missing. Begin each model with [[models]]",
        }.get(fault["type"], f"cannot be {fault['input']!r}. {fault['msg']}")
        line = line_of([str(part) for part in keys if isinstance(part, str)], text, skipped=number)
        raise UsageError(f"{path}, line {line}: '{key}' {rule}.") from error
    for number, own in enumerate(file.models):
        arguments = file.model_dump(exclude={"models", "name"}, exclude_none=True) | own.model_dump(exclude_none=True)
        if "model" not in arguments:
            raise UsageError(
                f'{path}, line {line_of(["models"], text, skipped=number)}: this entry needs model = "PATH".'
            )
        arguments.setdefault("name", arguments["model"])
        for key in arguments.keys() & set(_PATHS):
            given = arguments[key]
            arguments[key] = (
                _anchored(given, path) if isinstance(given, str) else [_anchored(item, path) for item in given]
            )
        if given := arguments.get("backends"):
            specs = (spec for item in _as_list(given) for spec in parse_specs(item))
            arguments["backends"] = [spec.absolute(path.parent) for spec in specs]
        yield arguments


def _as_list(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def _anchored(text: str, suite_file: Path) -> str:
    is_named = re.match(r"\w+:", text) and not (suite_file.parent / text).exists()  # as in torchvision:NAME
    return text if is_named else str((suite_file.parent / Path(text).expanduser()).absolute())


def _named_files(arguments: dict[str, Any]) -> Iterator[Path]:
    texts = [text for key in _PATHS for text in _as_list(arguments.get(key, []))]
    for text in [*texts, *(spec.name for item in arguments.get("backends", ()) for spec in parse_specs(item))]:
        path = reference[0] if (reference := split_reference(text)) else Path(text)
        if path.is_absolute() and path.exists():
            yield path


def _stamp(arguments: dict[str, Any]) -> str:
    try:
        files = [file for path in _named_files(arguments) for file in (path, *companions(path))]
        return key_of(sorted(arguments.items()), digest_of_files(files))
    except OSError:
        return ""


def _finished(folder: Path, stamp: str) -> Report | None:
    """Not one with a check that crashed, which may well run this time."""
    try:
        report = read_report(folder) if stamp and json.loads((folder / _DONE).read_text()) == stamp else None
    except (OSError, ValueError):
        return None
    return report if report and all(check.status != "crashed" for check in report.checks) else None
