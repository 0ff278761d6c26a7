"""A decoder's file, whose inputs `past_key_values.N.key` take its outputs `present.N.key` of the call before."""

from collections.abc import Sequence

import numpy as np

from convcheck.state import State
from convcheck.tensors import Tensors, TensorSpec

_PRESENT, _PAST = "present", "past_key_values"
_POSITIONS = "position_ids"
_USES_CACHE = "use_cache_branch"


class Decoder:
    """It supplies the inputs that a port has and its source lacks: the cache, the positions and the branch."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> None:
        self._specs = {spec.name: spec for spec in inputs}
        links = {output: output.replace(_PRESENT, _PAST, 1) for output in outputs if output.startswith(_PRESENT)}
        links = {output: name for output, name in links.items() if name in self._specs and _grows(self._specs[name])}
        is_decoder = bool(links) and "input_ids" in self._specs
        self.state = State(links, tokens="input_ids") if is_decoder else None
        self.supplied = {*links.values(), _POSITIONS, _USES_CACHE} & self._specs.keys() if is_decoder else set()

    def completed(self, inputs: Tensors) -> Tensors:
        """Add what is missing. With no cache among the inputs, this is the first call."""
        missing = self.supplied - inputs.keys()
        if self.state is None or not missing:
            return inputs
        rows, length = inputs["input_ids"].shape
        added = {}
        for name in missing - {_POSITIONS, _USES_CACHE}:
            _, heads, _, width = self._specs[name].shape or ()
            added[name] = np.zeros((rows, int(heads or 0), 0, int(width or 0)), self._specs[name].dtype)
        past = (inputs | added)[next(iter(self.state.links.values()))].shape[2]
        if _POSITIONS in missing:  # A model that is given none counts its cache and its tokens, padding and all.
            added[_POSITIONS] = np.tile(np.arange(past, past + length, dtype=self._specs[_POSITIONS].dtype), (rows, 1))
        if _USES_CACHE in missing:
            added[_USES_CACHE] = np.array([past > 0])
        return inputs | added


def _grows(spec: TensorSpec) -> bool:
    """Tell whether a cache is (rows, heads, length, width), with only its rows and its length free."""
    shape = spec.shape or ()
    return len(shape) == 4 and [isinstance(size, int) for size in shape[1:]] == [True, False, True]
