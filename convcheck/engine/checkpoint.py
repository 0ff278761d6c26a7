"""What `--resume` needs: each check's tally, saved between samples."""

import importlib
import io
import pickle
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convcheck.data.sample import Sample
from convcheck.engine.candidates import Candidate
from convcheck.errors import UsageError, brief
from convcheck.files import write_whole
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge

FILE_NAME = "convcheck.resume"

_SECONDS_BETWEEN = 0.5
_SHARE_OF_THE_TIME = 0.05
# The file is read with nothing but these: classes that only hold figures, and NumPy's array constructors.
_PLAIN = {
    "convcheck.data.sample": "Sample",
    "convcheck.judge.allowance": "Allowance Choice",
    "convcheck.judge.case": "Case",
    "convcheck.judge.error_model": "ErrorStats",
    "convcheck.judge.measure": "Differences",
    "convcheck.judge.sensitivity": "Sensitivity _Range",
    "convcheck.judge.estimate": "EnvelopeEstimate",
    "convcheck.judge.judge": "OutputResult Judge",
    "convcheck.judge.task": "Accuracy Task",
    "convcheck.results": "Change Element Exhibit Offloading Region",
    "convcheck.build.builder": "BuildInfo",
    "convcheck.engine.candidates": "History",
    "convcheck.timing.stopwatch": "Stopwatch",
    "collections": "Counter",
    "ml_dtypes": "bfloat16",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
}


class Checkpoint:
    """`identity` is all that must be the same for a saved run to be this one. The data is checked as it is read."""

    def __init__(self, out: Path | None, identity: Mapping[str, str], tallies: dict[Candidate, Judge]) -> None:
        self._path = None if out is None else out / FILE_NAME
        self._identity, self._tallies = dict(identity), tallies
        self._error_models = {tally.error_model.key: tally.error_model for tally in tallies.values()}
        self._digests: dict[str, int] = {}
        """For each check, a digest of the samples that it has seen."""
        self._due = 0.0

    def restore(self) -> str:
        """Gives a note for the report."""
        if self._path is None or not self._path.exists():
            return "there was no unfinished run to resume, so this one started from the first sample"
        try:
            with self._path.open("rb") as file:
                self._require_same(_Unpickler(file, self._error_models).load())
                saved, stats, self._digests = _Unpickler(file, self._error_models).load()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{self._path} is damaged ({brief(error)}). Run again without --resume.") from error
        for candidate in self._tallies:
            self._tallies[candidate], candidate.history = saved[candidate.name]
        for key, error_model in self._error_models.items():
            error_model.stats = stats[key]
        return f"resumed after sample {max(candidate.history.place for candidate in self._tallies):,}"

    def advanced(self, digest: int, sample: Sample) -> int:
        if self._path is None:
            return digest
        for array in (*sample.inputs.values(), *(sample.expected or {}).values(), sample.labels):
            digest = digest if array is None else zlib.crc32(array.tobytes(), digest)
        return digest

    def mark(self, candidate: Candidate, digest: int) -> None:
        self._digests[candidate.name] = digest

    def require_same_data(self, candidate: Candidate, digest: int | None) -> None:
        if digest != self._digests[candidate.name]:
            raise UsageError(
                f"cannot resume {self._path}: the data is not the same, or comes in another order. "
                "Run again without --resume."
            )

    def save(self, now: bool = False) -> None:
        start = time.monotonic()
        if self._path is None or (start < self._due and not now):
            return
        saved = {candidate.name: (tally, candidate.history) for candidate, tally in self._tallies.items()}
        stats = {key: error_model.stats for key, error_model in self._error_models.items()}
        buffer = io.BytesIO()
        for part in (self._identity, (saved, stats, self._digests)):
            _Pickler(buffer).dump(part)
        try:
            write_whole(self._path, buffer.getvalue())
        except OSError as error:
            raise UsageError(f"cannot write to {self._path}: {error.strerror}. Pass another --out.") from error
        end = time.monotonic()
        self._due = end + max(_SECONDS_BETWEEN, (end - start) / _SHARE_OF_THE_TIME)

    def discard(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _require_same(self, earlier: dict[str, str]) -> None:
        if changed := [key for key, value in self._identity.items() if earlier.get(key) != value]:
            raise UsageError(
                f"cannot resume {self._path}: it was made with other {changed[0]}. Run again without --resume."
            )


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return value.key if isinstance(value, ErrorModel) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader, error_models: Mapping[Any, ErrorModel]) -> None:
        super().__init__(file)
        self._error_models = error_models

    def persistent_load(self, key: Any) -> ErrorModel:
        return self._error_models[key]

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return getattr(importlib.import_module(module), name)
