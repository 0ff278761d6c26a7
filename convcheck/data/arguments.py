"""Samples that are more than a flat list of arrays: nested dicts, keywords, and arguments that are no tensors."""

import enum
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from convcheck.data.fitting import LABELS
from convcheck.plugins import Argument
from convcheck.tensors import TensorSpec, is_array

Path = tuple[str | int, ...]

_MAX_COMPARED = 1000
_USUAL_NAMES = re.compile(r"arr_\d+|[xy](_\w+)?|labels|(input|output|expected)s?(_\d+)?", re.IGNORECASE)
"""Arrays with such names are a dataset's columns, and not the keys of a dict that the model takes."""


def leaves_of(sample: Any) -> Iterator[tuple[Path, Any]]:
    """Yield each array, number and other value of a sample, with the keys or positions that lead to it."""
    parts = list(sample) if isinstance(sample, tuple | list) else [sample]
    if len(parts) == 2 and _is_numeric(parts[1]):
        # Data loaders yield `(inputs, labels)`, where the inputs may themselves be a dict or a tuple.
        inputs, labels = parts
        if isinstance(inputs, Mapping):
            parts = [{**inputs, LABELS: labels}]
        elif isinstance(inputs, tuple | list) and all(map(is_array, inputs)):
            parts = [*inputs, labels]
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        entries: Sequence[tuple[str | int, Any]] = [(str(key), value) for key, value in parts[0].items()]
    else:
        entries = list(enumerate(parts))
    for key, value in entries:
        yield from _leaves(value, (key,))


def is_setting(value: object) -> bool:
    """Tell whether a value is passed on as it is, and is not an input."""
    return value is None or isinstance(value, str | enum.Enum)


def arguments_in(samples: Sequence[Any], is_all: bool) -> tuple[Argument, ...]:
    """Describe the first sample. A whole number or a flag is fixed if it is the same in all the samples."""
    first, *others = (dict(leaves_of(sample)) for sample in samples[:_MAX_COMPARED])
    is_all = is_all and len(samples) <= _MAX_COMPARED
    arguments = []
    for path, value in first.items():
        is_fixed = is_all and type(value) in (bool, int) and all(_is_same(other.get(path), value) for other in others)
        is_torch = type(value).__module__.partition(".")[0] == "torch"
        is_kept = is_fixed or is_setting(value)
        arguments.append(Argument(path, not is_setting(value), is_kept, value if is_kept else None, is_torch))
    return tuple(arguments)


def arguments_named(names: Collection[str]) -> tuple[Argument, ...]:
    """Describe the arrays of a file, or of `--input`. A name such as `batch.image` leads into a dict."""
    return tuple(Argument(tuple(name.split("."))) for name in names)


@dataclass(frozen=True)
class Call:
    """How a function takes such a sample."""

    inputs: tuple[TensorSpec, ...]
    signature: inspect.Signature
    arguments: Mapping[str, Argument]
    """By their names as inputs. Each path starts with a parameter."""

    @property
    def takes_settings(self) -> bool:
        return not all(argument.is_input for argument in self.arguments.values())

    def bind(self, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values: dict[str | int, Any] = {}
        for name, argument in self.arguments.items():
            parent = values
            for key in argument.path[:-1]:
                parent = parent.setdefault(key, {})
            parent[argument.path[-1]] = argument.value if argument.is_fixed else tensors[name]
        given = {str(name): _with_lists(value) for name, value in values.items()}
        given |= {name: tensor for name, tensor in tensors.items() if name not in self.arguments}
        call = inspect.BoundArguments(self.signature, given)
        return call.args, call.kwargs | {name: given[name] for name in given.keys() - self.signature.parameters.keys()}


def call_for(function: inspect.Signature, arguments: Sequence[Argument], reads: Callable[[str], bool]) -> Call | None:
    """Fit a sample to a signature. Return None if it is only arrays, one for each parameter, or does not fit.

    `reads` tells whether the function's code mentions a key.
    """
    parameters = {name: one for name, one in function.parameters.items() if not _is_variadic(one)}
    takes_any_keyword = any(one.kind == one.VAR_KEYWORD for one in function.parameters.values())
    names = list(parameters)
    placed: dict[str, Argument] = {}
    others = []
    for argument in arguments:
        head, *rest = argument.path
        name = names[head] if isinstance(head, int) and head < len(names) else head
        if name in parameters or (takes_any_keyword and not argument.is_input and isinstance(name, str)):
            placed[".".join(map(str, (name, *rest)))] = _at(argument, (name, *rest), parameters.get(str(name)))
        elif isinstance(head, str) and head != LABELS:
            others.append(argument)
    fed = {argument.path[0] for argument in placed.values()}
    unfed = [name for name, one in parameters.items() if one.default is one.empty and name not in fed]
    if len(unfed) == 1 and _are_keys(others, reads):
        placed |= {".".join(map(str, one.path)): _at(one, (unfed[0], *one.path), None) for one in others}
    elif unfed:
        return None
    if not any(argument.is_fixed or len(argument.path) > 1 for argument in placed.values()):
        return None
    inputs = [TensorSpec(name) for name, argument in placed.items() if argument.is_input]
    used = {argument.path[0] for argument in placed.values()}
    inputs += [
        TensorSpec(name, optional=True) for name, one in parameters.items() if name not in used and one.default is None
    ]
    return Call(tuple(inputs), function, placed)


def mentions(functions: Collection[Any]) -> Callable[[str], bool]:
    """Make a test of whether the code of any of these functions holds a string."""
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return {text for code in codes if code is not None for text in code.co_consts if isinstance(text, str)}.__contains__


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, tuple | list) and not _stacks(value):
        for position, item in enumerate(value):
            yield from _leaves(item, (*path, position))
    else:
        yield path, value


def _stacks(items: Sequence[Any]) -> bool:
    """Tell whether a sequence is one array: numbers, strings, or arrays of one shape."""
    if any(isinstance(item, Mapping) or item is None for item in items):
        return False
    return len({tuple(item.shape) for item in items if is_array(item)}) <= 1


def _is_numeric(value: object) -> bool:
    return not isinstance(value, Mapping | bool) and not is_setting(value)


def _is_same(first: object, second: object) -> bool:
    return type(first) is type(second) and first == second


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _at(argument: Argument, path: Path, parameter: inspect.Parameter | None) -> Argument:
    """Place an argument. A whole number stays a tensor, as a label may be, unless its parameter asks for a number."""
    is_fixed = argument.is_fixed
    if is_fixed and type(argument.value) is int and parameter is not None and len(path) == 1:
        is_fixed = parameter.annotation in (int, "int") or type(parameter.default) is int
    return Argument(path, argument.is_input, is_fixed, argument.value, argument.is_torch)


def _are_keys(arguments: Sequence[Argument], reads: Callable[[str], bool]) -> bool:
    keys = [str(argument.path[0]) for argument in arguments]
    return any(map(reads, keys)) or (len(keys) > 1 and not any(map(_USUAL_NAMES.fullmatch, keys)))


def _with_lists(value: Any) -> Any:
    """Turn each dict whose keys are the positions from 0 into a list."""
    if type(value) is not dict:
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    return list(items.values()) if items and list(map(str, items)) == list(map(str, range(len(items)))) else items
