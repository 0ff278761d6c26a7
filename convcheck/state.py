"""What a model keeps from one call to the next, and the calls that continue a sample."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from convcheck.tensors import Tensors

CACHE_NAMES = ("cache", "past_key_values")
"""For the argument that takes a language model's cache, and the key of the result that holds it."""
PAST, BUFFER = "past.", "buffer."
"""The names of the inputs that take a cache, or a buffer, start with these."""
DECODER = "decoder_"
"""The names of an encoder-decoder's inputs start with this, if they go to its decoder."""


def cache_argument(parameters: Container[str]) -> str | None:
    return next((name for name in CACHE_NAMES if name in parameters), None)


def place_in_cache(output: str) -> str | None:
    """`cache.0.key`, `past_key_values.0.key` and `present.0.key` all have `.0.key`. Any other output has None."""
    name, dot, rest = output.partition(".")
    return f"{dot}{rest}" if dot and name in (*CACHE_NAMES, "present") else None


def goes_with(tokens: str, name: str) -> bool:
    """Tell whether an input moves on with the tokens. Those of an encoder stay as they are."""
    return name.startswith(DECODER) or not tokens.startswith(DECODER)


def is_lifted(name: str) -> bool:
    return name.startswith((PAST, BUFFER))


@dataclass(frozen=True)
class State:
    """A model's state, as further inputs and outputs that `Source.run` and `Source.translate` accept."""

    links: Mapping[str, str] = field(default_factory=dict)
    """For each output that holds state, the input that takes it in the next call."""
    initial: Tensors = field(default_factory=dict)
    """Those inputs in the first call. It is empty if that call takes none, as with a cache."""
    tokens: str | None = None
    """A language model's input of tokens. `scores` is the output that ranks the next token, if it has one."""
    scores: str | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    """The lengths at which it changes its behaviour or ends, such as a sliding window, by name."""
    is_lifted: bool = True
    """If not, the model can be stepped only in its own framework, and has no graph for a later call."""
    obstacle: str = ""
    """Why its calls cannot be continued, if so."""

    def has_graph_after(self, first: Tensors) -> bool:
        """A prompt that fills a sliding window leaves a cache whose length no longer tells the position."""
        windows = [size for name, size in self.limits.items() if name in ("sliding_window", "attention_chunk_size")]
        return self.is_lifted and (self.tokens is None or all(first[self.tokens].shape[1] < size for size in windows))

    def carried(self, outputs: Tensors) -> Tensors:
        return {name: outputs[output] for output, name in self.links.items() if output in outputs}


class Call(Tensors):
    """The inputs of a call that is not the first of its sequence, without the state."""

    earlier: tuple[Tensors, ...] = ()

    @classmethod
    def after(cls, earlier: list[Tensors], inputs: Tensors) -> "Call":
        call = cls(inputs)
        call.earlier = tuple(map(dict, earlier))
        return call


def next_token_call(state: State, calls: list[Tensors], outputs: Tensors) -> Tensors:
    """Continue greedily from the outputs of the last call. A model with no scores gets its prompt's tokens again."""
    assert state.tokens is not None
    prompt, last = calls[0][state.tokens], calls[-1]
    tokens = prompt[:, (len(calls) - 1) % prompt.shape[1]]
    if state.scores is not None:
        tokens = outputs[state.scores][:, -1].astype(np.float32).argmax(-1)
    call = {}
    for name, array in last.items():
        if name == state.tokens:
            call[name] = tokens[:, None].astype(array.dtype)
        elif not goes_with(state.tokens, name):
            call[name] = array
        elif "mask" in name and array.ndim == 2:
            call[name] = np.concatenate([array, np.ones_like(array[:, :1])], axis=1)
        elif "position" in name:
            call[name] = array[..., -1:] + 1
        else:
            call[name] = array[:, -1:] if array.shape[:2] == last[state.tokens].shape else array
    return call
