"""Matching a node's inputs and attributes to the parameters of its operator's function."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch

from convcheck.errors import Unsupported
from convcheck.graph.model import Graph, Node, Value, all_nodes, constant, name_of

from .arrays import DTYPES, to_tensor
from .operators.table import Function, lookup


@dataclass(frozen=True)
class Unwrapped:
    """A computed tensor that a function takes as a Python number, or as a flat list of them."""

    value: Value
    kind: type
    is_list: bool

    def read(self, tensor: Any) -> Any:
        return tensor.reshape(-1).tolist() if self.is_list else self.kind(tensor.item())


@dataclass(frozen=True)
class Call:
    """Each argument is a `Value`, an `Unwrapped`, an `ir.Graph`, an array, or a plain Python value."""

    function: Function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    returns_tuple: bool


def resolved(argument: Any, read: Callable[[Value], Any]) -> Any:
    """What the function gets for one of a call's arguments, other than a body."""
    if isinstance(argument, Value):
        return read(argument)
    if isinstance(argument, Unwrapped):
        return argument.read(read(argument.value))
    return to_tensor(argument) if isinstance(argument, np.ndarray) else argument


def lacks(graph: Graph) -> dict[str, str]:
    reasons = {}
    for node in all_nodes(graph):
        try:
            bind(node, graph)
        except Unsupported as error:
            reasons[name_of(node)] = str(error)
    return reasons


def bind(node: Node, graph: Graph) -> Call:
    function = None if node.domain else lookup(node.op_type, graph.opset_imports[""])
    if function is None:
        raise Unsupported("the torch backend has no such operator")
    for value in [*node.inputs, *node.outputs]:
        if value is not None and value.dtype is not None and value.dtype not in DTYPES:
            raise Unsupported(f"torch cannot compute with {value.dtype.name}")
    signature, hints = _signature(function)
    positional = [p for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    parameters = [positional[min(index, len(positional) - 1)] for index in range(len(inputs))]
    arguments = [
        parameter.default if value is None else _input(value, hints[parameter.name], parameter.default)
        for value, parameter in zip(inputs, parameters, strict=True)
    ]
    keywords = {}
    for name, attr in node.attributes.items():
        if name not in signature.parameters or name == "outputs":
            raise Unsupported(f"the torch backend does not know the attribute '{name}'")
        keywords[name] = _attribute(name, attr.value, hints[name])
    if "outputs" in signature.parameters:
        keywords["outputs"] = len(node.outputs)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise Unsupported(f"its inputs and attributes do not fit the operator: {error}") from error
    keywords = {
        name: value
        for name, value in keywords.items()
        if isinstance(value, np.ndarray) or value != signature.parameters[name].default
    }
    return Call(function, tuple(arguments), keywords, typing.get_origin(hints["return"]) is tuple)


@functools.cache
def _signature(function: Function) -> tuple[inspect.Signature, dict[str, Any]]:
    """The hints have lost their `| None`."""
    hints = typing.get_type_hints(function)
    for name, hint in hints.items():
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hints[name] = typing.get_args(hint)[0]
    return inspect.signature(function), hints


def _input(value: Value, hint: Any, default: Any) -> Any:
    if hint in (torch.Tensor, list[torch.Tensor]):
        return value
    is_list = typing.get_origin(hint) is list
    # A bound for an integer tensor must stay an integer, or torch makes the result a float.
    kind = int if hint is float and value.dtype is not None and value.dtype.is_integer() else hint
    unwrapped = Unwrapped(value, kind, is_list)
    known = constant(value)
    if known is None:
        return unwrapped
    return unwrapped.read(known) if known.size or is_list else default


def _attribute(name: str, value: Any, hint: Any) -> Any:
    is_list = typing.get_origin(hint) is list
    item = typing.get_args(hint)[0] if is_list else hint
    if typing.get_origin(item) is Literal:
        for choice in value if is_list else [value]:
            if choice not in typing.get_args(item):
                raise Unsupported(f"the torch backend does not have {name}={choice!r}")
    if hint is torch.Tensor:
        if value.dtype not in DTYPES:
            raise Unsupported(f"torch cannot compute with {value.dtype.name}")
        return value.numpy()
    if hint is torch.dtype:
        if value and value not in DTYPES:
            raise Unsupported(f"torch cannot compute with {ir.DataType(value).name}")
        return DTYPES.get(value)
    return list(value) if is_list else bool(value) if hint is bool else value
