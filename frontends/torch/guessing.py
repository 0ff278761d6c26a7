"""Inputs that a module might take, from its trace or from its first layers."""

import dataclasses
import io
import itertools
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from convcheck.tensors import TensorSpec

Guess = tuple[TensorSpec, ...]
_Form = tuple[tuple[int, ...], str]

_TOKENS = 16
_LAYERS_TRIED = 4
_USUAL_SIDES = (224, 32, 28, 64, 8, 16, 128, 96, 256, 299, 384, 512)
_USUAL_LENGTHS = (128, 64, 32, 256, 100, 1024, 3000, 16000)
_LARGEST_SEARCHED = 320
_STORAGES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64"}
_STORAGES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool"}


def guess_inputs(module: nn.Module, inputs: Sequence[TensorSpec], floats: str) -> list[Guess]:
    """The usual sizes for each of the first layers; then every size, for a model that flattens at one only."""
    names = [spec.name for spec in inputs if not spec.optional] or [spec.name for spec in inputs[:1]]
    side = getattr(module, "image_size", None)
    sides = ((side,) if isinstance(side, int) else ()) + _USUAL_SIDES
    per_layer = (list(_forms(layer, floats, sides, _USUAL_LENGTHS)) for layer in module.modules())
    usual: list[list[_Form]] = [*itertools.islice(filter(None, per_layer), _LAYERS_TRIED), [((1, 3, 224, 224), floats)]]
    every = range(1, _LARGEST_SEARCHED + 1)
    rare = next(filter(None, (list(_forms(layer, floats, every, every)) for layer in module.modules())), [])

    def same_for_all(forms: Sequence[_Form]) -> Iterator[Guess]:
        for form in forms:
            for masks in ("int64", "bool", floats) if any("mask" in name for name in names) else ("",):
                yield tuple(_spec(name, form, masks) for name in names)

    mixed = itertools.product(dict.fromkeys(forms[0] for forms in usual), repeat=len(names))
    guesses = [
        *same_for_all(usual[0]),
        *(
            tuple(TensorSpec(n, *form) for n, form in zip(names, forms, strict=True))
            for forms in itertools.islice(mixed, 125)
        ),
        *same_for_all([form for forms in usual[1:] for form in forms]),
        *same_for_all(rare),
    ]
    return list(dict.fromkeys(guesses))


def _spec(name: str, form: _Form, masks: str) -> TensorSpec:
    return TensorSpec(name, form[0][:2], masks) if "mask" in name else TensorSpec(name, *form)


def _forms(layer: Any, floats: str, sides: Sequence[int], lengths: Sequence[int]) -> Iterator[_Form]:
    """It goes by names and weights, which are all that TorchScript keeps of a layer."""
    kinds = " ".join([getattr(layer, "original_name", ""), *(base.__name__ for base in type(layer).__mro__)])
    weights = (getattr(layer, name, None) for name in ("weight", "weight_ih_l0", "weight_ih", "in_proj_weight"))
    shape = next((w.shape for w in weights if isinstance(w, Tensor) and not nn.parameter.is_lazy(w)), None)
    if shape is None:
        return
    if spatial := re.search(r"\b(Conv|ConvTranspose|BatchNorm|InstanceNorm)([123])d\b", kinds):
        channels = shape[1] * getattr(layer, "groups", 1) if spatial[1] == "Conv" else shape[0]
        if spatial[0] == "BatchNorm1d":
            yield (1, channels), floats
        rank = int(spatial[2])
        sizes: dict[int, list[tuple[int, ...]]] = {
            1: [(n,) for n in lengths],
            2: [(n, n) for n in sides],
            3: [(16, n, n) for n in (32, 16, 112, 224)],
        }
        yield from (((1, channels, *size), floats) for size in sizes[rank])
    elif re.search(r"\bEmbedding(Bag)?\b", kinds):
        yield from (((1, n), "int64") for n in (_TOKENS, *lengths))
    elif re.search(r"\b(LSTM|GRU|RNN|MultiheadAttention)\b", kinds):
        yield (1, _TOKENS, shape[-1]), floats
    elif re.search(r"\b(Linear|LayerNorm|RMSNorm|\w+Cell)\b", kinds):
        yield from ((size, floats) for size in [(1, shape[-1]), (1, _TOKENS, shape[-1])])
        for channels in (1, 3):  # an image that the model flattens itself
            side = round((shape[-1] / channels) ** 0.5)
            yield (1, channels, side, side), floats


def traced_inputs(archive: Path | io.BytesIO, inputs: Sequence[TensorSpec]) -> Guess | None:
    """The shapes that a TorchScript archive was traced with."""
    with zipfile.ZipFile(archive) as members:
        name = next((name for name in members.namelist() if name.endswith("/traced_inputs.pkl")), None)
        if name is None:
            return None
        try:
            traced = _ShapeReader(io.BytesIO(members.read(name))).load().get("forward", [])
        except pickle.UnpicklingError:
            return None
    if len(traced) != len(inputs) or not all(isinstance(spec, TensorSpec) for spec in traced):
        return None
    return tuple(dataclasses.replace(spec, name=own.name) for spec, own in zip(traced, inputs, strict=True))


class _ShapeReader(pickle.Unpickler):
    """Reads each tensor as a `TensorSpec`, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _offset, shape, *_: TensorSpec("", tuple(shape), dtype)
        if name in ("restore_type_tag", "OrderedDict"):
            return lambda value=None, *_: value
        if name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1]
