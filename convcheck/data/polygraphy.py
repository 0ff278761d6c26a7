"""The JSON that Polygraphy writes with --save-inputs and --save-outputs, read a sample at a time."""

import base64
import io
import itertools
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

_BOM = b"\xef\xbb\xbf"
# The ijson prefixes of one sample in a file of inputs, and in a file of outputs.
_INPUT_ITEMS = "item"
_OUTPUT_ITEMS = "lst.item.item.item"


def kind_of(path: Path) -> Literal["inputs", "outputs"] | None:
    """Tell from a file's first bytes whether it holds Polygraphy's inputs or outputs. Return None if neither."""
    if not path.is_file():
        return None
    head = first_bytes(path, 4096).removeprefix(_BOM)
    head = b"".join(head.split())
    if head.startswith(b"[{") and (b'"array":' in head or b'"tensor":' in head or b'"polygraphy_class"' in head):
        return "inputs"
    if head.startswith(b"{") and b'"lst":[[' in head:
        return "outputs"
    return None


def find_pair(folder: Path) -> tuple[Path, Path | None] | None:
    """Find the folder's file of inputs, and its file of outputs if it has one. Return None if there are no inputs."""
    files = sorted(folder.glob("*.json"))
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
    by_runner = itertools.groupby(_read_items(path, _OUTPUT_ITEMS), lambda result: result.get("runner_name"))
    for runner, results in itertools.islice(by_runner, 1):
        fitter.add_note(f"the stored outputs are those of Polygraphy's runner {runner}")
        yield from results


def _read_items(path: Path, prefix: str) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.read(len(_BOM)) != _BOM:
            file.seek(0)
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
