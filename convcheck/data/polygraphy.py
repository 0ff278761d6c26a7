"""The JSON that Polygraphy writes with --save-inputs and --save-outputs, read a sample at a time."""

import base64
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import numpy as np

from convcheck.data.columns import DAMAGE
from convcheck.data.fitting import Fitter
from convcheck.data.sample import Dataset, Sample
from convcheck.errors import UsageError, brief
from convcheck.files import first_bytes, require_readable
from convcheck.tensors import Array, Tensors

_BOM = b"\xef\xbb\xbf"


def kind_of(path: Path) -> str | None:
    """`inputs`, `outputs`, or None for any other file."""
    head = b"".join(first_bytes(path, 4096).removeprefix(_BOM).split()) if path.is_file() else b""
    if head.startswith(b"[{") and (b'"array":' in head or b'"tensor":' in head or b'"polygraphy_class"' in head):
        return "inputs"
    return "outputs" if head.startswith(b"{") and b'"lst":[[' in head else None


def find_pair(folder: Path) -> tuple[Path, Path | None] | None:
    files = {kind: [p for p in sorted(folder.glob("*.json")) if kind_of(p) == kind] for kind in ("inputs", "outputs")}
    if not files["inputs"]:
        return None
    if len(files["inputs"]) > 1 or len(files["outputs"]) > 1:
        raise UsageError(
            f"{folder} holds several of Polygraphy's files. Give the inputs as --data, the outputs as --expected."
        )
    return files["inputs"][0], next(iter(files["outputs"]), None)


def outputs_beside(inputs: Path) -> Path | None:
    """`run_outputs.json` for `run_inputs.json`."""
    sibling = inputs.with_name(inputs.name.replace("input", "output"))
    return sibling if kind_of(sibling) == "outputs" else None


def read_polygraphy(inputs: Path, outputs: Path | None, fitter: Fitter) -> Dataset:
    if outputs is not None:
        require_readable(outputs, "--expected")
        if kind_of(outputs) != "outputs":
            raise UsageError(f"--expected {outputs} is not what Polygraphy's --save-outputs writes. Give that file.")

    def samples() -> Iterator[Sample]:
        results = _first_runner(outputs, fitter) if outputs else iter(())
        for number, (feed, result) in enumerate(itertools.zip_longest(_items(inputs, "item"), results)):
            if feed is None or (outputs and result is None):
                short = inputs if feed is None else outputs
                raise UsageError(
                    f"{short} ends after {number} samples, and its counterpart does not. Give the files of one run."
                )
            expected = _arrays(result["outputs"], f"{outputs}[{number}]") if result else None
            yield fitter.stored(_arrays(feed, name := f"{inputs}[{number}]"), name, expected)

    return Dataset(samples, f"{inputs} (Polygraphy)", notes=fitter.notes, stored_in=outputs)


def _first_runner(path: Path, fitter: Fitter) -> Iterator[Any]:
    """Polygraphy compares the other runners with the first, too."""
    for runner, iterations in itertools.groupby(_items(path, "lst.item.item.item"), lambda i: i.get("runner_name")):
        fitter.notes[f"the stored outputs are those of Polygraphy's runner {runner}"] = None
        yield from iterations
        return


def _items(path: Path, prefix: str) -> Iterator[Any]:
    with path.open("rb") as file:
        file.seek(len(_BOM) if file.read(len(_BOM)) == _BOM else 0)
        try:
            for item in ijson.items(file, prefix):
                if not isinstance(item, dict) or (prefix != "item" and "outputs" not in item):
                    raise ValueError("a sample is not an object of named arrays")
                yield item
        except (ijson.JSONError, ValueError) as error:
            raise UsageError(f"data {path} is cut short or damaged ({brief(error)}). Save it again.") from error


def _arrays(entries: Any, where: str) -> Tensors:
    try:
        return {name: _array(entry.get("values", entry), where) for name, entry in entries.items()}
    except UsageError:
        raise
    except (AttributeError, *DAMAGE) as error:
        raise UsageError(f"sample {where} is damaged ({brief(error)}). Save the file again.") from error


def _array(entry: dict[str, Any], where: str) -> Array:
    if "tensor" in entry:
        raise UsageError(f"sample {where} holds a pickled torch tensor, which is never loaded. Save NumPy arrays.")
    return np.asarray(np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False))
