"""Fitting the user's arrays to the model's inputs."""

import re
from collections.abc import Sequence

import numpy as np

from convcheck.data.sample import Sample
from convcheck.errors import UsageError, counted, listing
from convcheck.tensors import Array, Tensors, TensorSpec, is_float, show_shape, spell_shape

LABELS = "labels"


class Fitter:
    def __init__(self, inputs: Sequence[TensorSpec], float_dtype: str, notes: dict[str, None]) -> None:
        self.specs = {spec.name: spec for spec in inputs}
        self._required = [spec.name for spec in inputs if not spec.optional]
        self._float_dtype = float_dtype
        self.notes = notes

    def roles(self, keys: Sequence[str], where: str) -> dict[str, str | None]:
        """The input that each named array feeds, in the model's order. The labels come last, as None."""
        if keys and all(re.fullmatch(r"arr_\d+", key) for key in keys) and not self.specs.keys() & keys:
            return dict(zip(keys, self.positions(len(keys), where), strict=True))  # from np.savez(path, x, y)
        roles: dict[str, str | None] = {name: name for name in self.specs if name in keys}
        missing = [name for name in self._required if name not in keys]
        extra = [key for key in keys if key not in self.specs and key != LABELS]
        if missing or not roles or (extra and len(roles) < len(self.specs)):
            raise UsageError(
                f"{where} has the arrays {listing(map(repr, keys)) or '(none)'}; the model's inputs are "
                f"{listing(map(repr, self.specs))}. Name the arrays after the inputs."
            )
        if extra:
            self.notes[f"arrays that are not inputs were left out: {listing(extra)}"] = None
        return roles | ({LABELS: None} if LABELS in keys and LABELS not in self.specs else {})

    def positions(self, count: int, where: str, ends_in_classes: bool = False) -> Sequence[str | None]:
        """The input that each of `count` arrays feeds. An extra last one holds the labels.

        So does one that `ends_in_classes`, a number for each row, where it would only fill an optional input.
        """
        fewest = len(self._required) or min(len(self.specs), 1)
        is_extra = count == len(self.specs) + 1 or (ends_in_classes and fewest < count <= len(self.specs))
        if is_extra and count > 1:
            return [*list(self.specs)[: count - 1], None]
        if not fewest <= count <= len(self.specs):
            raise UsageError(
                f"{where} has {counted(count, 'array')}; the model has {counted(fewest, 'input')} "
                f"({listing(self._required or self.specs)}). Give one for each, as in a .npz file."
            )
        return list(self.specs)[:count]

    def stored(self, arrays: Tensors, name: str, expected: Tensors | None, labels: Array | None = None) -> Sample:
        """A sample that another run saved whole. The only input of both need not have the same name."""
        is_single = len(arrays) == 1 == max(len(self._required), 1) and not arrays.keys() & self.specs.keys()
        roles = dict(zip(arrays, self.specs, strict=False)) if is_single else self.roles(list(arrays), name)
        inputs = {role: self.fit(role, arrays[key], name) for key, role in roles.items() if role is not None}
        return Sample(inputs, name, arrays[LABELS] if None in roles.values() else labels, expected)

    def fit(self, name: str, array: Array, where: str) -> Array:
        spec = self.specs[name]
        if not spec.admits(array.shape):
            raise self.misfit(name, array.shape, where)
        if array.dtype.kind not in "fiub" and not is_float(array.dtype):
            raise UsageError(f"input '{name}' in {where} holds {array.dtype} values. Give real numbers.")
        wanted = np.dtype(spec.dtype or (self._float_dtype if is_float(array.dtype) else array.dtype.name))
        return np.asarray(self._cast(name, array, wanted, where), order="C")

    def misfit(self, name: str, shape: tuple[int, ...], where: str) -> UsageError:
        wanted = self.specs[name].shape
        moved = len(shape) > 2 and TensorSpec(name, (None, *(wanted or ())[1:])).admits(
            (shape[0], shape[-1], *shape[1:-1])
        )
        remedy = "Move its channels to the second axis" if moved else f"Give it the shape {spell_shape(wanted)}"
        return UsageError(
            f"input '{name}' in {where} has shape {show_shape(shape)}; the model wants {show_shape(wanted)}. {remedy}."
        )

    def _cast(self, name: str, array: Array, wanted: np.dtype, where: str) -> Array:
        """Rounding a float to a narrower float is what any user would do. Nothing else may change a value."""
        if array.dtype == wanted:
            return array
        with np.errstate(all="ignore"):
            cast = array.astype(wanted)
            if is_float(array.dtype) and is_float(wanted):
                lost = np.isfinite(array) & ~np.isfinite(cast)
            else:
                lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
        if lost.any():
            raise UsageError(
                f"input '{name}' in {where} is {array.dtype} and holds {array[lost].flat[0]}, which the model's "
                f"{wanted} cannot hold. Convert the data yourself."
            )
        if array.dtype.name != wanted.name:  # A change of byte order is not worth a note.
            self.notes[f"input '{name}' was cast from {array.dtype.name} to {wanted}"] = None
        return cast
