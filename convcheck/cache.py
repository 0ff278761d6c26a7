"""What one run can keep for the next: folders of files under a key, which is a digest of all that they depend on."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import platformdirs

import convcheck
from convcheck import registry
from convcheck.errors import UsageError

_SUMS = "sums.json"
_DEFAULT_GB = 10.0
_BLOCK = 1 << 22
_ABANDONED_AFTER = 3600.0
"""Seconds. A draft that is older was left by a run that was killed."""


def key_of(*parts: object, libraries: Iterable[str] = ()) -> str:
    """The parts must have a `repr` that says all. convcheck's own code and its libraries are part of every key."""
    return hashlib.sha256(repr((parts, _code(), _versions(tuple(libraries)))).encode()).hexdigest()[:40]


def digest_of_files(paths: Iterable[Path]) -> str:
    """Of their contents; for a folder, also of the names in it."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as opened:
                digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


@functools.cache
def _versions(libraries: tuple[str, ...]) -> dict[str, str]:
    return registry.run_versions(["onnxscript", *libraries])


@functools.cache
def _code() -> list[tuple[str, int, int]]:
    """A checkout that is installed as editable changes without a new version."""
    plug_ins = {
        entry.module
        for group in ("frontends", "backends")
        for entry in metadata.entry_points(group=f"convcheck.{group}")
    }
    folders = {
        Path(convcheck.__file__).parent,
        *(registry.folder_of(m) for m in plug_ins if m.startswith("convcheck.")),
    }
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return [(file.name, (facts := file.stat()).st_size, facts.st_mtime_ns) for file in files]


@dataclass(frozen=True)
class Cache:
    """Runs can share one: an entry appears and goes by a rename. Trouble with its disk only ever costs time."""

    root: Path | None
    most_bytes: int = 0

    @classmethod
    def of(cls, is_wanted: bool) -> "Cache":
        size = os.environ.get("CONVCHECK_CACHE_GB", _DEFAULT_GB)
        try:
            most = int(float(size) * 1e9)
        except (ValueError, OverflowError):
            raise UsageError(f"CONVCHECK_CACHE_GB cannot be {size!r}. Give a number of gigabytes.") from None
        root = Path(os.environ.get("CONVCHECK_CACHE") or platformdirs.user_cache_dir("convcheck"))
        return cls(root.absolute() / "entries" if is_wanted and most > 0 else None, most)

    def fetch(self, key: str, folder: Path) -> bool:
        """Put the entry's files into `folder`, where they stay whatever other runs do. A damaged entry is removed."""
        if self.root is None or not (entry := self.root / key).is_dir():
            return False
        try:
            sums = dict(json.loads((entry / _SUMS).read_text()))
            if sums.keys() != {str(file.relative_to(entry)) for file in entry.rglob("*") if file.is_file()} - {_SUMS}:
                raise ValueError
            for name, expected in sums.items():
                _place(entry / name, folder / name)
                if _checksum(folder / name) != expected:
                    raise ValueError
            os.utime(entry)
        except (OSError, ValueError, TypeError):
            self._remove(entry)
            return False
        return True

    def store(self, key: str, files: Iterable[Path], root: Path | None = None) -> None:
        """Under their paths in `root`, or else under their names."""
        files = list(files)
        names = {file: str(file.relative_to(root or file.parent)) for file in files}
        if self.root is None or (size := sum(file.stat().st_size for file in files)) > self.most_bytes:
            return
        draft = self.root / f"draft-{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(size)
            draft.mkdir()
            for file in files:
                _place(file, draft / names[file])
            (draft / _SUMS).write_text(json.dumps({names[file]: _checksum(file) for file in files}))
            draft.rename(self.root / key)  # It fails if another run has been quicker.
        shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self, size: int) -> None:
        """Those that were used longest ago go first."""
        entries = sorted(self._entries())
        total = size + sum(own for _, own, _ in entries)
        for used, own, entry in entries:
            is_draft = entry.name.startswith("draft-")
            if time.time() - used > _ABANDONED_AFTER if is_draft else total > self.most_bytes:
                self._remove(entry)
                total -= own

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for entry in self.root.iterdir() if self.root else ():
            with contextlib.suppress(OSError):
                yield entry.stat().st_mtime, sum(file.stat().st_size for file in entry.rglob("*")), entry

    def _remove(self, entry: Path) -> None:
        with contextlib.suppress(OSError):
            shutil.rmtree(entry.rename(entry.with_name(f"draft-{uuid.uuid4().hex}")))


def _place(file: Path, copy: Path) -> None:
    """A copy, not a link: a later write to either must not reach the other."""
    copy.parent.mkdir(exist_ok=True)
    copy.unlink(missing_ok=True)
    shutil.copyfile(file, copy)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            total = zlib.crc32(block, total)
    return total
