"""Hugging Face's key and value caches, which are objects that exporters refuse, as plain containers."""

import copy
from collections.abc import Mapping
from typing import Any

_HALVES = ("self_attention_cache", "cross_attention_cache")


def _is_cache(value: object) -> bool:
    return any(kind.__name__ == "Cache" and kind.__module__.startswith("transformers") for kind in type(value).__mro__)


def opened(value: Any) -> Any:
    """`value`, with each cache in it as a list of its layers' `key` and `value`."""
    if _is_cache(value):
        if hasattr(value, _HALVES[0]):
            return {half: opened(getattr(value, half)) for half in _HALVES}
        return [{"key": layer.keys, "value": layer.values} for layer in value.layers]
    if isinstance(value, Mapping):
        items = {key: opened(item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (tuple, list):
        return type(value)(map(opened, value))
    return value


def closed(value: Any, like: Any) -> Any:
    """The reverse, for arguments. Each cache is a new one, since the model appends to it."""
    if _is_cache(like):
        cache = copy.copy(like)
        if hasattr(like, _HALVES[0]):
            vars(cache).update({half: closed(value[half], getattr(like, half)) for half in _HALVES})
            cache.is_updated = dict(like.is_updated)
            return cache
        cache.layers = list(map(copy.copy, like.layers))
        for layer, tensors in zip(cache.layers, value, strict=True):
            layer.keys, layer.values = tensors["key"], tensors["value"]
        return cache
    return {key: closed(item, like[key]) for key, item in value.items()} if type(like) is dict else value
