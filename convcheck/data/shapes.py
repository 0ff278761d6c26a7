"""`--input`, and the shapes to try where the user gave none."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from convcheck.errors import UsageError, listing, suggestion
from convcheck.plugins import Description
from convcheck.tensors import TensorSpec, show_shape, specs_of

Specs = tuple[TensorSpec, ...]

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64", "float": "float32"}
_DEFAULT_BATCH = 2
# Sizes for the other dynamic dimensions, as (length of a sequence, side of an image).
_SIZES = ((16, 64), (128, 224), (32, 32), (8, 256), (1024, 28), (16000, 640), (2, 2))


def parse_input(text: str) -> TensorSpec:
    """`[NAME:]1x3x224x224[:DTYPE]`, read from the right because names may hold colons. No name gives ""."""
    parts = text.split(":")
    dtype = (
        _dtype(parts.pop(), text)
        if len(parts) > 1 and _shape(parts[-1]) is None and _shape(parts[-2]) is not None
        else None
    )
    shape = _shape(parts.pop())
    if shape is None:
        raise UsageError(f"--input '{text}' has no shape of positive sizes. Write [NAME:]1x3x224x224[:DTYPE].")
    return TensorSpec(":".join(parts), shape, dtype)


def _shape(text: str) -> tuple[int, ...] | None:
    if text == "scalar":
        return ()
    return tuple(map(int, re.split("[x×]", text))) if re.fullmatch(r"[1-9]\d*([x×][1-9]\d*)*", text, re.ASCII) else None


def _dtype(word: str, text: str) -> str:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        dtype = np.dtype(_DTYPE_ALIASES.get(word, word))
        if dtype.kind in "fiub" or dtype.name == "bfloat16":
            return dtype.name
    raise UsageError(
        f"--input '{text}' ends in '{word}', which is no shape or type. Use a type such as float32 or int64."
    )


def apply_inputs(inputs: Specs, given: Sequence[TensorSpec]) -> Specs:
    """The model's inputs, narrowed by `--input`. Those without a name go to the others in order."""
    specs = {spec.name: spec for spec in inputs}
    named = [spec.name for spec in given if spec.name]
    if len(set(named)) < len(named):
        raise UsageError(f"--input names an input twice ({listing(named)}). Give each once.")
    free = (name for name in list(specs) if name not in named)
    for wish in given:
        name = wish.name or next(free, None)
        if name is None:
            raise UsageError(
                f"there are {len(given)} --input for a model that has {len(specs)}: {listing(specs)}. Give fewer."
            )
        if name not in specs:
            raise UsageError(
                f"the model has no input '{name}'.{suggestion(name, specs)} Its inputs are: {listing(specs)}."
            )
        own = specs[name]
        if not own.admits(wish.shape or ()):
            raise UsageError(
                f"--input gives '{name}' the shape {show_shape(wish.shape)}; the model wants {show_shape(own.shape)}. "
                "Change it, or leave --input out."
            )
        if own.dtype and wish.dtype not in (None, own.dtype):
            raise UsageError(f"--input makes '{name}' {wish.dtype}; the model wants {own.dtype}. Leave the type out.")
        specs[name] = TensorSpec(name, wish.shape, own.dtype or wish.dtype)
    return tuple(specs.values())


def candidates(
    model: Description, inputs: Specs, batch_size: int | None, guess: Callable[[], Sequence[Specs]]
) -> Iterator[tuple[Specs, str]]:
    """Complete inputs to try, the likeliest first, each with where its shapes came from.

    `inputs` is the model's, narrowed by `--input`.
    """
    needed = tuple(spec for spec in inputs if not spec.optional) or inputs[:1]
    for spec in needed:
        if (
            batch_size
            and spec.shape
            and isinstance(spec.shape[0], int)
            and spec.shape[0] != batch_size
            and spec is needed[0]
        ):
            raise UsageError(f"input '{spec.name}' has a fixed batch of {spec.shape[0]}. Leave --batch-size out.")
    given = [spec for spec, own in zip(inputs, model.inputs, strict=True) if spec != own]
    complete = all(spec.fixed_shape is not None for spec in needed)
    origin = "" if complete and given else "taken from the model"
    seen: set[Specs] = set()
    for hint, how in _hints(model, needed, given, guess):
        hinted = {spec.name: spec for spec in hint}
        specs = tuple(_filled(spec, hinted.get(spec.name), batch_size) for spec in needed)
        if specs not in seen and all(spec.fixed_shape is not None and spec.dtype for spec in specs):
            seen.add(specs)
            yield specs, origin if complete else how


def _hints(
    model: Description, needed: Specs, given: Sequence[TensorSpec], guess: Callable[[], Sequence[Specs]]
) -> Iterator[tuple[Specs, str]]:
    own = {spec.name: spec for spec in model.inputs}
    if given and all(own[spec.name].shape is not None for spec in needed):
        yield from _sized([own[spec.name] for spec in needed], given)
    if model.example is not None:
        yield specs_of(model.example), "taken from the model's example"
    if model.declared is not None:
        yield model.declared, "taken from the model's trace"
    if all(spec.shape is not None and spec.dtype for spec in needed):
        yield from _sized(needed, given)
        return
    guesses = guess()
    shape = given[0].shape if given else None
    types = [[spec.dtype] if spec.dtype else _types(spec, guesses, model.float_dtype) for spec in needed]
    for choice in itertools.islice(itertools.product(*types), 27 if given else 0):
        yield (tuple(TensorSpec(s.name, shape, t) for s, t in zip(needed, choice, strict=True)), "like that of --input")
    for hint in guesses:
        yield hint, "inferred from the first layer"


def _types(spec: TensorSpec, guesses: Sequence[Specs], floats: str) -> list[str | None]:
    guessed = [other.dtype for hint in guesses[:1] for other in hint if other.name == spec.name]
    return list(dict.fromkeys([*guessed, floats, "int64", "bool"]))


def _sized(specs: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> Iterator[tuple[Specs, str]]:
    """A size for each dynamic dimension: the same for one name, and as `--input` has it where that says."""
    wishes = {spec.name: spec.shape or () for spec in given}
    for batch, (length, side) in itertools.product((_DEFAULT_BATCH, 1), _SIZES):
        sizes: dict[str | int, int] = {}
        for spec in specs:
            for axis, (dim, size) in enumerate(zip(spec.shape or (), wishes.get(spec.name, ()), strict=False)):
                if not isinstance(dim, int) and isinstance(size, int):
                    sizes[dim or axis] = sizes[axis] = size
        filled = []
        for spec in specs:
            dims = spec.shape or ()
            shape = []
            for axis, dim in enumerate(dims):
                is_channels = len(dims) == 4 and axis == 1 and "chan" in str(dim).lower()
                usual = batch if axis == 0 else 3 if is_channels else side if len(dims) > 3 else length
                shape.append(dim if isinstance(dim, int) else sizes.setdefault(dim or axis, sizes.get(axis, usual)))
            filled.append(dataclasses.replace(spec, shape=tuple(shape)))
        yield tuple(filled), "taken from the model, with sizes chosen for its dynamic dimensions"


def _filled(spec: TensorSpec, hint: TensorSpec | None, batch_size: int | None) -> TensorSpec:
    if spec.fixed_shape is not None or hint is None or hint.shape is None:
        return TensorSpec(spec.name, spec.shape, spec.dtype or (hint.dtype if hint else None))
    is_free = hint.shape and (spec.shape is None or not isinstance(spec.shape[0], int))
    shape = (batch_size, *hint.shape[1:]) if batch_size and is_free else hint.shape
    return TensorSpec(spec.name, shape, spec.dtype or hint.dtype)
