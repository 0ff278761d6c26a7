"""Pairing a port's inputs and outputs with the source's."""

import contextlib
import shlex
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from convcheck.errors import Crashed, Failed, UsageError, listing
from convcheck.plugins import Description, Runner
from convcheck.tensors import Array, Tensors, TensorSpec, show_shape

_LAYOUTS: dict[str, tuple[int, int]] = {"channels-last": (1, -1), "channels-first": (-1, 1)}
"""The move of the channel axis that takes the source's layout to the port's."""


class Pairing:
    """By `renamed`, then by name, then by position where shapes leave no doubt. The first sample decides."""

    def __init__(self, label: str, port: Description, renamed: Mapping[str, str]) -> None:
        self._label, self._port, self._renamed = label, port, renamed
        self._inputs: dict[str, TensorSpec] | None = None
        self._outputs: dict[str, str] | None = None
        self._layout: str | None = None
        self._moved: set[str] = set()
        self.notes: tuple[str, ...] = ()

    def run(self, runner: Runner, inputs: Tensors, reference: Tensors) -> Tensors:
        """The port's outputs, under the names and in the layout of the reference."""
        results = self._first_run(runner, inputs) if self._inputs is None else runner(self.feed(inputs))
        if self._outputs is None:
            self._outputs = self.pair_outputs(results, reference)
        paired = {ours: theirs for ours, theirs in self._outputs.items() if theirs in results and ours in reference}
        return {ours: self._restored(results[theirs], reference[ours]) for ours, theirs in paired.items()}

    def _first_run(self, runner: Runner, inputs: Tensors) -> Tensors:
        self._inputs = self._pair_inputs(inputs)
        for name, spec in self._inputs.items():
            if not spec.admits(inputs[name].shape):
                self._layout = _layout_admitted(spec, inputs[name])
                if self._layout is None:
                    raise Failed(
                        f"its input '{spec.name}' has shape {show_shape(spec.shape)}, "
                        f"and the sample has {show_shape(inputs[name].shape)}"
                    )
                self._moved.add(name)
        try:
            results = runner(self.feed(inputs))
        except Crashed as error:
            results = self._in_another_layout(runner, inputs, error)
        if self._layout:
            self.notes += (
                f"it is {self._layout}: {listing(sorted(self._moved))} went in, and maps came out, transposed",
            )
        return results

    def _in_another_layout(self, runner: Runner, inputs: Tensors, error: Crashed) -> Tensors:
        """A port that declares no shapes can only show its layout by running."""
        assert self._inputs is not None
        maps = [name for name, spec in self._inputs.items() if spec.shape is None and inputs[name].ndim > 2]
        if maps and not self._layout:
            shape = max((inputs[name].shape for name in maps), key=len)
            self._moved = {name for name in maps if inputs[name].ndim == len(shape)}
            # The shorter of the two axes is the likelier to hold the channels.
            for self._layout in sorted(_LAYOUTS, key=lambda layout: shape[_LAYOUTS[layout][0]]):
                with contextlib.suppress(Crashed):
                    return runner(self.feed(inputs))
        raise error

    def feed(self, inputs: Tensors) -> Tensors:
        assert self._inputs is not None
        feed = {}
        for name, spec in self._inputs.items():
            array = _moved(inputs[name], self._layout) if name in self._moved else inputs[name]
            feed[spec.name] = self._cast(array, spec)
        return feed

    def _cast(self, array: Array, spec: TensorSpec) -> Array:
        """Ports often narrow an input's type, as from int64 token ids to int32."""
        if spec.dtype in (None, array.dtype.name):
            return array
        cast = array.astype(np.dtype(spec.dtype))
        if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
            raise Failed(
                f"its input '{spec.name}' is {spec.dtype}, which cannot hold the sample's {array.dtype} values"
            )
        if (note := f"its input '{spec.name}' is {spec.dtype}, so the {array.dtype} data is cast") not in self.notes:
            self.notes += (note,)
        return cast

    def _restored(self, result: Array, reference: Array) -> Array:
        if self._layout and result.ndim == reference.ndim > 2 and result.shape == _moved(reference, self._layout).shape:
            return np.moveaxis(result, *reversed(_LAYOUTS[self._layout]))
        return result

    def _pair_inputs(self, inputs: Tensors) -> dict[str, TensorSpec]:
        specs = {spec.name: spec for spec in self._port.inputs}
        if not specs and self._port.positional:  # It takes **kwargs.
            return {name: TensorSpec(self._renamed.get(name, name)) for name in inputs}

        def fits(ours: str, theirs: str) -> bool:
            spec, array = specs[theirs], inputs[ours]
            same_kind = spec.dtype is None or (np.dtype(spec.dtype).kind in "iub") == (array.dtype.kind in "iub")
            return same_kind and (spec.admits(array.shape) or _layout_admitted(spec, array) is not None)

        required = [name for name, spec in specs.items() if not spec.optional]
        spare = [name for name in specs if name not in required and (name in inputs or name in self._renamed.values())]
        offered = [name for name in specs if name in required or name in spare]
        offered += [name for name in specs if name not in offered][: max(len(inputs) - len(offered), 0)]
        pairs = self._pair("input", list(inputs), offered, fits)
        if unfed := [name for name in required if name not in pairs.values()]:
            raise UsageError(
                f"{self._label} needs the input {listing(unfed)}, which the source lacks. Give it a default."
            )
        if unread := [name for name in inputs if name not in pairs]:
            self.notes += (f"it has no input for {listing(unread)}",)
        return {name: specs[pairs[name]] for name in inputs if name in pairs}

    def pair_outputs(self, results: Tensors, reference: Tensors) -> dict[str, str]:
        def fits(ours: str, theirs: str) -> bool:
            restored = self._restored(results[theirs], reference[ours])
            return (restored.shape, restored.dtype) == (reference[ours].shape, reference[ours].dtype)

        pairs = self._pair("output", list(reference), list(results), fits)
        if extra := [name for name in results if name not in pairs.values()]:
            self.notes += (f"outputs that the source lacks were not compared: {listing(extra)}",)
        return pairs

    def _pair(
        self, what: str, ours: Sequence[str], theirs: Sequence[str], fits: Callable[[str, str], bool]
    ) -> dict[str, str]:
        pairs = {name: self._renamed[name] for name in ours if name in self._renamed}
        for name, other in pairs.items():
            if other not in theirs:
                raise UsageError(
                    f"--map {name}={other}: {self._label} has no {what} '{other}'. It has: {listing(theirs)}."
                )
        pairs |= {name: name for name in ours if name in theirs and name not in pairs and name not in pairs.values()}
        left = [name for name in ours if name not in pairs]
        free = [name for name in theirs if name not in pairs.values()]
        in_order = self._port.positional and (what == "input" or all(n.startswith("output") for n in free))
        if in_order and len(left) == len(free):
            return pairs | dict(zip(left, free, strict=True))
        options = {name: [other for other in free if fits(name, other)] for name in left}
        for name, others in options.items():
            if len(others) == 1 and sum(others[0] in rivals for rivals in options.values()) == 1:
                pairs[name] = others[0]
        left = [name for name in left if name not in pairs]
        free = [name for name in free if name not in pairs.values()]
        if len(left) == len(free) == 1 or not any(options[name] for name in left):
            pairs |= zip(left, free, strict=False) if len(left) == len(free) else {}
        elif in_order:
            pairs |= zip(left, free, strict=False)
        else:
            flags = " ".join(f"--map {shlex.quote(f'{a}={b}')}" for a, b in zip(left, free, strict=False))
            raise UsageError(
                f"neither names nor shapes tell which {what} of {self._label} ({listing(free)}) is which of the "
                f"source's ({listing(left)}). If they are in this order, pass: {flags}"
            )
        if renamed := [f"{a}={b}" for a, b in pairs.items() if a != b and a not in self._renamed and len(ours) > 1]:
            self.notes += (f"{what}s paired by shape and position: {listing(renamed)}",)
        return pairs


def _moved(array: Array, layout: str | None) -> Array:
    return array if layout is None else np.moveaxis(array, *_LAYOUTS[layout])


def _layout_admitted(spec: TensorSpec, array: Array) -> str | None:
    return next((layout for layout in _LAYOUTS if array.ndim > 2 and spec.admits(_moved(array, layout).shape)), None)
