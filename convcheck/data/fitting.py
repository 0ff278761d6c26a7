"""Fitting the user's arrays to the model's inputs."""

import re
from collections.abc import Sequence

import numpy as np

from convcheck.data.sample import Sample
from convcheck.errors import UsageError, counted, listing
from convcheck.tensors import Array, Dim, Tensors, TensorSpec, is_float, show_shape, spell_shape

LABELS = "labels"
EXPECTED = re.compile(r"(expected|reference|ref|outputs?)([._-]?outputs?)?([._-]?\d+)?", re.IGNORECASE)
"""The names under which people save a model's outputs beside its inputs."""
# As in Keras's datasets. The first that a file has is used.
_SPLITS = ("_test", "_val", "_valid", "", "_train")


class Fitter:
    """The model's inputs, with methods that match the user's arrays to them and check and cast each array.

    `float_dtype` is the dtype for floats where an input has none. `notes` is an ordered set of notes for the report.
    """

    def __init__(self, inputs: Sequence[TensorSpec], float_dtype: str, notes: dict[str, None]) -> None:
        self.specs = {spec.name: spec for spec in inputs}
        self.required = [spec.name for spec in inputs if not spec.optional]
        self._float_dtype = float_dtype
        self.notes = notes

    def add_note(self, note: str) -> None:
        self.notes[note] = None

    def match_by_name(self, keys: Sequence[str], where: str) -> dict[str, str | None]:
        """Map each array's name to the input that it feeds, in the model's order. Labels come last and map to None."""
        is_unnamed = all(re.fullmatch(r"arr_\d+", key) for key in keys)  # as np.savez(path, x, y) names them
        if keys and is_unnamed and self.specs.keys().isdisjoint(keys):
            return dict(zip(keys, self.match_by_position(len(keys), where), strict=True))
        if len(self.required) <= 1 and self.specs.keys().isdisjoint(keys) and (found := self._lone_input(keys)):
            return found
        matches: dict[str, str | None] = {name: name for name in self.specs if name in keys}
        missing = [name for name in self.required if name not in keys]
        extra = [key for key in keys if key not in self.specs and key != LABELS]
        if missing or not matches or (extra and len(matches) < len(self.specs)):
            raise UsageError(
                f"{where} has the arrays {listing(map(repr, keys)) or '(none)'}; the model's inputs are "
                f"{listing(map(repr, self.specs))}. Name the arrays after the inputs."
            )
        if extra:
            self.add_note(f"arrays that are not inputs were left out: {listing(extra)}")
        if LABELS in keys and LABELS not in self.specs:
            matches[LABELS] = None
        return matches

    def _lone_input(self, keys: Sequence[str]) -> dict[str, str | None]:
        """Find the array for a model with one input, whatever that is called: the only one, or Keras's `x_test`."""
        if not self.specs:
            return {}
        by_lower_case = {key.lower(): key for key in keys}
        others = [key for key in keys if key != LABELS]
        split = next((split for split in _SPLITS if f"x{split}" in by_lower_case), None)
        if split is None and len(others) != 1:
            return {}
        key = others[0] if split is None else by_lower_case[f"x{split}"]
        labels = LABELS if LABELS in keys else by_lower_case.get(f"y{split}")
        name = next(iter(self.required or self.specs))
        self.add_note(f"the array '{key}' feeds the input '{name}'")
        if extra := [other for other in keys if other not in (key, labels)]:
            self.add_note(f"arrays that are not inputs were left out: {listing(extra)}")
        return {key: name} if labels is None else {key: name, labels: None}

    def first_inputs(self, count: int, where: str) -> list[str]:
        """Name the inputs that so many arrays feed, none of which holds labels."""
        names = [name for name in self.match_by_position(count, where) if name is not None]
        if len(names) < count:
            raise UsageError(f"{where} has {counted(count, 'input')}; the model has {len(names)}. Give its own data.")
        return names

    def match_by_position(self, count: int, where: str, last_may_be_labels: bool = False) -> Sequence[str | None]:
        """List the input that each of `count` arrays feeds. None stands for the labels.

        The last array holds the labels if there is one array more than there are inputs. With `last_may_be_labels`,
        which says that it has one integer for each row, it also does if it would only feed an optional input.
        """
        names = list(self.specs)
        fewest = len(self.required) or min(len(names), 1)
        last_is_optional = fewest < count <= len(names)
        has_labels = count == len(names) + 1 or (last_may_be_labels and last_is_optional)
        if has_labels and count > 1:
            return [*names[: count - 1], None]
        if not fewest <= count <= len(names):
            raise UsageError(
                f"{where} has {counted(count, 'array')}; the model has {counted(fewest, 'input')} "
                f"({listing(self.required or names)}). Give one for each, as in a .npz file."
            )
        return names[:count]

    def stored_sample(
        self, arrays: Tensors, name: str, expected: Tensors | None, labels: Array | None = None
    ) -> Sample:
        """Make a sample from the arrays that another run saved. A single array feeds a single input of any name."""
        is_single = len(arrays) == 1 and len(self.required) <= 1
        matches: dict[str, str | None]
        if is_single and self.specs.keys().isdisjoint(arrays):
            matches = dict(zip(arrays, self.specs, strict=False))
        else:
            matches = self.match_by_name(list(arrays), name)
        inputs = {}
        for key, input_name in matches.items():
            if input_name is not None:
                inputs[input_name] = self.fit(input_name, arrays[key], name)
            else:
                labels = arrays[key]
        return Sample(inputs, name, labels, expected)

    def fit(self, name: str, array: Array, where: str) -> Array:
        """Check the array's shape against input `name`, and return it in that input's dtype and in C order."""
        spec = self.specs[name]
        if not spec.admits(array.shape):
            raise self.shape_mismatch(name, array.shape, where)
        if array.dtype.kind not in "fiub" and not is_float(array.dtype):
            raise UsageError(f"input '{name}' in {where} holds {array.dtype} values. Give real numbers.")
        default_dtype = self._float_dtype if is_float(array.dtype) else array.dtype.name
        wanted = np.dtype(spec.dtype or default_dtype)
        return np.asarray(self._cast(name, array, wanted, where), order="C")

    def shape_mismatch(self, name: str, shape: tuple[int, ...], where: str) -> UsageError:
        """Build the error for an array whose shape does not fit input `name`."""
        wanted = self.specs[name].shape
        if _fits_as_channels_first(shape, wanted or ()):
            remedy = "Move its channels to the second axis"
        else:
            remedy = f"Give it the shape {spell_shape(wanted)}"
        return UsageError(
            f"input '{name}' in {where} has shape {show_shape(shape)}; the model wants {show_shape(wanted)}. {remedy}."
        )

    def _cast(self, name: str, array: Array, wanted: np.dtype, where: str) -> Array:
        """Cast the array. Floats may be rounded to a narrower float, but any other change of a value is an error."""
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
            self.add_note(f"input '{name}' was cast from {array.dtype.name} to {wanted}")
        return cast


def _fits_as_channels_first(shape: tuple[int, ...], wanted: tuple[Dim, ...]) -> bool:
    """Check whether `shape` would fit with its last axis moved to second place, as from NHWC to NCHW."""
    if len(shape) <= 2:
        return False
    with_any_batch = TensorSpec("", (None, *wanted[1:]))
    return with_any_batch.admits((shape[0], shape[-1], *shape[1:-1]))
