"""Guessing a module's input shapes and types from its first layers."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from convcheck.tensors import TensorSpec

from . import private

Guess = tuple[TensorSpec, ...]
"""A shape and a dtype for each input."""

_TOKENS = 16
_LAYERS_TRIED = 4
_MAX_MIXED_GUESSES = 125
_USUAL_IMAGE_SIZES = (224, 32, 28, 64, 8, 16, 128, 96, 256, 299, 384, 512)
_USUAL_LENGTHS = (128, 64, 32, 256, 100, 1024, 3000, 16000)
_ALL_SIZES = range(1, 321)


class _TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def guess_inputs(module: nn.Module, inputs: Sequence[TensorSpec], float_dtype: str) -> list[Guess]:
    """List inputs that the module might take, the likeliest first.

    The usual sizes for each of the first layers come first. Every other size follows, because a model that flattens
    its feature maps accepts only one.
    """
    names = [spec.name for spec in inputs if not spec.optional] or [spec.name for spec in inputs[:1]]
    image_sizes: tuple[int, ...] = _USUAL_IMAGE_SIZES
    declared_size = getattr(module, "image_size", None)
    if isinstance(declared_size, int):
        image_sizes = (declared_size, *image_sizes)

    usual = list(itertools.islice(_types_by_layer(module, float_dtype, image_sizes, _USUAL_LENGTHS), _LAYERS_TRIED))
    usual.append([_TensorType((1, 3, 224, 224), float_dtype)])
    rare = next(_types_by_layer(module, float_dtype, _ALL_SIZES, _ALL_SIZES), [])

    guesses = list(_uniform_guesses(names, usual[0], float_dtype))
    guesses += _mixed_guesses(names, [types[0] for types in usual])
    for types in [*usual[1:], rare]:
        guesses += _uniform_guesses(names, types, float_dtype)
    return list(dict.fromkeys(guesses))


def _uniform_guesses(names: Sequence[str], types: Sequence[_TensorType], float_dtype: str) -> Iterator[Guess]:
    """Give all inputs the same type. A mask gets only its first two axes, and is tried with several dtypes."""
    for shape, dtype in types:
        if not any("mask" in name for name in names):
            yield tuple(TensorSpec(name, shape, dtype) for name in names)
            continue
        for mask_dtype in ("int64", "bool", float_dtype):
            yield tuple(
                TensorSpec(name, shape[:2], mask_dtype) if "mask" in name else TensorSpec(name, shape, dtype)
                for name in names
            )


def _mixed_guesses(names: Sequence[str], types: Sequence[_TensorType]) -> Iterator[Guess]:
    """Give the inputs each combination of `types`, for a model whose inputs go to different layers."""
    combinations = itertools.product(dict.fromkeys(types), repeat=len(names))
    for combination in itertools.islice(combinations, _MAX_MIXED_GUESSES):
        yield tuple(TensorSpec(name, shape, dtype) for name, (shape, dtype) in zip(names, combination, strict=True))


def _types_by_layer(
    module: nn.Module, float_dtype: str, image_sizes: Sequence[int], lengths: Sequence[int]
) -> Iterator[list[_TensorType]]:
    """Yield the input types of each layer in turn, skipping the layers that suggest none."""
    for layer in module.modules():
        if types := list(_input_types(layer, float_dtype, image_sizes, lengths)):
            yield types


def _input_types(
    layer: Any, float_dtype: str, image_sizes: Sequence[int], lengths: Sequence[int]
) -> Iterator[_TensorType]:
    """Yield input types that fit a layer's class name and weight, which are all that TorchScript keeps of it."""
    weight_shape = _weight_shape(layer)
    if weight_shape is None:
        return
    class_names = " ".join([private.class_name(layer, ""), *(base.__name__ for base in type(layer).__mro__)])
    if spatial := re.search(r"\b(Conv|ConvTranspose|BatchNorm|InstanceNorm)([123])d\b", class_names):
        kind = spatial[1]
        rank = int(spatial[2])
        channels = weight_shape[1] * getattr(layer, "groups", 1) if kind == "Conv" else weight_shape[0]
        if kind == "BatchNorm" and rank == 1:
            yield _TensorType((1, channels), float_dtype)
        for sizes in _spatial_sizes(rank, image_sizes, lengths):
            yield _TensorType((1, channels, *sizes), float_dtype)
    elif re.search(r"\bEmbedding(Bag)?\b", class_names):
        for length in (_TOKENS, *lengths):
            yield _TensorType((1, length), "int64")
    elif re.search(r"\b(LSTM|GRU|RNN|MultiheadAttention)\b", class_names):
        yield _TensorType((1, _TOKENS, weight_shape[-1]), float_dtype)
    elif re.search(r"\b(Linear|LayerNorm|RMSNorm|\w+Cell)\b", class_names):
        features = weight_shape[-1]
        yield _TensorType((1, features), float_dtype)
        yield _TensorType((1, _TOKENS, features), float_dtype)
        for channels in (1, 3):  # an image that the model flattens itself
            size = round((features / channels) ** 0.5)
            yield _TensorType((1, channels, size, size), float_dtype)


def _weight_shape(layer: nn.Module) -> tuple[int, ...] | None:
    """Get the shape of the weight that the layer applies to its input."""
    for name in ("weight", "weight_ih_l0", "weight_ih", "in_proj_weight"):
        weight = getattr(layer, name, None)
        if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight):
            return weight.shape
    return None


def _spatial_sizes(rank: int, image_sizes: Sequence[int], lengths: Sequence[int]) -> list[tuple[int, ...]]:
    if rank == 1:
        return [(length,) for length in lengths]
    if rank == 2:
        return [(size, size) for size in image_sizes]
    return [(16, size, size) for size in (32, 16, 112, 224)]
