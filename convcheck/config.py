"""convcheck.toml: tolerances for each output, gates, limits on accuracy, and how images are prepared."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from convcheck.errors import UsageError
from convcheck.files import read_text, require_readable

_S = TypeVar("_S", bound="_Section")


def _share(value: Any) -> Any:
    """Read `"1%"` as 0.01, and leave other values to pydantic."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def _items(value: Any) -> Any:
    """Make a list of a single item, or of a flag's `256x320` or `0.5,0.5,0.5`."""
    if isinstance(value, str):
        return re.split(r"\s*[,x×]\s*|\s+", value.strip())
    return value if isinstance(value, list | tuple) else [value]


Bound = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Size = Annotated[
    tuple[Annotated[int, Field(gt=0, le=16384)], ...], Field(min_length=1, max_length=2), BeforeValidator(_items)
]
Means = Annotated[tuple[pydantic.FiniteFloat, ...], Field(min_length=1), BeforeValidator(_items)]
Deviations = Annotated[
    tuple[Annotated[pydantic.FiniteFloat, Field(gt=0)], ...], Field(min_length=1), BeforeValidator(_items)
]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Bounds(_Section):
    atol: Bound | None = None
    rtol: Bound | None = None


class TaskLimits(_Section):
    output: str | None = None
    max_accuracy_drop: Share | None = None
    min_top1: Share | None = None
    min_top5: Share | None = None


class Images(_Section):
    preset: Literal["imagenet", "inception", "clip", "caffe", "unit", "raw"] | None = None
    resize: Size | None = None
    crop: Size | None = None
    mean: Means | None = None
    std: Deviations | None = None
    channels: Literal["rgb", "bgr", "grey", "gray"] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    labels: Path | None = None


class GateLimits(_Section):
    min_snr: Annotated[float, Field(allow_inf_nan=False, strict=True)] | None = None
    min_cosine: Annotated[float, Field(ge=-1, le=1, strict=True)] | None = None
    min_agreement: Share | None = None
    max_kl: Bound | None = None


class Config(GateLimits, Bounds):
    any_order: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    mask_by: str | None = None
    map: dict[str, str] = {}
    outputs: dict[str, Bounds] = {}
    targets: dict[str, dict[str, Any]] = {}
    """TVM targets, each under a name for the SPEC option `target=`."""
    task: TaskLimits = TaskLimits()
    images: Images = Images()


def read_config(path: Path) -> Config:
    is_empty = path.is_file() and path.stat().st_size == 0
    if not is_empty:  # An empty config is a valid one.
        require_readable(path, "config")
    text = read_text(path, "config")
    document = parse_toml(text, path)
    if isinstance(document.get("outputs"), dict):
        document["outputs"] = _flatten_outputs(document["outputs"])
    try:
        config = Config.model_validate(document)
    except pydantic.ValidationError as error:
        keys, problem = _first_problem(error)
        raise UsageError(f"{path}, line {line_of(keys, text)}: '{'.'.join(keys)}' {problem}.") from error
    if config.images.labels is None:
        return config
    images = override(config.images, {"labels": path.parent / config.images.labels})
    return config.model_copy(update={"images": images})


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse a config or suite file. A syntax error becomes a `UsageError` that names its line."""
    try:
        document = tomllib.loads(text)
        repr(document)  # tomllib reads dotted keys of any depth, which no later step could.
        return document
    except tomllib.TOMLDecodeError as error:
        problem = str(error)
        if "line" not in problem:  # tomllib names no line for an error at the end of the document.
            problem += f" (line {len(text.splitlines())})"
        raise UsageError(
            f"{path} is not valid TOML: {problem}. Write key = value, or start a comment with #."
        ) from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply. Write key = value.") from error


def override(section: _S, arguments: Mapping[str, Any]) -> _S:
    """Replace a section's values with the caller's arguments, where those are not None."""
    given = {key: value for key, value in arguments.items() if value is not None}
    try:
        return section.model_validate(section.model_dump(exclude_none=True) | given)
    except pydantic.ValidationError as error:
        keys, problem = _first_problem(error)
        flag = "preprocess" if keys[0] == "preset" else keys[0].replace("_", "-")
        raise UsageError(f"--{flag} {problem}.") from error


def _flatten_outputs(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Key each table by its output's dotted name. TOML reads `[outputs.aux.0]` as one table inside another."""
    flat: dict[str, Any] = {}
    for name, table in tables.items():
        if not isinstance(table, dict):  # Validation will refuse it.
            flat[prefix + name] = table
            continue
        nested = {key: value for key, value in table.items() if isinstance(value, dict)}
        settings = {key: value for key, value in table.items() if key not in nested}
        flat |= _flatten_outputs(nested, f"{prefix}{name}.")
        if settings or not nested:
            flat[prefix + name] = settings
    return flat


def _first_problem(error: pydantic.ValidationError) -> tuple[list[str], str]:
    """Describe the first validation error: the keys that lead to it, and what is wrong there."""
    first = error.errors()[0]
    keys = [part for part in first["loc"] if isinstance(part, str)]
    if first["type"] == "extra_forbidden":
        sections: dict[str, type[_Section]] = {"task": TaskLimits, "images": Images, "outputs": Bounds}
        known = sections.get(keys[0], Config).model_fields
        return keys, f"is not a setting. These are: {', '.join(known)}"
    example = ", as in 0.01 or 1%" if keys[-1] in (*TaskLimits.model_fields, "min_agreement") else ""
    return keys, f"cannot be {first['input']!r}. {first['msg'].replace('Input', 'It', 1)}{example}"


def line_of(keys: list[str], text: str, entry: int = 0) -> int:
    """Find the line number of a nested key in TOML text. `entry` counts the `[[tables]]` to skip first."""
    lines = text.splitlines()
    position = 0
    headers = [number for number, line in enumerate(lines) if line.lstrip().startswith("[[")]
    if entry and headers:
        position = headers[min(entry, len(headers) - 1)]
    for key in keys:
        word = re.compile(rf"(?<!\w){re.escape(key)}(?!\w)")
        for number in range(position, len(lines)):
            if word.search(lines[number].partition("#")[0]):
                position = number
                break
    return position + 1
