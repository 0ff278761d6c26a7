"""A module's state as further inputs and outputs: its key and value cache, and the buffers that it changes."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from convcheck.plugins import ShapeRange
from convcheck.state import BUFFER, CACHE_NAMES, DECODER, PAST, State, cache_argument, goes_with
from convcheck.tensors import Tensors, named_leaves, to_array

from ..caches import cache_in, encoder_decoder_cache, encoder_result, is_encoder_decoder, opened, plain_cache
from ..calling import Arguments, CallingConvention

_NEXT = "next."
_CROSS, _ENCODED = "cross.", "encoded"
"""After `past.`, an encoder-decoder's cache of the encoder's keys and values, and the encoder's result."""
_ENCODER_ARGUMENT, _ENCODER_RESULT = "encoder_outputs", "encoder_last_hidden_state"
_LIMITS = (
    *("sliding_window", "attention_chunk_size", "relative_attention_max_distance"),
    *("original_max_position_embeddings", "max_position_embeddings"),
)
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
    cache = _cache_of(past, "")
    if f"{_CROSS}0.key" in past:
        cache = encoder_decoder_cache(cache, _cache_of(past, _CROSS))
    return args, {**kwargs, **_continuing(module, cache, past.get(_ENCODED))}


def arguments_after(module: nn.Module, result: object) -> dict[str, object]:
    """Get the arguments with which the next call goes on from this result."""
    cache = cache_in(result)
    if cache is None or cache_argument_of(module) is None:
        return {}
    return _continuing(module, cache, _encoded_in(module, result))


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
    growing = {name for name in past if not name.startswith((f"{PAST}{_CROSS}", f"{PAST}{_ENCODED}"))}
    tokens = _tokens_in(inputs, has_encoder=growing != past) or ""
    ranges = {}
    for name, array in inputs.items() if past else ():
        is_mask = "mask" in name and array.ndim == 2 and goes_with(tokens, name)
        axis = array.ndim - 2 if name in growing else 1 if is_mask else None
        ends = ([end if at == axis else size for at, size in enumerate(array.shape)] for end in (1, _LONGEST))
        smallest, largest = map(tuple, ends)
        ranges[name] = ShapeRange(smallest, array.shape, largest)
    return ranges


def _with_prefix(prefix: str, tensors: Mapping[str, Any], convention: CallingConvention) -> dict[str, Any]:
    own = {spec.name for spec in convention.inputs}
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix) and name not in own}


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and to_array(first).tobytes() == to_array(second).tobytes()


def _cache_of(past: Mapping[str, Tensor], prefix: str) -> Any:
    layers = itertools.takewhile(lambda layer: f"{layer}.key" in past, (f"{prefix}{n}" for n in itertools.count()))
    return plain_cache([(past[f"{layer}.key"], past[f"{layer}.value"]) for layer in layers])


def _continuing(module: nn.Module, cache: Any, encoded: Tensor | None) -> dict[str, object]:
    arguments = {str(cache_argument_of(module)): cache}
    return arguments if encoded is None else arguments | {_ENCODER_ARGUMENT: encoder_result(encoded)}


def _encoded_in(module: nn.Module, result: object) -> Tensor | None:
    """Find the encoder's result, if the module takes it back. Otherwise its encoder runs in each call."""
    takes_it = _ENCODER_ARGUMENT in inspect.signature(module.forward).parameters
    return result.get(_ENCODER_RESULT) if takes_it and isinstance(result, Mapping) else None


def _tokens_in(inputs: Tensors, has_encoder: bool) -> str | None:
    ids = [name for name, array in inputs.items() if array.dtype.kind in "iu" and array.ndim == 2]
    ids = [name for name in ids if not any(word in name for word in ("mask", "position", "type"))]
    return next((name for name in ids if name.startswith(DECODER) or not has_encoder), None)


def _of_cache(module: nn.Module, cache: Any, inputs: Tensors, result: object) -> State:
    tokens = _tokens_in(inputs, is_encoder_decoder(cache))
    if tokens is None or any(name.startswith(CACHE_NAMES) for name in inputs):
        return State(obstacle="a step takes tokens, and the cache of the call before")
    leaves = named_leaves(opened(result), taken=inputs)
    parts = opened(cache).values() if is_encoder_decoder(cache) else [opened(cache)]
    places = {
        id(tensor): f"{PAST}{prefix}{number}.{role}"
        for prefix, part in zip(("", _CROSS), parts, strict=False)
        for number, layer in enumerate(part)
        for role, tensor in layer.items()
    }
    links = {name: places[id(leaf)] for name, leaf in leaves.items() if id(leaf) in places}
    if _encoded_in(module, result) is not None:
        links[_ENCODER_RESULT] = f"{PAST}{_ENCODED}"
    config = next((layer.config for layer in module.modules() if hasattr(layer, "config")), None)
    scored = (name for name, leaf in leaves.items() if leaf.dim() == 3 and name not in links)
    scores = next((name for name in scored if leaves[name].shape[-1] == getattr(config, "vocab_size", None)), None)
    settings = {name: getattr(config, name, None) for name in _LIMITS} | (
        getattr(config, "rope_parameters", None) or {}
    )
    settings["max_position_embeddings"] = getattr(config, "max_target_positions", settings["max_position_embeddings"])
    limits = {name: size for name in _LIMITS if isinstance(size := settings[name], int)}
    return State(links, {}, tokens, scores, limits)
