"""ONNX's layout for test data: folders `test_data_set_N`, each with `input_N.pb` and `output_N.pb`."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from convcheck.data.fitting import Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, brief
from convcheck.tensors import Array


def find_sets(folder: Path) -> list[Path]:
    """List the sets in a folder, or the folder itself if it is one."""
    if (folder / "input_0.pb").is_file():
        return [folder]
    return [one for one in _numbered(folder, r"test_data_set_(\d+)") if (one / "input_0.pb").is_file()]


def read_sets(folder: Path, sets: list[Path], fitter: Fitter) -> Dataset:
    has_outputs = bool(_numbered(sets[0], r"output_(\d+)\.pb"))

    def samples() -> Iterator[Sample]:
        for one in sets:
            inputs = [_read_tensor(file) for file in _numbered(one, r"input_(\d+)\.pb")]
            outputs = [_read_tensor(file) for file in _numbered(one, r"output_(\d+)\.pb")]
            if bool(outputs) != has_outputs:
                raise UsageError(f"only one of {sets[0]} and {one} has outputs. Give sets of one kind.")
            if not all(name in fitter.specs for name, _ in inputs):  # Most files name no tensor.
                inputs = list(zip(fitter.first_inputs(len(inputs), str(one)), (x for _, x in inputs), strict=True))
            are_named = len({name for name, _ in outputs} - {""}) == len(outputs)
            expected = {name if are_named else f"output.{number}": y for number, (name, y) in enumerate(outputs)}
            yield fitter.stored_sample(dict(inputs), str(one), expected or None)

    stored_in = folder if has_outputs else None
    return Dataset(samples, f"{folder} (ONNX test data)", len(sets), notes=fitter.notes, stored_in=stored_in)


def _numbered(folder: Path, pattern: str) -> list[Path]:
    numbers = {path: int(found[1]) for path in folder.iterdir() if (found := re.fullmatch(pattern, path.name))}
    return sorted(numbers, key=numbers.__getitem__)


def _read_tensor(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(path, "protobuf")
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its data is in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError, OSError) as error:
        raise UsageError(f"data {path} is not a whole tensor ({brief(error)}). Save it again.") from error
