"""The cache on disk. An entry is a folder of files, and its key is a digest of all that they depend on."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from convcheck import registry
from convcheck.errors import UsageError

_CHECKSUMS = "sums.json"
_DRAFT_PREFIX = "draft-"
_DEFAULT_GB = 10.0
_BLOCK_BYTES = 1 << 22
_ABANDONED_AFTER_SECONDS = 3600.0
"""The age at which a draft is taken to be left by a run that was killed."""
_CONCURRENT_RUNS = 16
_unscanned_room: Counter["Cache"] = Counter()
"""This process's share of the bytes that were free when it last looked. Looking visits every file of the cache."""


def key_of(*parts: object, libraries: Iterable[str] = ()) -> str:
    """Make a key from the parts, our and the plug-ins' code, and the libraries' versions. Parts need a full `repr`."""
    return hashlib.sha256(repr((parts, code_stamps(), _versions(tuple(libraries)))).encode()).hexdigest()[:40]


def digest_of_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents. For a folder, the names in it count too."""
    digest = hashlib.sha256()
    for path in paths:
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        for file in files:
            with file.open("rb") as opened:
                digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


@functools.cache
def _versions(libraries: tuple[str, ...]) -> dict[str, str]:
    return registry.run_versions(["onnxscript", *libraries])


@functools.cache
def code_stamps() -> list[tuple[str, int, int]]:
    """List the size and time of each source file of ours and of the plug-ins, which change without a new version."""
    files = set(Path(__file__).parent.rglob("*.py")) | registry.plug_in_files()
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]


@dataclass(frozen=True)
class Cache:
    """A folder of entries, which concurrent runs can share: an entry appears and disappears by a rename.

    A disk error only ever costs time.
    """

    root: Path | None
    """None if the cache is switched off."""
    max_bytes: int = 0

    @classmethod
    def from_environment(cls, is_enabled: bool) -> "Cache":
        gigabytes = os.environ.get("CONVCHECK_CACHE_GB", _DEFAULT_GB)
        try:
            max_bytes = int(float(gigabytes) * 1e9)
        except (ValueError, OverflowError):
            raise UsageError(f"CONVCHECK_CACHE_GB cannot be {gigabytes!r}. Give a number of gigabytes.") from None
        if not is_enabled or max_bytes <= 0:
            return cls(None, max_bytes)
        root = Path(os.environ.get("CONVCHECK_CACHE") or platformdirs.user_cache_dir("convcheck"))
        return cls(root.absolute() / "entries", max_bytes)

    @property
    def is_enabled(self) -> bool:
        return self.root is not None

    def fetch(self, key: str, folder: Path) -> bool:
        """Copy an entry's files into `folder`. Return False if there is none, or if it was damaged and is removed."""
        if self.root is None:
            return False
        entry = self.root / key
        if not entry.is_dir():
            return False
        try:
            checksums = dict(json.loads((entry / _CHECKSUMS).read_text()))
            present = {str(file.relative_to(entry)) for file in entry.rglob("*") if file.is_file()}
            if checksums.keys() != present - {_CHECKSUMS}:
                raise ValueError
            for name, expected in checksums.items():
                _copy(entry / name, folder / name)
                if _checksum(folder / name) != expected:
                    raise ValueError
            os.utime(entry)
        except (OSError, ValueError, TypeError):
            self._remove(entry)
            return False
        return True

    def store(self, key: str, files: Iterable[Path], root: Path | None = None) -> None:
        """Add an entry. Its files keep their paths relative to `root`, or without one only their names."""
        if self.root is None:
            return
        names = {file: str(file.relative_to(root or file.parent)) for file in files}
        size = sum(file.stat().st_size for file in names)
        if size > self.max_bytes:
            return
        draft = self.root / _draft_name()
        with contextlib.suppress(OSError):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(size)
            draft.mkdir()
            for file, name in names.items():
                _copy(file, draft / name)
            (draft / _CHECKSUMS).write_text(json.dumps({name: _checksum(file) for file, name in names.items()}))
            draft.rename(self.root / key)  # This fails if another run has stored the key first.
        shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self, needed: int) -> None:
        """Evict abandoned drafts, and the least recently used entries until `needed` more bytes fit."""
        if needed < _unscanned_room[self]:
            _unscanned_room[self] -= needed
            return
        entries = sorted(self._entries())
        total = needed + sum(size for _, size, _ in entries)
        for last_used, size, entry in entries:
            if entry.name.startswith(_DRAFT_PREFIX):
                should_evict = time.time() - last_used > _ABANDONED_AFTER_SECONDS
            else:
                should_evict = total > self.max_bytes
            if should_evict:
                self._remove(entry)
                total -= size
        _unscanned_room[self] = (self.max_bytes - total) // _CONCURRENT_RUNS

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        """Yield each entry's time of last use, its size and its path."""
        assert self.root is not None
        for entry in self.root.iterdir():
            with contextlib.suppress(OSError):
                yield entry.stat().st_mtime, sum(file.stat().st_size for file in entry.rglob("*")), entry

    def _remove(self, entry: Path) -> None:
        with contextlib.suppress(OSError):
            shutil.rmtree(entry.rename(entry.with_name(_draft_name())))


def _draft_name() -> str:
    return f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"


def _copy(file: Path, copy: Path) -> None:
    """Copy a file. A link would let a later write to either one reach the other."""
    copy.parent.mkdir(exist_ok=True)
    copy.unlink(missing_ok=True)
    shutil.copyfile(file, copy)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return total
