"""How named tensors become the arguments of a model's `forward`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from convcheck.errors import UsageError, brief
from convcheck.tensors import BFLOAT16, Array, Tensors, TensorSpec, to_array

from .caches import closed, opened

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_UNNAMED_INPUTS = 16


@dataclass(frozen=True)
class Calling:
    inputs: tuple[TensorSpec, ...]
    bind: Callable[[Mapping[str, torch.Tensor]], Arguments]
    example: Tensors | None = None


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """A copy, since a model may change its inputs in place."""
    if array.dtype == BFLOAT16:
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.from_numpy(np.array(array, order="C")).to(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def of_module(module: nn.Module, example: object) -> Calling:
    signature = _signature(module)
    return _by_signature(signature) if example is None else _by_example(signature, example)


def _signature(module: nn.Module) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                a.name, parameter.POSITIONAL_OR_KEYWORD, default=None if a.has_default_value() else parameter.empty
            )
            for a in module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    )


def _by_signature(signature: inspect.Signature) -> Calling:
    names: list[str] = []
    positional: list[str] = []
    required: set[str] = set()
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            continue
        is_variadic = parameter.kind == parameter.VAR_POSITIONAL
        own = [f"{parameter.name}.{n}" for n in range(_MOST_UNNAMED_INPUTS)] if is_variadic else [parameter.name]
        names += own
        positional += own if parameter.kind != parameter.KEYWORD_ONLY else []
        required |= set(own) if parameter.default is parameter.empty and not is_variadic else set()

    def bind(tensors: Mapping[str, torch.Tensor]) -> Arguments:
        leading = next((index for index, name in enumerate(positional) if name not in tensors), len(positional))
        by_keyword = {name: tensor for name, tensor in tensors.items() if name not in positional[:leading]}
        return tuple(tensors[name] for name in positional[:leading]), by_keyword

    return Calling(tuple(TensorSpec(name, optional=name not in required) for name in names), bind)


def _by_example(signature: inspect.Signature, example: object) -> Calling:
    """Each tensor in the example is an input, however deep it lies. The other values stay as they are."""
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    try:
        bound = signature.bind(*(args if isinstance(args, tuple | list) else [args]), **kwargs)
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit forward{signature}: {brief(error)}.") from error
    paths, structure = pytree.tree_flatten_with_path(opened(dict(bound.arguments)))
    keywords: set[object] = {
        pytree.MappingKey(p.name) for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD
    }
    names = [
        ".".join(str(getattr(k, "key", getattr(k, "idx", getattr(k, "name", "")))) for k in path[path[0] in keywords :])
        if isinstance(leaf, torch.Tensor | np.ndarray)
        else None
        for path, leaf in paths
    ]
    arrays = {name: to_array(leaf) for name, (_, leaf) in zip(names, paths, strict=True) if name}

    def bind(tensors: Mapping[str, torch.Tensor]) -> Arguments:
        leaves = [tensors[name] if name else leaf for name, (_, leaf) in zip(names, paths, strict=True)]
        call = inspect.BoundArguments(
            signature, closed(pytree.tree_unflatten(leaves, structure), dict(bound.arguments))
        )
        return call.args, call.kwargs

    return Calling(tuple(TensorSpec(name, None, array.dtype.name) for name, array in arrays.items()), bind, arrays)


def of_program(program: torch.export.ExportedProgram) -> Calling:
    placeholders = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    slots = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    tensors = {s.name: fake for s in slots if isinstance(fake := placeholders[s.name], torch.Tensor)}
    inputs = tuple(
        TensorSpec(name, tuple(dim if isinstance(dim, int) else str(dim) for dim in fake.shape), dtype_name(fake.dtype))
        for name, fake in tensors.items()
    )
    saved = dict(zip((slot.name for slot in slots), pytree.tree_leaves(program.example_inputs or ()), strict=False))

    def bind(given: Mapping[str, torch.Tensor]) -> Arguments:
        leaves = [given.get(slot.name, getattr(slot, "value", saved.get(slot.name))) for slot in slots]
        args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        return tuple(args), kwargs

    has_example = all(type(saved.get(name)) is torch.Tensor for name in tensors)
    return Calling(inputs, bind, {name: to_array(saved[name]) for name in tensors} if has_example else None)
