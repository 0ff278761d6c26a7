"""A module's state as further inputs and outputs: its key and value cache, and the buffers that it changes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from convcheck.plugins import ShapeRange
from convcheck.state import BUFFER, CACHE_NAMES, PAST, State, cache_argument
from convcheck.tensors import Tensors, named_leaves, to_array

from ..caches import cache_in, is_encoder_decoder, opened, plain_cache
from ..calling import Arguments, CallingConvention

_NEXT = "next."
_LIMITS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings", "max_position_embeddings")
_LONGEST = 1 << 20


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """Copy the module's buffers."""
    buffers = module.named_buffers(remove_duplicate=False)
    return {name: buffer.clone() for name, buffer in buffers if not nn.parameter.is_lazy(buffer)}


def cache_argument_of(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    return cache_argument(inspect.signature(module.forward).parameters)


def state_after(module: nn.Module, before: Mapping[str, Tensor], inputs: Tensors, result: object) -> State | None:
    """Find the state that one call has left, in its result or in the buffers that it had `before`."""
    if (cache := cache_in(result)) is not None and cache_argument_of(module):
        return _of_cache(module, cache, inputs, result)
    now = dict(module.named_buffers(remove_duplicate=False))
    changed = [name for name, old in before.items() if name in now and not _is_same(now[name], old)]
    if not changed:
        return None
    links = {f"{_NEXT}{name}": f"{BUFFER}{name}" for name in changed}
    return State(links, {f"{BUFFER}{name}": to_array(before[name]) for name in changed})


def bind(module: nn.Module, convention: CallingConvention, tensors: Mapping[str, Tensor]) -> Arguments:
    """Arrange the model's own inputs as arguments, and add a cache of those that hold one."""
    past = _with_prefix(PAST, tensors, convention)
    lifted = {f"{PAST}{name}" for name in past} | {f"{BUFFER}{n}" for n in _with_prefix(BUFFER, tensors, convention)}
    args, kwargs = convention.bind({name: tensor for name, tensor in tensors.items() if name not in lifted})
    if not past:
        return args, kwargs
    layers = [(past[f"{layer}.key"], past[f"{layer}.value"]) for layer in range(len(past) // 2)]
    return args, {**kwargs, str(cache_argument_of(module)): plain_cache(layers)}


@contextlib.contextmanager
def with_buffers(
    module: nn.Module, convention: CallingConvention, tensors: Mapping[str, Tensor]
) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """Give the module the buffers among the inputs, for the block. Yield a function that gets them as outputs."""
    given = _with_prefix(BUFFER, tensors, convention)
    places = {name: (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in given}
    own = {name: getattr(*place) for name, place in places.items()}
    try:
        for name, place in places.items():
            setattr(*place, given[name].clone())
        yield lambda: {f"{_NEXT}{name}": getattr(*place) for name, place in places.items()}
    finally:
        for name, place in places.items():
            setattr(*place, own[name])


def ranges_of_cache(inputs: Tensors, convention: CallingConvention) -> dict[str, ShapeRange]:
    """Free the length of a cache and of its mask, so that one graph takes every step. The other sizes stay fixed."""
    past = {f"{PAST}{name}" for name in _with_prefix(PAST, inputs, convention)}
    ranges = {}
    for name, array in inputs.items() if past else ():
        axis = array.ndim - 2 if name in past else 1 if "mask" in name and array.ndim == 2 else None
        ends = ([end if at == axis else size for at, size in enumerate(array.shape)] for end in (1, _LONGEST))
        smallest, largest = map(tuple, ends)
        ranges[name] = ShapeRange(smallest, array.shape, largest)
    return ranges


def _with_prefix(prefix: str, tensors: Mapping[str, Any], convention: CallingConvention) -> dict[str, Any]:
    own = {spec.name for spec in convention.inputs}
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix) and name not in own}


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and to_array(first).tobytes() == to_array(second).tobytes()


def _of_cache(module: nn.Module, cache: Any, inputs: Tensors, result: object) -> State:
    ids = [name for name, array in inputs.items() if array.dtype.kind in "iu" and array.ndim == 2]
    tokens = next((name for name in ids if not any(word in name for word in ("mask", "position", "type"))), None)
    if is_encoder_decoder(cache):
        return State(obstacle="an encoder-decoder is not stepped")
    if tokens is None or any(name.startswith(CACHE_NAMES) for name in inputs):
        return State(obstacle="a step takes tokens, and the cache of the call before")
    leaves = named_leaves(opened(result), taken=inputs)
    places = {
        id(tensor): f"{PAST}{number}.{role}"
        for number, layer in enumerate(opened(cache))
        for role, tensor in layer.items()
    }
    links = {name: places[id(leaf)] for name, leaf in leaves.items() if id(leaf) in places}
    config = next((layer.config for layer in module.modules() if hasattr(layer, "config")), None)
    scored = (name for name, leaf in leaves.items() if leaf.dim() == 3 and name not in links)
    scores = next((name for name in scored if leaves[name].shape[-1] == getattr(config, "vocab_size", None)), None)
    settings = {name: getattr(config, name, None) for name in _LIMITS} | (
        getattr(config, "rope_parameters", None) or {}
    )
    limits = {name: size for name in _LIMITS if isinstance(size := settings[name], int)}
    return State(links, {}, tokens, scores, limits)
