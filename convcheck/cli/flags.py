"""Turning the declared options into typer's parameters, and what typer parsed into the library's arguments."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from convcheck.commands.options import Option, flag_of, options_of
from convcheck.defaults import CONFIG
from convcheck.errors import UsageError


class ImageSteps(TypedDict, total=False):
    """These are flags only. The library takes them as keys of its argument `preprocess`."""

    resize: Annotated[str, Option(str, "N|HxW", "The shorter side, or the exact size.")]
    crop: Annotated[str, Option(str, "N|HxW", "The central part to keep.")]
    mean: Annotated[str, Option(str, "X,…", "Subtracted from each channel.")]
    std: Annotated[str, Option(str, "X,…", "Each channel is then divided by this.")]
    channels: Annotated[str, Option(str, "ORDER", "rgb, bgr or grey.")]
    layout: Annotated[str, Option(str, "ORDER", "nchw or nhwc.")]


def parameter_for(name: str, option: Option) -> inspect.Parameter:
    """Make the parameter from which typer builds an option's flag."""
    names = flag_of(name, option)
    if option.type is bool and option.default is None:
        names += f"/--no-{name}"
    flag = typer.Option(names, show_default=option.type is not bool, metavar=option.metavar, help=option.help)
    parsed_type = option.type | None if option.default is None else option.type
    default = False if option.default is True else option.default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[parsed_type, flag]
    )


def as_arguments(parsed: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Convert what typer has parsed into the keyword arguments of the library's function."""
    arguments = dict(parsed)
    for name, option in options.items():
        if option.default is True:  # Its flag is --no-NAME.
            arguments[name] = not parsed[name]
    if "preprocess" in options:
        steps = {name: arguments.pop(name) for name in options_of(ImageSteps)}
        arguments["preprocess"] = {"preset": parsed["preprocess"], **steps}
    if "map" in options:
        arguments["map"] = _name_map(parsed["map"] or [])
    if "config" in options and parsed["config"] is None and Path(CONFIG).is_file():
        arguments["config"] = CONFIG
    return arguments


def _name_map(values: list[str]) -> dict[str, str]:
    name_map = {}
    for value in values:
        for pair in value.split(","):
            source_name, _, port_name = pair.partition("=")
            if not source_name or not port_name:
                raise UsageError(f"--map '{pair}' is not a pair. Write SOURCE_NAME=PORT_NAME.")
            name_map[source_name] = port_name
    return name_map
