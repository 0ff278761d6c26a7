"""Each option is declared once, and reaches the command line, the library, suite files and the manual from there."""

import inspect
import re
import typing
from pathlib import Path

import pytest
import typer

import convcheck
from convcheck.cli.app import app
from convcheck.commands import options
from convcheck.commands.suite_file import read_suite

COMMANDS = typer.main.get_command(app).commands
MANUAL = "\n".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
REQUIRED = {
    "bench": ["m"],
    "compare": ["m"],
    "conformance": ["--backend", "b"],
    "doctor": [],
    "inspect": ["m"],
    "record": ["m"],
    "repair": ["m", "--backend", "b"],
    "suite": ["s"],
    "tune": ["m", "--trials", "1"],
}


class Called(BaseException):
    """Carries the keyword arguments of a call out through the command line's error handling."""


def arguments_from(cli, monkeypatch, command, *flags):
    def function(*_, **arguments):
        raise Called(arguments)

    monkeypatch.setattr(convcheck, command, function, raising=False)
    with pytest.raises(Called) as call:
        cli(command, *REQUIRED[command], *flags)
    return call.value.args[0]


def keywords_of(function):
    names = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            names |= typing.get_args(parameter.annotation)[0].__annotations__.keys()
        else:
            names.add(parameter.name)
    return names


@pytest.mark.parametrize("command", REQUIRED)
def test_a_command_passes_only_arguments_that_its_function_takes(cli, monkeypatch, command):
    accepted = keywords_of(getattr(convcheck, command))
    assert set(arguments_from(cli, monkeypatch, command)) <= accepted


def test_compare_has_a_flag_for_every_argument_and_the_same_defaults(cli, monkeypatch):
    accepted = keywords_of(convcheck.compare)
    arguments = arguments_from(cli, monkeypatch, "compare")
    assert set(arguments) == accepted - {"model"}
    for name, option in options.options_of(options.Judging).items():
        assert name == "preprocess" or arguments[name] == option.default, name


def test_flags_become_the_librarys_arguments(cli, monkeypatch):
    flags = "--no-cache --no-locate --layers --input x:1 --input y:2 --map a=b,c=d --preprocess clip --crop 7"
    arguments = arguments_from(cli, monkeypatch, "compare", *flags.split())
    assert (arguments["cache"], arguments["locate"], arguments["layers"]) == (False, False, True)
    assert (arguments["inputs"], arguments["map"]) == (["x:1", "y:2"], {"a": "b", "c": "d"})
    assert {key: value for key, value in arguments["preprocess"].items() if value} == {"preset": "clip", "crop": "7"}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_every_flag(command):
    flags = [flag for parameter in COMMANDS[command].params for flag in parameter.opts if flag.startswith("--")]
    assert flags
    assert [flag for flag in flags if not re.search(rf"{flag}\b(?!-)", MANUAL)] == []


def test_a_suite_takes_the_arguments_of_compare_but_not_the_users_consent():
    Path("sub").mkdir()
    Path("sub/s.toml").write_text('[[models]]\nmodel = "m.pt"\nweights = "w.pt"\ndump = ["n1"]\nlocate_time = 5\n')
    here = Path("sub").absolute()
    arguments = {"model": str(here / "m.pt"), "weights": str(here / "w.pt"), "dump": ["n1"], "locate_time": 5}
    assert list(read_suite(Path("sub/s.toml"))) == [("m.pt", arguments)]
    for setting in ("trust_code = true", "cache = false", 'command = "x"', 'out = "x"', 'cluster = "local"'):
        Path("s.toml").write_text(f'[[models]]\nmodel = "m.pt"\n{setting}\n')
        with pytest.raises(convcheck.UsageError, match=r"line 3: .* is not a setting"):
            list(read_suite(Path("s.toml")))
