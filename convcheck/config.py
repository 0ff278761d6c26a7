"""convcheck.toml: tolerances for each output, limits on accuracy, and how images are prepared."""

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
    """`0.01` or `"1%"`."""
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def _items(value: Any) -> Any:
    """A list, one item, or a flag's `256x320` or `0.5,0.5,0.5`."""
    if isinstance(value, str):
        return re.split(r"\s*[,x×]\s*|\s+", value.strip())
    return value if isinstance(value, list | tuple) else [value]


Bound = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Size = Annotated[
    tuple[Annotated[int, Field(gt=0, le=16384)], ...], Field(min_length=1, max_length=2), BeforeValidator(_items)
]
Means = Annotated[tuple[pydantic.FiniteFloat, ...], Field(min_length=1), BeforeValidator(_items)]
Spreads = Annotated[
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
    std: Spreads | None = None
    channels: Literal["rgb", "bgr", "grey", "gray"] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    labels: Path | None = None


class Config(Bounds):
    any_order: tuple[str, ...] = ()
    map: dict[str, str] = {}
    outputs: dict[str, Bounds] = {}
    targets: dict[str, dict[str, Any]] = {}
    """TVM targets, under the names that `target=` can then take."""
    task: TaskLimits = TaskLimits()
    images: Images = Images()


def read_config(path: Path) -> Config:
    if not (path.is_file() and not path.stat().st_size):  # An empty config is a valid one.
        require_readable(path, "config")
    text = read_text(path, "config")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = f" (line {len(text.splitlines())})" * ("line" not in str(error))
        raise UsageError(
            f"{path} is not valid TOML: {error}{place}. Write key = value, or start a remark with #."
        ) from error
    if isinstance(document.get("outputs"), dict):
        document["outputs"] = _by_output(document["outputs"])
    try:
        config = Config.model_validate(document)
    except pydantic.ValidationError as error:
        keys, rule = _first_fault(error)
        raise UsageError(f"{path}, line {line_of(keys, text)}: '{'.'.join(keys)}' {rule}.") from error
    labels = config.images.labels
    return config.model_copy(update={"images": override(config.images, {"labels": labels and path.parent / labels})})


def override(section: _S, flags: Mapping[str, Any]) -> _S:
    """The section with what the command line or the caller gave in the place of its own values."""
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        return section.model_validate(section.model_dump(exclude_none=True) | given)
    except pydantic.ValidationError as error:
        keys, rule = _first_fault(error)
        flag = "preprocess" if keys[0] == "preset" else keys[0].replace("_", "-")
        raise UsageError(f"--{flag} {rule}.") from error


def _by_output(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `[outputs.aux.0]` as one table inside another."""
    flat: dict[str, Any] = {}
    for name, table in tables.items():
        inner = (
            {key: value for key, value in table.items() if isinstance(value, dict)} if isinstance(table, dict) else {}
        )
        flat |= _by_output(inner, f"{prefix}{name}.")
        if not inner or len(inner) < len(table):
            flat[prefix + name] = {key: value for key, value in table.items() if key not in inner} if inner else table
    return flat


def _first_fault(error: pydantic.ValidationError) -> tuple[list[str], str]:
    fault = error.errors()[0]
    keys = [part for part in fault["loc"] if isinstance(part, str)]
    if fault["type"] == "extra_forbidden":
        section: type[_Section] = {"task": TaskLimits, "images": Images, "outputs": Bounds}.get(keys[0], Config)  # type: ignore[assignment]
        return keys, f"is not a setting. These are: {', '.join(section.model_fields)}"
    hint = ", as in 0.01 or 1%" if keys[-1] in TaskLimits.model_fields else ""
    return keys, f"cannot be {fault['input']!r}. {fault['msg'].replace('Input', 'It', 1)}{hint}"


def line_of(keys: list[str], text: str, skipped: int = 0) -> int:
    """Each key is looked for from the line of the one before it, after `skipped` tables of an array."""
    lines = text.splitlines()
    at = (
        [n for n, line in enumerate(lines) if line.lstrip().startswith("[[")][: skipped + 1][-1]
        if skipped and "[[" in text
        else 0
    )
    for key in keys:
        found = (
            n for n in range(at, len(lines)) if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", lines[n].partition("#")[0])
        )
        at = next(found, at)
    return at + 1
