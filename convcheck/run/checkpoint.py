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
from convcheck.errors import UsageError, brief
from convcheck.files import write_whole
from convcheck.judge.gauge import Gauge
from convcheck.judge.tally import Tally
from convcheck.run.contenders import Contender

FILE_NAME = "convcheck.resume"

_SECONDS_BETWEEN = 0.5
_SHARE_OF_THE_TIME = 0.05
# The file is read with nothing but these: classes that only hold figures, and NumPy's array constructors.
_PLAIN = {
    "convcheck.data.sample": "Sample",
    "convcheck.judge.allowance": "Allowance Choice",
    "convcheck.judge.case": "Case",
    "convcheck.judge.gauge": "Readings",
    "convcheck.judge.measure": "Differences",
    "convcheck.judge.power": "Power _Range",
    "convcheck.judge.screen": "Screen",
    "convcheck.judge.tally": "OutputTally Tally",
    "convcheck.judge.task": "Accuracy Task",
    "convcheck.results": "Change Element Exhibit Offloading Region",
    "convcheck.run.building": "Facts",
    "convcheck.run.contenders": "History",
    "convcheck.run.stopwatch": "Stopwatch",
    "collections": "Counter",
    "ml_dtypes": "bfloat16",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
}


class Checkpoint:
    """`identity` is all that must be the same for a saved run to be this one. The data is checked as it is read."""

    def __init__(self, out: Path | None, identity: Mapping[str, str], tallies: dict[Contender, Tally]) -> None:
        self._path = None if out is None else out / FILE_NAME
        self._identity, self._tallies = dict(identity), tallies
        self._gauges = {tally.gauge.key: tally.gauge for tally in tallies.values()}
        self._digests: dict[str, int] = {}
        """For each check, a digest of the samples that it has seen."""
        self._due = 0.0

    def restore(self) -> str:
        """Gives a note for the report."""
        if self._path is None or not self._path.exists():
            return "there was no unfinished run to resume, so this one started from the first sample"
        try:
            with self._path.open("rb") as file:
                self._require_same(_Unpickler(file, self._gauges).load())
                saved, readings, self._digests = _Unpickler(file, self._gauges).load()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{self._path} is damaged ({brief(error)}). Run again without --resume.") from error
        for contender in self._tallies:
            self._tallies[contender], contender.history = saved[contender.name]
        for key, gauge in self._gauges.items():
            gauge.readings = readings[key]
        return f"resumed after sample {max(contender.history.place for contender in self._tallies):,}"

    def advanced(self, digest: int, sample: Sample) -> int:
        if self._path is None:
            return digest
        for array in (*sample.inputs.values(), *(sample.expected or {}).values(), sample.labels):
            digest = digest if array is None else zlib.crc32(array.tobytes(), digest)
        return digest

    def mark(self, contender: Contender, digest: int) -> None:
        self._digests[contender.name] = digest

    def require_same_data(self, contender: Contender, digest: int | None) -> None:
        if digest != self._digests[contender.name]:
            raise UsageError(
                f"cannot resume {self._path}: the data is not the same, or comes in another order. "
                "Run again without --resume."
            )

    def save(self, now: bool = False) -> None:
        start = time.monotonic()
        if self._path is None or (start < self._due and not now):
            return
        saved = {contender.name: (tally, contender.history) for contender, tally in self._tallies.items()}
        readings = {key: gauge.readings for key, gauge in self._gauges.items()}
        buffer = io.BytesIO()
        for part in (self._identity, (saved, readings, self._digests)):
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
        return value.key if isinstance(value, Gauge) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader, gauges: Mapping[Any, Gauge]) -> None:
        super().__init__(file)
        self._gauges = gauges

    def persistent_load(self, key: Any) -> Gauge:
        return self._gauges[key]

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return getattr(importlib.import_module(module), name)
