"""The comparison behind test_compatibility.py tells breaking changes from harmless ones."""

from typing import Annotated

import pytest
import typer

from support.signatures import breaking_changes, describe, describe_commands

IMPORTS = "from abc import *\nfrom dataclasses import *\nfrom typing import *\n"
FUNCTION = "def thing(a, b=1, *, c=2, d=3): ..."
RECORD = "@dataclass\nclass thing:\n a: int\n b: int = 1\n c: dict = field(default_factory=dict)"
PLUGIN = "class thing(ABC):\n flag = False\n @abstractmethod\n def build(self, graph): ...\n def keep(self): ..."
PROTOCOL = "class thing(Protocol):\n def load(self): ..."
OPTIONS = "class Options(TypedDict, total=False):\n a: int\n b: int\ndef thing(**options: Unpack[Options]): ..."


def changes(source, old_text, new_text):
    def described(text):
        namespace = {"__name__": "convcheck"}
        exec(IMPORTS + text, namespace)
        return describe(namespace["thing"], "thing")

    assert old_text in source
    return breaking_changes(described(source), described(source.replace(old_text, new_text)))


@pytest.mark.parametrize(
    ("source", "old_text", "new_text", "expected"),
    [
        (FUNCTION, "b=1", "renamed=1", "thing: b is gone"),
        (FUNCTION, "b=1", "b=2", "thing: the default of b changed from 1 to 2"),
        (FUNCTION, "b=1", "b", "thing: the default of b changed from 1 to required"),
        (FUNCTION, "b=1", "new=0, b=1", "thing: b moved from position 1 to 2"),
        (FUNCTION, "b=1, *", "*, b=1", "thing: b changed from positional_or_keyword to keyword_only"),
        (FUNCTION, "d=3", "d=3, new", "thing: new is new and required"),
        (OPTIONS, " b: int\n", "", "thing: b is gone"),
        (RECORD, " b: int = 1", " new: int = 0\n b: int = 1", "thing: b moved from position 1 to 2"),
        (RECORD, "=dict", "=list", "thing: the default of c changed from {} to []"),
        (PLUGIN, "def keep", "def renamed", "thing.keep is gone"),
        (PLUGIN, " def keep", " @property\n def keep", "thing.keep: changed from method to attribute"),
        (PLUGIN, " def keep", " @abstractmethod\n def keep", "thing: plug-ins must now define keep"),
        (PLUGIN, "graph", "graph, new", "thing.build: new is new and required"),
        (PLUGIN, "False", "True", "thing.flag: the default changed from False to True"),
        (PROTOCOL, " def load", " new: str\n def load", "thing: plug-ins must now define new"),
        ("class thing(ValueError): ...", "ValueError", "Exception", "thing: ValueError is gone from its bases"),
        ("thing = Literal['a', 'b']", ", 'b'", "", "thing: b is gone from its values"),
    ],
)
def test_a_breaking_change_is_named(source, old_text, new_text, expected):
    assert expected in changes(source, old_text, new_text)


@pytest.mark.parametrize(
    ("source", "old_text", "new_text"),
    [
        (FUNCTION, "b=1", "b=1, new=0"),
        (FUNCTION, "c=2, d=3", "new=0, d=3, c=2"),
        (FUNCTION, "(a,", "(a=0,"),
        (OPTIONS, " a: int", " new: int\n a: int"),
        (RECORD, "=dict)", "=dict)\n new: int = 0"),
        (PLUGIN, " def keep", " def new(self): ...\n def keep"),
    ],
)
def test_an_optional_addition_is_allowed(source, old_text, new_text):
    assert changes(source, old_text, new_text) == []


def test_changes_to_flags_are_named():
    def old(model: str, data: Annotated[list[str] | None, typer.Option()] = None, seed: int = 0, fast: bool = False):
        pass

    def new(model: str, to: Annotated[str, typer.Option()], data: str | None = None, seed: int = 1, fast: int = 0):
        pass

    def described(function):
        app = typer.Typer()
        app.command()(function)
        return describe_commands(typer.main.get_command(app), "tool")

    assert breaking_changes(described(old), described(old)) == []
    assert breaking_changes(described(old), described(new)) == [
        "tool: --data changed from nargs=1, repeatable to nargs=1",
        "tool: the default of --seed changed from 0 to 1",
        "tool: --fast changed from switch to nargs=1",
        "tool: the default of --fast changed from False to 0",
        "tool: --no-fast is gone",
        "tool: --to is new and required",
    ]
