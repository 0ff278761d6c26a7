"""Checking the arguments that the commands share."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from convcheck.data.reading import check_data
from convcheck.data.shapes import parse_input
from convcheck.errors import UsageError
from convcheck.files import require_readable
from convcheck.judge.allowance import Tolerance
from convcheck.plugins import LoadOptions
from convcheck.run.feeding import Feeding
from convcheck.run.spec import Spec, parse_specs
from convcheck.tensors import spell_shape

Location = str | os.PathLike[str]
Inputs = str | Iterable[str] | Mapping[str, tuple[int, ...]]


def specs_of_backends(backends: str | Iterable[str]) -> list[Spec]:
    texts = [backends] if isinstance(backends, str) else list(backends)
    return list({spec.text: spec for text in texts for spec in parse_specs(text)}.values())


def load_options(trust_code: bool, weights: Location | None) -> LoadOptions:
    if weights is not None:
        require_readable(Path(weights), "--weights")
    return LoadOptions(trust_code, None if weights is None else Path(weights))


def feeding_of(data: Any, inputs: Inputs, samples: int | None, batch_size: int | None, seed: int) -> Feeding:
    for flag, number, least in (("--samples", samples, 1), ("--batch-size", batch_size, 1), ("--seed", seed, 0)):
        if number is not None and number < least:
            raise UsageError(f"{flag} cannot be {number}. Give {least} or more.")
    if isinstance(inputs, Mapping):
        inputs = [f"{name}:{spell_shape(shape)}" for name, shape in inputs.items()]
    specs = [parse_input(text) for text in ([inputs] if isinstance(inputs, str) else inputs)]
    if data is not None:
        check_data(data)
    return Feeding(data, specs, samples, batch_size, seed)


def tolerance_of(atol: float | None, rtol: float | None) -> Tolerance | None:
    for flag, number in (("--atol", atol), ("--rtol", rtol)):
        if number is not None and not 0 <= number < math.inf:
            raise UsageError(f"{flag} cannot be {number}. Give a finite number, 0 or more.")
    return None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)


def checked_timeout(timeout: float) -> float:
    if not timeout > 0:
        raise UsageError(f"--timeout cannot be {timeout}. Give a positive number of seconds.")
    return timeout
