"""What a release has promised: its stored formats open, and its public names stay.

Add to tests/stored, and never change what is there.
"""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer

import convcheck
from convcheck import plugins, results
from convcheck.cli.app import app
from convcheck.commands.options import Judging

STORED = Path(__file__).with_name("stored")


def public_names():
    """Functions and classes with their arguments or fields, and commands with their flags."""
    names = {"arguments": sorted(typing.get_type_hints(Judging))}
    things = {name: getattr(convcheck, name) for name in convcheck.__all__}
    things |= {
        f"{m.__name__}.{n}": v
        for m in (plugins, results)
        for n, v in vars(m).items()
        if inspect.isclass(v) and v.__module__ == m.__name__
    }
    for name, thing in things.items():
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        own = (
            [key for key in dir(thing) if not key.startswith("_")]
            if inspect.isclass(thing)
            else list(inspect.signature(thing).parameters)
        )
        names[name] = sorted({*fields, *own})
    for name, command in typer.main.get_command(app).commands.items():
        names[f"convcheck {name}"] = sorted(
            flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")
        )
    return names


def test_every_public_name_is_still_there():
    now = public_names()
    for name, members in json.loads((STORED / "public-names.json").read_text()).items():
        assert set(members) <= set(now[name]), name


def test_a_report_of_schema_1_opens_whole():
    def holds(new, old):
        if isinstance(old, dict):
            return all(key in new and holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    report = convcheck.report(STORED / "report-1", out="pages")
    assert holds(json.loads(report.to_json()), json.loads((STORED / "report-1" / "report.json").read_text()))
    assert report["relax"].culprits[0].ops == ("Resize",) and "Resize" in Path("pages/report.html").read_text()


def test_a_plan_of_version_1_still_repairs_its_model():
    report = convcheck.compare(STORED / "plan-1" / "model.onnx", plan=STORED / "plan-1" / "plan.json", samples=2)
    assert report.passed and any(note.startswith("plan: rewrite") for note in report["relax"].notes)
