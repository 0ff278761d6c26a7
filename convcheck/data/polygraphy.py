"""The JSON that Polygraphy writes with --save-inputs and --save-outputs, read a sample at a time."""

import base64
import codecs
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import ijson
import numpy as np

from convcheck.data.columns import DAMAGED_FILE_ERRORS
from convcheck.data.fitting import Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, brief
from convcheck.files import first_bytes, require_readable
from convcheck.tensors import Array, Tensors

# The ijson prefixes of one sample in a file of inputs, and in a file of outputs.
_INPUT_ITEMS = "item"
_OUTPUT_ITEMS = "lst.item.item.item"


def kind_of(path: Path) -> Literal["inputs", "outputs"] | None:
    """Tell from a file's first bytes whether it holds Polygraphy's inputs or outputs. Return None if neither."""
    if path.is_dir():  # Given a path with no suffix, Polygraphy writes a file for each sample.
        files = _iterations(path)
        return kind_of(files[0]) if files else None
    head = b"".join(first_bytes(path, 4096).split()) if path.is_file() else b""
    if re.match(rb'\W*\{.*"lst":\[\[', head):
        return "outputs"
    return "inputs" if re.match(rb'\W*\{.*"(array|tensor|polygraphy_class)":', head) else None


def _iterations(folder: Path) -> list[Path]:
    return sorted((file for file in folder.glob("*.json") if file.stem.isdecimal()), key=lambda file: int(file.stem))


def find_pair(folder: Path) -> tuple[Path, Path | None] | None:
    """Find the folder's file of inputs, and its file of outputs if it has one. Return None if there are no inputs."""
    files = sorted(path for path in folder.iterdir() if path.suffix == ".json" or path.is_dir())
    inputs = [file for file in files if kind_of(file) == "inputs"]
    outputs = [file for file in files if kind_of(file) == "outputs"]
    if not inputs:
        return None
    if len(inputs) > 1 or len(outputs) > 1:
        raise UsageError(
            f"{folder} holds several of Polygraphy's files. Give the inputs as --data, the outputs as --expected."
        )
    return inputs[0], next(iter(outputs), None)


def outputs_beside(inputs: Path) -> Path | None:
    """Find the file of outputs that is named after `inputs`, such as `run_outputs.json` for `run_inputs.json`."""
    sibling = inputs.with_name(inputs.name.replace("input", "output"))
    return sibling if kind_of(sibling) == "outputs" else None


def read_polygraphy(inputs: Path, outputs: Path | None, fitter: Fitter) -> Dataset:
    """Read a file of inputs as a dataset. The file of outputs, if there is one, gives the expected outputs."""
    if outputs is not None:
        require_readable(outputs, "--expected")
        if kind_of(outputs) != "outputs":
            raise UsageError(f"--expected {outputs} is not what Polygraphy's --save-outputs writes. Give that file.")

    def samples() -> Iterator[Sample]:
        feeds = _read_items(inputs, _INPUT_ITEMS)
        if inputs.is_dir():
            feeds = (feed for file in _iterations(inputs) for feed in _read_items(file, ""))
        results = _first_runner_results(outputs, fitter) if outputs else iter(())
        for number, (feed, result) in enumerate(itertools.zip_longest(feeds, results)):
            if feed is None or (outputs and result is None):
                shorter = inputs if feed is None else outputs
                raise UsageError(
                    f"{shorter} ends after {number} samples, but the other file has more. Give the files of one run."
                )
            name = f"{inputs}[{number}]"
            expected = _decode_arrays(result["outputs"], f"{outputs}[{number}]") if result else None
            yield fitter.stored_sample(_decode_arrays(feed, name), name, expected)

    return Dataset(samples, f"{inputs} (Polygraphy)", notes=fitter.notes, stored_in=outputs)


def _first_runner_results(path: Path, fitter: Fitter) -> Iterator[Any]:
    """Yield the results of the file's first runner, which Polygraphy also uses as its reference."""
    if path.is_dir():
        for iteration in _iterations(path):
            yield from _first_runner_results(iteration, fitter)
        return
    by_runner = itertools.groupby(_read_items(path, _OUTPUT_ITEMS), lambda result: result.get("runner_name"))
    for runner, results in itertools.islice(by_runner, 1):
        fitter.add_note(f"the stored outputs are those of Polygraphy's runner {runner}")
        yield from results


def _read_items(path: Path, prefix: str) -> Iterator[Any]:
    with codecs.EncodedFile(path.open("rb"), "utf-8", "utf-8-sig") as file:
        try:
            for item in ijson.items(file, prefix):
                if not isinstance(item, dict) or (prefix == _OUTPUT_ITEMS and "outputs" not in item):
                    raise ValueError("a sample is not an object of named arrays")
                yield item
        except (ijson.JSONError, ValueError) as error:
            raise UsageError(f"data {path} is cut short or damaged ({brief(error)}). Save it again.") from error


def _decode_arrays(entries: Any, where: str) -> Tensors:
    try:
        return {name: _decode_array(entry.get("values", entry), where) for name, entry in entries.items()}
    except UsageError:
        raise
    except (AttributeError, *DAMAGED_FILE_ERRORS) as error:
        raise UsageError(f"sample {where} is damaged ({brief(error)}). Save the file again.") from error


def _decode_array(entry: dict[str, Any], where: str) -> Array:
    if "tensor" in entry:
        raise UsageError(f"sample {where} holds a pickled torch tensor, which is never loaded. Save NumPy arrays.")
    npy_file = io.BytesIO(base64.b64decode(entry["array"]))
    return np.asarray(np.lib.format.read_array(npy_file, allow_pickle=False))
