"""Calling conventions: how named tensors become the arguments of a model's `forward`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export.graph_signature import InputKind

from convcheck.data.arguments import call_for, mentions
from convcheck.errors import UsageError, brief
from convcheck.plugins import Argument
from convcheck.tensors import BFLOAT16, Array, Tensors, TensorSpec, to_array

from . import private
from .caches import closed, opened

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MAX_VARIADIC_INPUTS = 16
_NUMBER_TYPES = {"float": "float32", "int": "int64", "bool": "bool"}


@dataclass(frozen=True)
class CallingConvention:
    """A model's named inputs, and the way to pass them to it."""

    inputs: tuple[TensorSpec, ...]
    bind: Callable[[Mapping[str, torch.Tensor]], Arguments]
    """The function that arranges named tensors as positional and keyword arguments."""
    example: Tensors | None = None
    numbers: tuple[str, ...] = ()
    """The required inputs that `forward` declares as Python numbers."""
    takes_settings: bool = False


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """Copy an array into a tensor. They must not share memory, since a model may change its inputs in place."""
    if array.dtype == BFLOAT16:
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.from_numpy(np.array(array, order="C")).to(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def of_module(module: nn.Module, example: object, arguments: Sequence[Argument] = ()) -> CallingConvention:
    """Derive a module's convention from the example inputs, or else from `forward` and from the user's samples."""
    signature = _forward_signature(module)
    if example is not None:
        return _from_example(signature, example)
    layers = [] if isinstance(module, torch.jit.ScriptModule) else [module, *module.children()]
    call = call_for(signature, arguments, mentions([layer.forward for layer in layers]))
    if call is None:
        return _from_signature(signature)
    return CallingConvention(call.inputs, call.bind, takes_settings=call.takes_settings)


def _forward_signature(module: nn.Module) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    parameters = []
    for argument in private.forward_arguments(module):
        default = None if argument.has_default_value() else inspect.Parameter.empty
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(argument.name, kind, default=default, annotation=str(argument.type)))
    return inspect.Signature(parameters)


def _from_signature(signature: inspect.Signature) -> CallingConvention:
    """Make each parameter an input. `*args` gives the optional inputs `args.0`, `args.1` and so on."""
    inputs: list[TensorSpec] = []
    positional: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names = [f"{parameter.name}.{index}" for index in range(_MAX_VARIADIC_INPUTS)]
            inputs += [TensorSpec(name, optional=True) for name in names]
            positional += names
        elif parameter.kind != parameter.VAR_KEYWORD:
            dtype = _number_dtype(parameter)
            is_optional = parameter.default is not parameter.empty
            inputs.append(TensorSpec(parameter.name, None if dtype is None else (), dtype, is_optional))
            if parameter.kind != parameter.KEYWORD_ONLY:
                positional.append(parameter.name)

    def bind(tensors: Mapping[str, torch.Tensor]) -> Arguments:
        first_missing = next((index for index, name in enumerate(positional) if name not in tensors), len(positional))
        by_position = positional[:first_missing]
        kwargs = {name: tensor for name, tensor in tensors.items() if name not in by_position}
        return tuple(tensors[name] for name in by_position), kwargs

    numbers = tuple(spec.name for spec in inputs if spec.dtype and not spec.optional)
    return CallingConvention(tuple(inputs), bind, numbers=numbers)


def _number_dtype(parameter: inspect.Parameter) -> str | None:
    """Get the dtype of a required parameter that is annotated as a number. An annotation may be a type or its name."""
    name = getattr(parameter.annotation, "__name__", parameter.annotation)
    return _NUMBER_TYPES.get(name) if isinstance(name, str) and parameter.default is parameter.empty else None


def _from_example(signature: inspect.Signature, example: object) -> CallingConvention:
    """Make each tensor in the example an input, at any depth. The other values are passed unchanged."""
    arguments = _bind_example(signature, example)
    paths, leaves, structure = private.flatten_with_keys(opened(arguments))
    names = [
        _input_name(path, signature) if isinstance(leaf, torch.Tensor | np.ndarray) else None
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    arrays = {name: to_array(leaf) for name, leaf in zip(names, leaves, strict=True) if name}
    unfed = [name for name, one in signature.parameters.items() if one.default is None and name not in arguments]

    def bind(tensors: Mapping[str, torch.Tensor]) -> Arguments:
        filled = [tensors[name] if name else leaf for name, leaf in zip(names, leaves, strict=True)]
        given = closed(private.unflatten(filled, structure), arguments)
        call = inspect.BoundArguments(
            signature, {**given, **{name: tensors[name] for name in unfed if name in tensors}}
        )
        return call.args, call.kwargs

    inputs = [TensorSpec(name, None, array.dtype.name) for name, array in arrays.items()]
    inputs += [TensorSpec(name, optional=True) for name in unfed if arrays]
    return CallingConvention(tuple(inputs), bind, arrays)


def _bind_example(signature: inspect.Signature, example: object) -> dict[str, Any]:
    """Assign an example to the parameters. It is a dict of keyword arguments, a sequence of arguments, or just one."""
    try:
        if isinstance(example, Mapping):
            bound = signature.bind(**example)
        elif isinstance(example, tuple | list):
            bound = signature.bind(*example)
        else:
            bound = signature.bind(example)
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit forward{signature}: {brief(error)}.") from error
    return dict(bound.arguments)


def _input_name(path: tuple[object, ...], signature: inspect.Signature) -> str:
    """Join the keys that lead to a tensor, as in `batch.image`. The name of `**kwargs` is left out."""
    parameter = signature.parameters[str(path[0])]
    keys = path[1:] if parameter.kind == parameter.VAR_KEYWORD else path
    return ".".join(map(str, keys))


def of_program(program: torch.export.ExportedProgram) -> CallingConvention:
    """Derive a program's convention from its graph's signature, with the example that it was saved with."""
    traced_values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    names = [argument.name for argument in arguments]
    saved = dict(zip(names, private.leaves_of(program.example_inputs or ()), strict=False))

    inputs = []
    for name in names:
        value = traced_values[name]
        if isinstance(value, torch.Tensor):
            shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape)
            inputs.append(TensorSpec(name, shape, dtype_name(value.dtype)))

    def bind(tensors: Mapping[str, torch.Tensor]) -> Arguments:
        leaves = []
        for argument in arguments:
            # An argument that is not a tensor has a constant value, or else keeps that of the saved example.
            fallback = getattr(argument, "value", saved.get(argument.name))
            leaves.append(tensors.get(argument.name, fallback))
        args, kwargs = private.unflatten(leaves, program.call_spec.in_spec)
        return tuple(args), kwargs

    example = None
    if all(type(saved.get(spec.name)) is torch.Tensor for spec in inputs):
        example = {spec.name: to_array(saved[spec.name]) for spec in inputs}
    return CallingConvention(tuple(inputs), bind, example)
