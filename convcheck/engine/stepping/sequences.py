"""The sequences of calls that a check is tried on, each with the reference's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.data.generator import generate
from convcheck.data.sample import Sample
from convcheck.sources.opening import OpenModel
from convcheck.state import State, goes_with
from convcheck.tensors import Tensors, specs_of

PROBED_CALLS = 6
_LONGEST_PROMPT = 4100
_PADDED_LENGTH = 7
_END = "max_position_embeddings"


@dataclass(frozen=True)
class Opening:
    """How a sequence begins. A language model writes its later calls itself, and so has no `frames`."""

    name: str
    first: Tensors
    calls: int
    frames: tuple[Tensors, ...] = ()


def of_sample(sample: Sample, steps: int, state: State) -> Opening:
    if state.tokens is None:
        return Opening(sample.name, sample.inputs, 1 + len(sample.later), sample.later)
    return _within_limit(Opening(sample.name, sample.inputs, steps), state)


def first_probe(model: OpenModel, state: State, seen: Sequence[Tensors]) -> Opening:
    """Continue the first sample: with its own tokens, or with the next samples as frames."""
    first = model.first.inputs
    if state.tokens is not None:
        return _within_limit(Opening("decode", first, PROBED_CALLS), state)
    frames = [inputs for inputs in seen if specs_of(inputs) == specs_of(first)] or [first]
    if (domains := model.dataset.domains) is not None:
        frames = [generate(specs_of(first), domains, model.sample_options.seed, n) for n in range(PROBED_CALLS)]
    return Opening("stream", first, PROBED_CALLS, tuple(frames[n % len(frames)] for n in range(1, PROBED_CALLS)))


def edge_probes(first: Tensors, state: State) -> Iterator[Opening]:
    """Decode a batch that is padded on the left, and across each of the model's limits."""
    if state.tokens is None:
        return
    masks = [name for name in first if "mask" in name and _is_like_tokens(first, state.tokens, name)]
    if masks:
        padded = _resized(first, state.tokens, 2, _PADDED_LENGTH)
        padded[masks[0]][0, : _PADDED_LENGTH // 2] = 0
        yield _within_limit(Opening("decode with padding", padded, PROBED_CALLS), state)
    for name, limit in state.limits.items():
        length = limit - (PROBED_CALLS - 1 if name == _END else PROBED_CALLS // 2)
        if length <= _LONGEST_PROMPT:
            prompt = _resized(first, state.tokens, 1, max(length, 1))
            yield _within_limit(Opening(f"decode at {name}={limit}", prompt, PROBED_CALLS), state)


def _within_limit(opening: Opening, state: State) -> Opening:
    if state.tokens is None or _END not in state.limits:
        return opening
    room = state.limits[_END] - opening.first[state.tokens].shape[1]
    return Opening(opening.name, opening.first, min(opening.calls, max(room, 0) + 1))


def _is_like_tokens(inputs: Tensors, tokens: str, name: str) -> bool:
    return goes_with(tokens, name) and inputs[name].shape == inputs[tokens].shape


def _resized(inputs: Tensors, tokens: str, rows: int, length: int) -> Tensors:
    """Draw a prompt from the tokens of the sample, with nothing masked."""
    random = np.random.default_rng(length)
    resized = {}
    for name, array in inputs.items():
        if not goes_with(tokens, name):
            resized[name] = array[np.arange(rows) % len(array)]
        elif not _is_like_tokens(inputs, tokens, name):
            resized[name] = array
        elif "position" in name:
            resized[name] = np.tile(np.arange(length, dtype=array.dtype), (rows, 1))
        else:
            resized[name] = (
                np.ones((rows, length), array.dtype) if "mask" in name else random.choice(array.ravel(), (rows, length))
            )
    return resized
