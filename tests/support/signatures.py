"""The public interface as plain data, and the changes to it that would break a caller or a plug-in.

At a release, store its interface with: python tests/support/signatures.py > tests/stored/signatures-VERSION.json
"""

import ast
import dataclasses
import importlib
import inspect
import json
import typing

import pydantic
import typer

import convcheck
from convcheck.cli.app import app

# What plug-ins import, and the results.
MODULES = ("errors", "graph.model", "graph.origin", "graph.storage", "plugins", "results", "tensors")
SPECIAL_METHODS = ("__call__", "__fspath__", "__getitem__", "__iter__", "__len__", "__str__")
POSITIONAL = ("positional_only", "positional_or_keyword")
REQUIRED = "required"


def interface(with_imports=True):
    """Map each public name to a description. `with_imports` also takes the names that a module only re-exports."""
    things = {f"convcheck.{name}": getattr(convcheck, name) for name in convcheck.__all__}
    for function in filter(inspect.isfunction, list(things.values())):
        for returned in classes_in(typing.get_type_hints(function)["return"]):
            # Users get these from a function and never import them, so they are free to move.
            if returned.__module__.removeprefix("convcheck.") not in MODULES:
                things[returned.__name__] = returned
    for short_name in MODULES:
        module = importlib.import_module(f"convcheck.{short_name}")
        names = vars(module) if with_imports else defined_names(module)
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in names if not name.startswith("_")}

    described = describe_commands(typer.main.get_command(app), "convcheck")
    for name, thing in things.items():
        described |= describe(thing, name)
    return described


def defined_names(module):
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.AnnAssign):
            yield statement.target.id
        elif isinstance(statement, ast.Assign):
            yield statement.targets[0].id


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "convcheck"


def classes_in(annotation):
    """Yield convcheck's classes in a type annotation, and those in their fields."""
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)
    if inspect.isclass(annotation) and is_ours(annotation):
        yield annotation
        for field_type in field_types(annotation).values():
            yield from classes_in(field_type)


def field_types(cls):
    if issubclass(cls, pydantic.BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return typing.get_type_hints(cls)


def describe(thing, name):
    if is_ours(thing) and inspect.isclass(thing):
        return describe_class(thing, name)
    if is_ours(thing) and callable(thing):
        return {name: {"kind": "function", "parameters": parameters_of(thing)}}
    if typing.get_origin(thing) is typing.Literal:
        return {name: {"kind": "literal", "values": list(typing.get_args(thing))}}
    return {name: {"kind": "value"}}


def describe_class(cls, name):
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(base))
        members |= vars(base)
    members = {key: member for key, member in members.items() if is_public_member(cls, key)}

    is_protocol = typing.Protocol in cls.__bases__
    abstract = members if is_protocol else getattr(cls, "__abstractmethods__", ())
    bases = [base.__name__ for base in cls.__mro__[1:] if is_ours(base) or issubclass(base, Exception)]
    described = {
        name: {
            "kind": "class",
            "bases": [base for base in bases if not base.startswith("_")],
            "abstract": sorted(abstract),
            "parameters": constructor_of(cls),
        }
    }
    for key, member in members.items():
        described[f"{name}.{key}"] = describe_member(cls, key, member)
    return described


def is_public_member(cls, name):
    if issubclass(cls, pydantic.BaseModel) and name in dir(pydantic.BaseModel):
        return False
    return not name.startswith("_") or name in SPECIAL_METHODS


def describe_member(cls, name, member):
    if isinstance(member, classmethod | staticmethod):
        return {"kind": "class method", "parameters": parameters_of(getattr(cls, name))}
    if inspect.isfunction(member):
        return {"kind": "method", "parameters": parameters_of(member)[1:]}
    if isinstance(member, bool | int | str | tuple) and not dataclasses.is_dataclass(cls):
        return {"kind": "attribute", "default": repr(member)}
    return {"kind": "attribute"}


def constructor_of(cls):
    if issubclass(cls, pydantic.BaseModel):
        return parameters_of(cls)
    if not is_ours(cls.__init__):
        return []
    parameters = parameters_of(cls.__init__)[1:]
    if dataclasses.is_dataclass(cls):
        factories = {field.name: field.default_factory for field in dataclasses.fields(cls)}
        for parameter in parameters:
            if parameter[2] == "<factory>":
                parameter[2] = repr(factories[parameter[0]]())
    return parameters


def parameters_of(function):
    """List each parameter as [name, kind, default]. `**options: Unpack[Options]` lists the keys of `Options`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.kind.name.lower()
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            parameters += [[key, "keyword_only", "optional"] for key in options.__annotations__]
            parameters.append(["**", kind, "optional"])
        elif parameter.kind == parameter.VAR_POSITIONAL:
            parameters.append(["*", kind, "optional"])
        elif parameter.kind == parameter.VAR_KEYWORD:
            parameters.append(["**", kind, "optional"])
        elif parameter.default is parameter.empty:
            parameters.append([parameter.name, kind, REQUIRED])
        else:
            parameters.append([parameter.name, kind, repr(parameter.default)])
    return parameters


def describe_commands(command, name):
    """Describe a command and its subcommands. A flag's kind is the number of values that it takes."""
    parameters = []
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        default = REQUIRED if parameter.required else repr(parameter.default)
        if parameter in arguments:
            parameters.append([f"argument {arguments.index(parameter) + 1}", f"nargs={parameter.nargs}", default])
            continue
        kind = "switch" if parameter.is_flag else f"nargs={parameter.nargs}"
        if parameter.multiple:
            kind += ", repeatable"
        parameters += [[flag, kind, default] for flag in parameter.opts]
        parameters += [[flag, "negating switch", default] for flag in parameter.secondary_opts]
    described = {name: {"kind": "command", "parameters": parameters}}
    for subname, subcommand in getattr(command, "commands", {}).items():
        described |= describe_commands(subcommand, f"{name} {subname}")
    return described


def breaking_changes(old, new):
    """List what code that was written for the interface `old` would trip over in `new`."""
    changes = []
    for name, before in old.items():
        if name in new:
            changes += [f"{name}: {change}" for change in changes_of(before, new[name])]
        else:
            changes.append(f"{name} is gone")
    return changes


def changes_of(old, new):
    if old["kind"] != new["kind"]:
        yield f"changed from {old['kind']} to {new['kind']}"
        return
    if "default" in old and old["default"] != new.get("default"):
        yield f"the default changed from {old['default']} to {new.get('default')}"
    for key in ("bases", "values"):
        yield from (f"{item} is gone from its {key}" for item in old.get(key, []) if item not in new[key])
    yield from (f"plug-ins must now define {name}" for name in new.get("abstract", []) if name not in old["abstract"])
    yield from changes_of_parameters(old.get("parameters", []), new.get("parameters", []))


def changes_of_parameters(old, new):
    remaining = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in remaining:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = remaining.pop(name)
        if new_kind != kind:
            yield f"{name} changed from {kind} to {new_kind}"
        elif kind in POSITIONAL and new_position != position:
            yield f"{name} moved from position {position} to {new_position}"
        if default not in (REQUIRED, new_default):
            yield f"the default of {name} changed from {default} to {new_default}"
    yield from (f"{name} is new and required" for name, (_, _, default) in remaining.items() if default == REQUIRED)


if __name__ == "__main__":
    entries = sorted(interface(with_imports=False).items())
    print("{", ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries), "}", sep="\n")
