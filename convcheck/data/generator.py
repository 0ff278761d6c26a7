"""Seeded inputs that are valid and not trivial."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from convcheck.data.domains import Domain
from convcheck.errors import UsageError
from convcheck.tensors import Array, Tensors, TensorSpec, is_float

_LARGEST_INPUT = 1 << 30
_USUAL_INTEGERS = 8
_FEWEST_TO_VARY = 256


def generate(specs: Sequence[TensorSpec], domains: Mapping[str, Domain], seed: int, number: int) -> Tensors:
    """Sample `number`, which is the same however many are drawn."""
    return {
        spec.name: _draw(
            spec, domains.get(spec.name, Domain()), number, np.random.default_rng([seed, number, position])
        )
        for position, spec in enumerate(specs)
    }


def _draw(spec: TensorSpec, domain: Domain, number: int, random: np.random.Generator) -> Array:
    shape, dtype = spec.fixed_shape or (), np.dtype(spec.dtype)
    if math.prod(shape) > _LARGEST_INPUT:
        raise UsageError(f"input {spec} has more than {_LARGEST_INPUT:,} elements to generate. Give a smaller --input.")
    is_bounded = math.isfinite(domain.high)
    if (
        shape
        and shape[-1] > 1
        and (re.search(r"mask(s|\b|_)", spec.name.lower()) or (domain.is_flag and not is_bounded))
    ):
        values = _mask(shape, "padding" in spec.name.lower(), random)
    elif dtype.kind == "b":
        values = random.integers(0, 2, shape)
    elif is_float(dtype) and is_bounded:
        values = random.uniform(domain.low, domain.high, shape)
    elif is_float(dtype):
        values = random.standard_normal(shape, np.float32)
        values = _varied(values, random) if number and values.size > _FEWEST_TO_VARY else values
        values = domain.low + np.abs(values) if math.isfinite(domain.low) else values
    else:
        limits = np.iinfo(dtype.name)
        # A byte is a pixel, and takes its whole range.
        reach = limits.max if dtype.itemsize == 1 else _USUAL_INTEGERS
        low = max(math.ceil(domain.low) if math.isfinite(domain.low) else -reach, limits.min)
        values = random.integers(low, min(int(domain.high) if is_bounded else reach, limits.max), shape, endpoint=True)
    return np.asarray(values).astype(dtype)


def _varied(values: Array, random: np.random.Generator) -> Array:
    """Large draws all have the same statistics, and would all look alike to a model that pools them."""
    channels = values.shape[:2] + (1,) * (values.ndim - 2) if values.ndim > 2 else ()
    return np.asarray(
        values * random.uniform(0.6, 1.4) + random.uniform(-0.3, 0.3) + random.uniform(-0.3, 0.3, channels)
    )


def _mask(shape: tuple[int, ...], marks_padding: bool, random: np.random.Generator) -> Array:
    """Each row keeps a leading part, of at least half. Some row, if not each, has padding."""
    length = shape[-1]
    kept = random.integers((length + 1) // 2, length, (*shape[:-1], 1), endpoint=True)
    kept.flat[-1] = min(kept.flat[-1], length - 1)
    return np.asarray((np.arange(length) < kept) != marks_padding)
