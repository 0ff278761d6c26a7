"""Generating seeded random inputs that are valid and not trivial."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from convcheck.data.domains import Domain
from convcheck.errors import UsageError
from convcheck.tensors import Array, Tensors, TensorSpec, is_float
from convcheck.workers import memory

_BYTES_PER_ELEMENT = 32
"""The least that a comparison holds for an element of an input: its draw in float64, and a copy for each side."""
_DEFAULT_INTEGER_BOUND = 8
# Float inputs with more elements than this get a random scale and offset, from the second sample on.
_LARGE_INPUT = 256


def generate(specs: Sequence[TensorSpec], domains: Mapping[str, Domain], seed: int, number: int) -> Tensors:
    """Generate sample `number` for this seed. It does not depend on which other samples are generated."""
    inputs = {}
    for position, spec in enumerate(specs):
        random = np.random.default_rng([seed, number, position])
        inputs[spec.name] = _draw(spec, domains.get(spec.name, Domain()), number, random)
    return inputs


def _draw(spec: TensorSpec, domain: Domain, number: int, random: np.random.Generator) -> Array:
    shape = spec.fixed_shape or ()
    dtype = np.dtype(spec.dtype)
    if math.prod(shape) * _BYTES_PER_ELEMENT > memory.total_bytes():
        raise UsageError(f"input {spec} is too large to compare in this machine's memory. Give a smaller --input.")
    if is_mask(spec.name, shape, domain):
        values = _draw_mask(shape, marks_padding(spec.name), random)
    elif dtype.kind == "b":
        values = random.integers(int(domain.low > 0), 1 + int(domain.high >= 1), shape)
    elif is_float(dtype):
        values = _draw_floats(shape, domain, number, random)
    else:
        values = random.integers(*integer_bounds(dtype, domain), shape, endpoint=True)
    return np.asarray(values).astype(dtype)


def is_mask(name: str, shape: tuple[int, ...], domain: Domain) -> bool:
    if not shape or shape[-1] <= 1 or domain.is_given:
        return False
    if re.search(r"mask(s|\b|_)", name.lower()):
        return True
    return domain.is_flag and not math.isfinite(domain.high)


def marks_padding(name: str) -> bool:
    """Tell whether a mask is true where a position is left out, as torch's `key_padding_mask` is."""
    return "padding" in name.lower()


def _draw_mask(shape: tuple[int, ...], is_inverted: bool, random: np.random.Generator) -> Array:
    """Draw an attention mask. Each row keeps at least its first half, and the last row always has some padding."""
    length = shape[-1]
    kept = random.integers((length + 1) // 2, length, (*shape[:-1], 1), endpoint=True)
    kept.flat[-1] = min(kept.flat[-1], length - 1)
    is_kept = np.arange(length) < kept
    return np.asarray(~is_kept if is_inverted else is_kept)


def _draw_floats(shape: tuple[int, ...], domain: Domain, number: int, random: np.random.Generator) -> Array:
    if math.isfinite(domain.high):
        return random.uniform(domain.low, domain.high, shape)
    values: Array = random.standard_normal(shape, np.float32)
    if number > 0 and values.size > _LARGE_INPUT:
        values = _vary_statistics(values, random)
    if math.isfinite(domain.low):
        values = domain.low + np.abs(values)
    return values


def _vary_statistics(values: Array, random: np.random.Generator) -> Array:
    """Apply a random scale and offset, and an offset for each channel.

    Without this, large draws all have the same statistics, and they all look alike to a model that pools them.
    """
    channel_shape = values.shape[:2] + (1,) * (values.ndim - 2) if values.ndim > 2 else ()
    scale = random.uniform(0.6, 1.4)
    offset = random.uniform(-0.3, 0.3)
    channel_offsets = random.uniform(-0.3, 0.3, channel_shape)
    return np.asarray(values * scale + offset + channel_offsets)


def integer_bounds(dtype: np.dtype, domain: Domain) -> tuple[int, int]:
    """Get the least and the largest value that is generated."""
    limits = np.iinfo(dtype.name)
    # A byte is taken to be a pixel, so it gets its whole range.
    bound = limits.max if dtype.itemsize == 1 else _DEFAULT_INTEGER_BOUND
    low = math.ceil(domain.low) if math.isfinite(domain.low) else -bound
    high = int(domain.high) if math.isfinite(domain.high) else bound
    return max(low, limits.min), min(high, limits.max)
