"""The help of a command, with its options under headings."""

from typing import Any

from typer.core import TyperCommand

from convcheck.cli.flags import ImageSteps
from convcheck.commands import options

_GROUPS: dict[str, tuple[type, ...]] = {
    "What to check": (options.Backends, options.Ports, options.Planning),
    "Samples": (options.DataSource, options.Sampling, options.Batching, options.Stepping, options.Calibrating),
    "Images": (ImageSteps,),
    "The verdict": (options.Tolerances,),
    "Locating": (options.Locating,),
    "Loading": (options.Loading, options.Permissions),
    "Running": (options.TimeLimit, options.Execution, options.Writing),
}
_HEADINGS = {name: heading for heading, groups in _GROUPS.items() for name in options.options_of(*groups)}
_HEADINGS |= {"labels": "Images", "preprocess": "Images", "help": "Running"}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", "Options", *_GROUPS)}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) is not None:
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else _HEADINGS.get(str(parameter.name), "Options")].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
